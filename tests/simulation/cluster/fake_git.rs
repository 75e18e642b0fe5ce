//! A git remote and its clones in memory.

use std::{collections::BTreeMap, iter::successors};

use gbfleet::{
    model::{ItemBranch, ItemKey, Landing, LandingCommit, Sha, Verdict},
    repo::ReceivedBranch,
};

use crate::fixtures::create_landing;

#[derive(Clone, Default)]
enum CommitKind {
    #[default]
    Plain,
    Landing(ItemKey, Landing),
    /// `machine` pushed it in place of its local commit `replaces`.
    Checkpoint {
        machine: usize,
        replaces: Sha,
    },
    /// A user pushed it to an item's branch.
    Manual,
}

#[derive(Clone, Default)]
struct Commit {
    parent: Option<Sha>,
    /// On the wave's branch, the landed edits joined by `+`. On an item's branch, the newest edit.
    tree: String,
    kind: CommitKind,
}

/// The remote's refs, or a clone's remote-tracking refs.
#[derive(Clone)]
struct RemoteRefs {
    wave_head: Sha,
    /// Item branches and backup branches, by name.
    branches: BTreeMap<String, ItemBranch>,
}

/// A commit's id is its index in `commits`. The other vectors are indexed by machine.
pub struct FakeGit {
    commits: Vec<Commit>,
    remote: RemoteRefs,
    /// The landings on the remote's wave branch.
    landed: BTreeMap<ItemKey, Landing>,
    tracking: Vec<RemoteRefs>,
    local_branches: Vec<BTreeMap<ItemKey, ItemBranch>>,
}

pub fn format_branch_name(key: &ItemKey) -> String {
    format!("gb/wave-{key}")
}

impl FakeGit {
    pub fn new(machine_count: usize) -> Self {
        let remote = RemoteRefs { wave_head: "0".into(), branches: BTreeMap::new() };
        Self {
            commits: vec![Commit::default()],
            tracking: vec![remote.clone(); machine_count],
            remote,
            landed: BTreeMap::new(),
            local_branches: vec![BTreeMap::new(); machine_count],
        }
    }

    fn read_commit(&self, commit: &Sha) -> &Commit {
        &self.commits[commit.parse::<usize>().expect("a commit of this repo")]
    }

    fn get_next_id(&self) -> Sha {
        Sha(self.commits.len().to_string())
    }

    fn write_commit(&mut self, parent: &Sha, tree: String, kind: CommitKind) -> Sha {
        let id = self.get_next_id();
        self.commits.push(Commit { parent: Some(parent.clone()), tree, kind });
        id
    }

    /// Starts with `commit` itself.
    fn list_ancestors<'a>(&'a self, commit: &'a Sha) -> impl Iterator<Item = &'a Sha> {
        successors(Some(commit), |commit| self.read_commit(commit).parent.as_ref())
    }

    pub fn is_ancestor(&self, ancestor: &Sha, descendant: &Sha) -> bool {
        self.list_ancestors(descendant).any(|commit| commit == ancestor)
    }

    /// Lists the landings in `since..head`, newest first.
    pub fn list_landings(&self, since: Option<&Sha>, head: &Sha) -> Vec<(ItemKey, Landing)> {
        let commits = self.list_ancestors(head).take_while(|&commit| Some(commit) != since);
        let landings = commits.filter_map(|commit| match &self.read_commit(commit).kind {
            CommitKind::Landing(key, landing) => Some((key.clone(), landing.clone())),
            _ => None,
        });
        landings.collect()
    }

    pub fn is_landing(&self, commit: &Sha) -> bool {
        matches!(self.read_commit(commit).kind, CommitKind::Landing(..))
    }

    pub fn landed(&self) -> &BTreeMap<ItemKey, Landing> {
        &self.landed
    }

    pub fn get_tree(&self, commit: &Sha) -> Sha {
        Sha(self.read_commit(commit).tree.clone())
    }

    /// The newest edit in `commit`.
    pub fn get_edit(&self, commit: &Sha) -> String {
        self.read_commit(commit).tree.rsplit('+').next().unwrap_or_default().to_owned()
    }

    /// Commits a new edit on `branch`, or else on `tip`, without moving any ref.
    pub fn commit_edit(&mut self, key: &ItemKey, branch: Option<&ItemBranch>, tip: &Sha) -> ItemBranch {
        let parent = branch.map_or(tip, |branch| &branch.commit);
        let commit = self.write_commit(parent, format!("e{}", self.get_next_id()), CommitKind::Plain);
        ItemBranch { branch: format_branch_name(key), commit, base_commit: tip.clone() }
    }

    pub fn create_landing_commit(
        &mut self,
        key: &ItemKey,
        branch: &ItemBranch,
        tip: Sha,
        verdict: Verdict,
        sensitive: bool,
    ) -> LandingCommit {
        let tree = format!("{}+{}", self.read_commit(&tip).tree, self.get_edit(&branch.commit));
        let landing = Landing { ticked: true, sensitive, ..create_landing(self.get_next_id(), verdict) };
        self.write_commit(&tip, tree.clone(), CommitKind::Landing(key.clone(), landing.clone()));
        LandingCommit { parent: tip, tree: Sha(tree), landing, sensitive_changes: Vec::new() }
    }

    pub fn get_remote_head(&self) -> &Sha {
        &self.remote.wave_head
    }

    pub fn move_remote_head(&mut self, to: &Sha) {
        (self.remote.wave_head, self.landed) = (to.clone(), self.list_landings(None, to).into_iter().collect());
    }

    pub fn push_fence(&mut self, from: &Sha) {
        if self.remote.wave_head == *from {
            self.remote.wave_head = self.write_commit(from, self.read_commit(from).tree.clone(), CommitKind::Plain);
        }
    }

    pub fn fetch_branches(&mut self, machine: usize) {
        self.tracking[machine] = self.remote.clone();
    }

    /// A successful push updates the remote-tracking ref.
    pub fn record_pushed_head(&mut self, machine: usize, head: &Sha) {
        self.tracking[machine].wave_head = head.clone();
    }

    pub fn get_fetched_head(&self, machine: usize) -> &Sha {
        &self.tracking[machine].wave_head
    }

    pub fn find_fetched_branch(&self, machine: usize, name: &str) -> Option<&ItemBranch> {
        self.tracking[machine].branches.get(name)
    }

    /// Whether `key` has a branch on the remote or in the clone of `machine`.
    pub fn has_branch(&self, machine: usize, key: &ItemKey) -> bool {
        self.remote.branches.contains_key(&format_branch_name(key)) || self.local_branches[machine].contains_key(key)
    }

    pub fn set_local_branch(&mut self, machine: usize, key: &ItemKey, branch: ItemBranch) {
        self.local_branches[machine].insert(key.clone(), branch);
    }

    pub fn delete_branch(&mut self, machine: usize, key: &ItemKey) {
        self.local_branches[machine].remove(key);
        self.remote.branches.remove(&format_branch_name(key));
    }

    fn find_replaced(&self, commit: &Sha) -> Option<&Sha> {
        if let CommitKind::Checkpoint { replaces, .. } = &self.read_commit(commit).kind { Some(replaces) } else { None }
    }

    /// Whether `commit`, or a checkpoint in place of it, has ever reached the remote.
    pub fn was_pushed(&self, commit: &Sha) -> bool {
        let is_copy =
            |other: &Commit| matches!(&other.kind, CommitKind::Checkpoint { replaces, .. } if replaces == commit);
        !matches!(self.read_commit(commit).kind, CommitKind::Plain) || self.commits.iter().any(is_copy)
    }

    /// Pushes the content of `branch` as a child of `onto`. Returns `false` if that is not a fast-forward.
    pub fn push_checkpoint(&mut self, machine: usize, branch: &ItemBranch, onto: Option<&Sha>) -> bool {
        if onto.is_some_and(|head| *head == branch.commit || self.find_replaced(head) == Some(&branch.commit)) {
            return true;
        }
        let parent = onto.unwrap_or(&branch.base_commit);
        if self.remote.branches.get(&branch.branch).is_some_and(|head| !self.is_ancestor(&head.commit, parent)) {
            return false;
        }
        let kind = CommitKind::Checkpoint { machine, replaces: branch.commit.clone() };
        let pushed =
            ItemBranch { commit: self.write_commit(parent, self.get_edit(&branch.commit), kind), ..branch.clone() };
        self.tracking[machine].branches.insert(branch.branch.clone(), pushed.clone());
        self.remote.branches.insert(branch.branch.clone(), pushed);
        true
    }

    /// A user pushes a new edit to the remote branch of `key`. Returns `false` if there is no such branch.
    pub fn push_manual_commit(&mut self, key: &ItemKey) -> bool {
        let Some(branch) = self.remote.branches.get(&format_branch_name(key)).cloned() else { return false };
        let commit = self.write_commit(&branch.commit, format!("e{}", self.get_next_id()), CommitKind::Manual);
        self.remote.branches.insert(branch.branch.clone(), ItemBranch { commit, ..branch });
        true
    }

    /// Replaces the local branch of `key` with the fetched one, unless the local one is newer.
    pub fn receive_branch(&mut self, machine: usize, key: &ItemKey) -> Option<ReceivedBranch> {
        let local = self.local_branches[machine].get(key).cloned();
        let Some(fetched) = self.find_fetched_branch(machine, &format_branch_name(key)).cloned() else {
            return local.map(|branch| ReceivedBranch {
                branch,
                equivalent_commits: Vec::new(),
                is_modified_externally: false,
            });
        };
        let head = &fetched.commit;
        let is_own_push =
            matches!(self.read_commit(head).kind, CommitKind::Checkpoint { machine: pusher, .. } if pusher == machine);
        let equivalent_commits = self.find_replaced(head).into_iter().chain([head]).cloned().collect();
        let branch = local.filter(|local| is_own_push || self.is_ancestor(head, &local.commit)).unwrap_or(fetched);
        self.set_local_branch(machine, key, branch.clone());
        let is_modified_externally = matches!(self.read_commit(&branch.commit).kind, CommitKind::Manual);
        Some(ReceivedBranch { branch, equivalent_commits, is_modified_externally })
    }
}
