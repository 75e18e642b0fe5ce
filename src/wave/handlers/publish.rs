//! Pushes an item's branch and proposes it, in a wave that delivers pull requests.

use std::sync::Arc;

use crate::{
    model::{JournalEntry, Landing, LandingCommit, Operation, PublishedBranch, Verdict, VerifyResult},
    wave::{Wave, item_index::ItemIndex},
};

impl Wave {
    pub(super) fn start_publish(&mut self, index: ItemIndex, commit: LandingCommit) {
        let entry = &self.items[index];
        let publish = Operation::Publish {
            item: Arc::clone(entry.item()),
            branch: entry.branch().cloned(),
            commit,
            keeps_history: entry.record().has_extra_commits,
            author: entry.record().author.clone().unwrap_or_default(),
        };
        self.start_operation(index, publish);
    }

    pub(super) fn handle_published(&mut self, index: ItemIndex, commit: LandingCommit, published: &PublishedBranch) {
        self.record_published_branch(index, published);
        let entry = &mut self.items[index];
        entry.update_build(|build| build.proposal = Some(published.proposal.clone()));
        if let Some(branch) = entry.branch().filter(|_| self.config.uses_server() && !commit.landing.unchanged) {
            self.findings.record_submission(branch);
        }
        self.persist_item(index);
        if self.items[index].is_proposed(&self.config) {
            self.complete_proposal(index, commit);
        } else {
            // A server's sign-off must name the commit that was pushed.
            self.request_review(index, self.build_submitted_commit(index));
        }
    }

    pub(super) fn record_published_branch(&mut self, index: ItemIndex, published: &PublishedBranch) {
        let entry = &mut self.items[index];
        entry.apply_published_branch(published);
        let proposal = published.proposal.clone();
        self.findings.record_proposal(entry.id().clone(), entry.get_branch_name(), proposal, &mut self.context);
    }

    /// A server's review is of the branch as it was pushed, whoever built it.
    pub(super) fn build_submitted_commit(&self, index: ItemIndex) -> LandingCommit {
        let (entry, tip) = (&self.items[index], self.branch.tip());
        let unchanged = entry.record().completed_build.as_ref().is_some_and(|build| build.unchanged.is_some());
        let branch = entry.branch().filter(|_| !unchanged);
        let (parent, commit) = branch.map_or((tip, tip), |branch| (&branch.base_commit, &branch.commit));
        let landing = Landing {
            commit: commit.clone(),
            unchanged,
            verify: entry.verify_result().unwrap_or(VerifyResult::None),
            verdict: Verdict::Unjudged,
            ticked: false,
            sensitive: false,
            text_digest: None,
        };
        LandingCommit { parent: parent.clone(), tree: commit.clone(), landing, sensitive_changes: Vec::new() }
    }

    /// Ends the attempt of an item that is proposed and judged. An empty `commit` needs no merge, and lands at once.
    pub(super) fn complete_proposal(&mut self, index: ItemIndex, commit: LandingCommit) {
        let entry = &mut self.items[index];
        if commit.landing.unchanged {
            let verdict = entry.verdict().unwrap_or(commit.landing.verdict);
            return self.land_item(index, Landing { commit: commit.parent, verdict, ..commit.landing });
        }
        let (key, item, tokens) = (entry.item().key.clone(), entry.id().clone(), entry.record().tokens);
        if std::mem::take(&mut entry.record_mut().needs_repair) {
            self.persist_item(index);
        }
        // An item that is pushed again for its merge has already been counted.
        if !self.auto_merger.is_tracking(index) {
            self.budget.record_item_cost(tokens);
            self.context.record_entry(JournalEntry::AwaitingMerge { key, item, tokens });
        }
        self.release_item(index, None);
        self.track_pull_request(index);
    }
}
