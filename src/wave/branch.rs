//! The commit that items build on, and whether it has passed verify.

use super::{
    config::WaveConfig,
    context::EventContext,
    invariant::{InvariantViolation, ensure_invariant},
};
use crate::model::{Effect, ItemBranch, JournalEntry, Sha};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BaseCheckState {
    Unchecked,
    Checking,
    Accepted,
}

/// Invariant: `tip` changes only through methods that state whether the new commit needs a check, and at most one
/// `Effect::CheckBase` is outstanding.
#[derive(Debug)]
pub(super) struct BranchState {
    tip: Sha,
    check_state: BaseCheckState,
    pending_check_count: u32,
    /// The wave's branch has gained a commit that is not a landing.
    has_unverified_commit: bool,
    /// A commit of the base that must be merged into the wave's branch, and has no entry yet.
    base_to_merge: Option<ItemBranch>,
}

impl BranchState {
    pub fn new(tip: Sha, base_to_merge: Option<ItemBranch>, config: &WaveConfig) -> Self {
        let check_state = if config.is_planning() { BaseCheckState::Accepted } else { BaseCheckState::Unchecked };
        Self { tip, check_state, pending_check_count: 0, has_unverified_commit: false, base_to_merge }
    }

    pub fn tip(&self) -> &Sha {
        &self.tip
    }

    pub fn check_state(&self) -> BaseCheckState {
        self.check_state
    }

    pub fn is_base_accepted(&self) -> bool {
        self.check_state == BaseCheckState::Accepted
    }

    pub fn is_checking(&self) -> bool {
        self.check_state == BaseCheckState::Checking
    }

    /// Requests a check of `tip`, unless it is running or has been accepted.
    pub fn start_check(&mut self, context: &mut EventContext) {
        if self.check_state == BaseCheckState::Unchecked {
            self.check_state = BaseCheckState::Checking;
            self.pending_check_count += 1;
            context.record_entry(JournalEntry::CheckingBase);
            context.emit_effect(Effect::CheckBase { tip: self.tip.clone() });
        }
    }

    pub fn finish_check(&mut self) {
        self.check_state = BaseCheckState::Unchecked;
        self.pending_check_count = self.pending_check_count.saturating_sub(1);
    }

    /// Lets items start from `tip`.
    pub fn accept_tip(&mut self) {
        self.check_state = BaseCheckState::Accepted;
    }

    /// Moves `tip` to a landing of this wave, which has passed verify.
    pub fn advance_to_landing(&mut self, commit: Sha) {
        self.tip = commit;
    }

    /// Moves `tip` to where another writer has moved the wave's branch.
    pub fn follow_external_move(&mut self, tip: Sha, is_unverified: bool) {
        if tip != self.tip {
            (self.tip, self.has_unverified_commit) = (tip, is_unverified);
        }
    }

    /// Moves `tip` to a new commit of the base, which then needs a check.
    pub fn follow_base(&mut self, tip: Sha) {
        if std::mem::replace(&mut self.tip, tip) != self.tip && self.is_base_accepted() {
            self.check_state = BaseCheckState::Unchecked;
        }
    }

    /// Requires a new check if `tip` has a commit that this wave did not verify, so that a failure in that commit
    /// does not count as an item's failed attempt.
    pub fn invalidate_check_if_unverified(&mut self, config: &WaveConfig) {
        if !self.is_checking() && std::mem::take(&mut self.has_unverified_commit) && config.has_verify_command {
            self.check_state = BaseCheckState::Unchecked;
        }
    }

    pub fn set_base_to_merge(&mut self, base: ItemBranch) {
        self.base_to_merge = Some(base);
    }

    pub fn take_base_to_merge(&mut self) -> Option<ItemBranch> {
        self.base_to_merge.take()
    }

    pub fn check_invariants(&self) -> Result<(), InvariantViolation> {
        let Self { pending_check_count, check_state, .. } = self;
        ensure_invariant!(
            *pending_check_count == u32::from(self.is_checking()),
            "{pending_check_count} base checks are outstanding in state {check_state:?}"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wave::test_support::{build_config, take_effects};

    fn build_accepted_branch() -> BranchState {
        let mut branch = BranchState::new("a".into(), None, &build_config());
        branch.accept_tip();
        branch
    }

    #[test]
    fn only_one_check_is_outstanding() {
        let (mut branch, mut context) = (BranchState::new("a".into(), None, &build_config()), EventContext::default());
        branch.start_check(&mut context);
        branch.start_check(&mut context);
        assert_eq!((take_effects(&mut context).len(), branch.check_invariants()), (1, Ok(())));
    }

    #[test]
    fn new_base_commit_needs_check() {
        let mut branch = build_accepted_branch();
        branch.follow_base("a".into());
        assert!(branch.is_base_accepted());
        branch.follow_base("b".into());
        assert_eq!(branch.check_state(), BaseCheckState::Unchecked);
    }

    #[test]
    fn external_commit_needs_check_only_with_verify() {
        for verify in [false, true] {
            let mut branch = build_accepted_branch();
            branch.follow_external_move("b".into(), true);
            branch.invalidate_check_if_unverified(&WaveConfig { has_verify_command: verify, ..build_config() });
            assert_eq!(branch.is_base_accepted(), !verify);
        }
    }
}
