//! A repository that models only which items and which edits each commit contains.

use gbfleet::model::{ItemBranch, Landing, LandingCommit, Sha, Verdict, VerifyResult};

use crate::fixtures::create_landing;

#[derive(Clone, Copy, Default)]
struct Commit {
    /// One bit for each item that has landed in it.
    landed_mask: u32,
    /// Each edit of an item builds on the previous one, so the count identifies the content.
    edit_count: u32,
}

#[derive(Clone, Default)]
pub enum PullRequestState {
    #[default]
    None,
    Open(Landing),
    Closed,
}

/// A commit's id is its index in `commits`. The other vectors are indexed by item.
pub struct FakeRepo {
    commits: Vec<Commit>,
    /// The head of the wave's branch or, with pull requests, of the base.
    pub tip: Sha,
    /// The value of `tip` that the supervisor last read.
    pub observed_tip: Sha,
    pub branches: Vec<Option<ItemBranch>>,
    pub pushed: Vec<Option<Sha>>,
    pub pull_requests: Vec<PullRequestState>,
    pub landings: Vec<Option<Landing>>,
}

impl FakeRepo {
    pub fn new(item_count: usize) -> Self {
        Self {
            commits: vec![Commit::default()],
            tip: "0".into(),
            observed_tip: "0".into(),
            branches: vec![None; item_count],
            pushed: vec![None; item_count],
            pull_requests: vec![PullRequestState::None; item_count],
            landings: vec![None; item_count],
        }
    }

    fn read_commit(&self, commit: &Sha) -> Commit {
        self.commits[commit.parse::<usize>().expect("a commit of this repo")]
    }

    fn write_commit(&mut self, commit: Commit) -> Sha {
        self.commits.push(commit);
        Sha((self.commits.len() - 1).to_string())
    }

    pub fn contains_item(&self, commit: &Sha, item: usize) -> bool {
        self.read_commit(commit).landed_mask & (1 << item) != 0
    }

    pub fn count_branch_edits(&self, branch: Option<&ItemBranch>) -> u32 {
        branch.map_or(0, |branch| self.read_commit(&branch.commit).edit_count)
    }

    pub fn count_landing_edits(&self, landing: &Landing) -> u32 {
        if landing.unchanged { 0 } else { self.read_commit(&landing.commit).edit_count }
    }

    /// Points the branch of `item` at a new commit on `base`.
    pub fn rewrite_branch(&mut self, item: usize, edit_count: u32, base: &Sha) -> ItemBranch {
        let commit = self.write_commit(Commit { edit_count, ..self.read_commit(base) });
        let branch = ItemBranch { branch: format!("gb/wave-I{item}"), commit, base_commit: base.clone() };
        self.branches[item].insert(branch).clone()
    }

    /// Idempotent.
    pub fn salvage_edits(&mut self, item: usize, edit_count: u32, base: &Sha) -> Option<ItemBranch> {
        let is_saved =
            |branch: &ItemBranch| self.count_branch_edits(Some(branch)) == edit_count && branch.base_commit == *base;
        if edit_count > 0 && !self.branches[item].as_ref().is_some_and(is_saved) {
            self.rewrite_branch(item, edit_count, base);
        }
        self.branches[item].clone()
    }

    pub fn create_landing_commit(&mut self, item: usize, edit_count: u32, tip: &Sha) -> LandingCommit {
        let commit =
            self.write_commit(Commit { landed_mask: self.read_commit(tip).landed_mask | (1 << item), edit_count });
        let landing = create_landing(commit, Verdict::Unjudged);
        LandingCommit {
            parent: tip.clone(),
            tree: Sha(format!("{tip}+I{item}.{edit_count}")),
            landing: Landing { unchanged: edit_count == 0, verify: VerifyResult::None, ..landing },
            sensitive_changes: Vec::new(),
        }
    }

    pub fn land_item(&mut self, item: usize, landing: Landing) {
        assert!(!self.contains_item(&self.tip, item), "I{item} lands twice");
        self.tip = landing.commit.clone();
        self.landings[item] = Some(landing);
    }

    pub fn add_unrelated_commit(&mut self) {
        self.tip = self.write_commit(self.read_commit(&self.tip));
    }
}
