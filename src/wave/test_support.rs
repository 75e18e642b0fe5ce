//! Builders for the components' unit tests.

use std::sync::Arc;

use super::{config::WaveConfig, context::EventContext, item_index::ItemIndex};
use crate::model::{Effect, Fleet, Item, ItemBranch, Landing, LandingCommit, Provider, Verdict, VerifyResult};

pub const FIRST: ItemIndex = ItemIndex::new(0);
pub const SECOND: ItemIndex = ItemIndex::new(1);
pub const THIRD: ItemIndex = ItemIndex::new(2);

/// The default configuration, with one provider named `fake`.
pub fn build_config() -> WaveConfig {
    WaveConfig::new(Fleet::new(vec![Provider::with_name("fake")]))
}

/// An open item whose id, key and title are `name`.
pub fn build_item(name: &str) -> Arc<Item> {
    Arc::new(Item::new(name.into(), name.into(), name.into()))
}

pub fn build_branch(commit: &str) -> ItemBranch {
    ItemBranch { branch: "gb/item".into(), commit: commit.into(), base_commit: "base".into() }
}

pub fn build_commit(commit: &str) -> LandingCommit {
    let landing = Landing {
        commit: commit.into(),
        unchanged: false,
        verify: VerifyResult::Passed,
        verdict: Verdict::Approved,
        ticked: true,
        sensitive: false,
        text_digest: None,
    };
    LandingCommit { parent: "base".into(), tree: commit.into(), landing, sensitive_changes: Vec::new() }
}

pub fn take_effects(context: &mut EventContext) -> Vec<Effect> {
    context.take_output().into_parts().1
}
