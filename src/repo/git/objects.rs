//! In-process access to commits and refs, through libgit2.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::Once,
};

use git2::{ObjectFormat, Oid, Repository, Revwalk, Signature, Sort, Tree};

use super::{
    command::GitCommand,
    handle_pool::{HandlePool, PooledHandle},
    ref_lock::{list_lock_files, retry_ref_update},
};
use crate::model::{Error, Result, Sha};

const MAX_CACHED_TREE_BYTES: usize = 64 << 20;

pub(super) fn discover_repository(directory: &Path) -> Result<Repository, git2::Error> {
    static INITIALIZE: Once = Once::new();
    INITIALIZE.call_once(|| {
        libgit2_sys::init();
        // SAFETY: this option takes one int, and is set before any repository is open.
        unsafe { libgit2_sys::git_libgit2_opts(libgit2_sys::GIT_OPT_ENABLE_FSYNC_GITDIR as _, 1) };
        // By default no tree over 4 KiB is cached, so each lookup of a path would parse its whole directory again.
        // SAFETY: no repository is open yet, so no other thread reads the limit. Failure only costs time.
        let _ = unsafe { git2::opts::set_cache_object_limit(git2::ObjectType::Tree, MAX_CACHED_TREE_BYTES) };
    });
    Repository::discover(directory)
}

/// The author and committer of gbfleet's commits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GitIdentity {
    pub name: String,
    pub email: String,
}

#[derive(Clone, Debug)]
pub(in crate::repo) struct Commit {
    pub id: Sha,
    pub parents: Vec<Sha>,
    pub message: String,
    /// The commit time, in seconds since the Unix epoch.
    pub commit_seconds: i64,
}

/// One update of a ref.
#[derive(Debug)]
pub(in crate::repo) struct ReflogEntry {
    pub old: Sha,
    pub new: Sha,
    pub seconds: i64,
    /// `git commit --amend` made it.
    pub is_amend: bool,
}

/// A short-lived handle on a repository's objects and refs.
pub struct ObjectStore {
    pub(super) repository: PooledHandle,
    identity: Option<GitIdentity>,
}

pub(super) fn to_sha(id: Oid) -> Sha {
    Sha(id.to_string())
}

impl ObjectStore {
    pub(super) fn new(pool: &HandlePool, path: &Path, identity: Option<GitIdentity>) -> Result<Self> {
        Ok(Self { repository: pool.acquire_handle(path)?, identity })
    }

    /// Also reads objects from `directory`. It switches to an unpooled handle, so that no other caller sees them.
    pub(in crate::repo) fn add_alternate(&mut self, directory: &Path) -> Result<()> {
        *self = Self::new(&HandlePool::default(), self.repository.path(), self.identity.clone())?;
        Ok(self.repository.odb()?.add_disk_alternate(&directory.to_string_lossy())?)
    }

    pub(in crate::repo) fn is_sha256(&self) -> bool {
        self.repository.object_format() != ObjectFormat::Sha1
    }

    pub(super) fn parse_oid(&self, id: &Sha) -> Result<Oid> {
        Ok(Oid::from_str_ext(id, self.repository.object_format())?)
    }

    /// `id` names a commit or a tree.
    pub(super) fn find_tree(&self, id: &Sha) -> Result<Tree<'_>> {
        Ok(self.repository.find_object(self.parse_oid(id)?, None)?.peel_to_tree()?)
    }

    fn load_commit(&self, id: &Sha) -> Result<git2::Commit<'_>> {
        Ok(self.repository.find_commit(self.parse_oid(id)?)?)
    }

    /// `id` names a commit or a tree.
    pub fn get_tree_id(&self, id: &Sha) -> Result<Sha> {
        Ok(to_sha(self.find_tree(id)?.id()))
    }

    /// False also if `commit` cannot be read.
    pub(in crate::repo) fn has_tree(&self, commit: &Sha, tree: &Sha) -> bool {
        self.get_tree_id(commit).is_ok_and(|actual| actual == *tree)
    }

    pub(in crate::repo) fn has_object(&self, id: &Sha) -> bool {
        self.parse_oid(id).is_ok_and(|id| self.repository.odb().is_ok_and(|odb| odb.exists(id)))
    }

    pub(in crate::repo) fn resolve_ref(&self, reference: &str) -> Option<Sha> {
        self.repository.refname_to_id(reference).ok().map(to_sha)
    }

    /// The head of the local `branch`.
    pub(in crate::repo) fn resolve_branch(&self, branch: &str) -> Option<Sha> {
        self.resolve_ref(&format!("refs/heads/{branch}"))
    }

    pub fn resolve_head(&self) -> Option<Sha> {
        self.resolve_ref("HEAD")
    }

    pub(super) fn read_symbolic_ref(&self, reference: &str) -> Option<String> {
        Some(self.repository.find_reference(reference).ok()?.symbolic_target().ok()??.to_owned())
    }

    pub(super) fn get_head_branch(&self) -> Option<String> {
        Some(self.read_symbolic_ref("HEAD")?.strip_prefix("refs/heads/")?.to_owned())
    }

    /// Expands a full or abbreviated commit `id`.
    pub(in crate::repo) fn find_commit(&self, id: &Sha) -> Option<Sha> {
        self.repository.find_commit_by_prefix(id).ok().map(|commit| to_sha(commit.id()))
    }

    /// The name and target of each ref whose name starts with `prefix`.
    pub(in crate::repo) fn list_refs(&self, prefix: &str) -> Result<Vec<(String, Sha)>> {
        let references = self.repository.references_glob(&format!("{prefix}*"))?.flatten();
        Ok(references.filter_map(|entry| Some((entry.name().ok()?.to_owned(), to_sha(entry.target()?)))).collect())
    }

    /// Sets `refs/gbfleet/{name}`, which keeps `commit` from being pruned. `None` deletes it.
    pub(in crate::repo) fn set_pin(&self, name: &str, commit: Option<&Sha>) -> Result<()> {
        let name = format!("refs/gbfleet/{name}");
        retry_ref_update(&list_lock_files(self.repository.commondir(), &name), || match commit {
            Some(commit) => Ok(self.repository.reference(&name, self.parse_oid(commit)?, true, "gbfleet").map(drop)?),
            None => self.resolve_ref(&name).map_or(Ok(()), |current| self.delete_ref(&name, &current)),
        })
    }

    /// Points `reference` at `target` only if it is at `expected`. `None` expects that it does not exist.
    pub(super) fn compare_and_swap_ref(&self, reference: &str, expected: Option<&Sha>, target: &Sha) -> Result<()> {
        let expected = self.parse_oid(&expected.cloned().unwrap_or_else(|| Sha("0".repeat(target.len()))))?;
        self.repository.reference_matching(reference, self.parse_oid(target)?, true, expected, "gbfleet")?;
        Ok(())
    }

    /// Deletes `reference` only if it is at `expected`. libgit2 would rewrite `packed-refs` from a copy that it read
    /// before taking the lock, which undoes every ref update that a concurrent `git pack-refs` or `git gc` has packed.
    pub(super) fn delete_ref(&self, reference: &str, expected: &Sha) -> Result<()> {
        let directory = self.repository.workdir().unwrap_or(self.repository.path());
        GitCommand::in_checkout(directory).args(["update-ref", "-d", reference, expected]).run_to_completion()
    }

    pub(super) fn get_worktree_root(&self) -> Option<PathBuf> {
        self.repository.workdir().map(Into::into)
    }

    pub(in crate::repo) fn read_commit(&self, id: &Sha) -> Result<Commit> {
        let commit = self.load_commit(id)?;
        Ok(Commit {
            id: id.clone(),
            parents: commit.parent_ids().map(to_sha).collect(),
            message: String::from_utf8_lossy(commit.message_bytes()).into_owned(),
            commit_seconds: commit.time().seconds(),
        })
    }

    fn start_walk(&self, heads: &[&Sha], hidden: &[&Sha], order: Sort) -> Result<Revwalk<'_>> {
        let mut walk = self.repository.revwalk()?;
        walk.set_sorting(order)?;
        for id in heads {
            walk.push(self.parse_oid(id)?)?;
        }
        for id in hidden {
            walk.hide(self.parse_oid(id)?)?;
        }
        Ok(walk)
    }

    /// The commits that are reachable from any of `heads` and from none of `hidden`, children before parents.
    pub(in crate::repo) fn list_commits(&self, heads: &[&Sha], hidden: &[&Sha]) -> Result<Vec<Commit>> {
        self.start_walk(heads, hidden, Sort::TOPOLOGICAL)?.map(|id| self.read_commit(&to_sha(id?))).collect()
    }

    /// As `list_commits`, but only the ids.
    pub(in crate::repo) fn list_commit_ids(&self, heads: &[Sha], hidden: &[&Sha]) -> Result<BTreeSet<Sha>> {
        if heads.is_empty() {
            return Ok(BTreeSet::new());
        }
        self.start_walk(&Vec::from_iter(heads), hidden, Sort::NONE)?.map(|id| Ok(to_sha(id?))).collect()
    }

    /// The newest `limit` commits of `head`, without walking the whole history.
    pub(in crate::repo) fn list_recent_commits(&self, head: &Sha, limit: usize) -> Result<Vec<Commit>> {
        self.start_walk(&[head], &[], Sort::NONE)?.take(limit).map(|id| self.read_commit(&to_sha(id?))).collect()
    }

    /// `head` and its first-parent ancestors, up to the first that cannot be read.
    pub(in crate::repo) fn walk_first_parents(&self, head: &Sha) -> impl Iterator<Item = Commit> + use<'_> {
        std::iter::successors(self.read_commit(head).ok(), |commit| self.read_commit(commit.parents.first()?).ok())
    }

    /// The updates of `reference`, newest first, up to and including the first for which `should_continue` is false.
    pub(in crate::repo) fn read_reflog(
        &self,
        reference: &str,
        should_continue: impl Fn(&ReflogEntry) -> bool,
    ) -> Result<Vec<ReflogEntry>> {
        let mut entries = Vec::new();
        // libgit2 creates a missing reflog when it is asked to read it.
        if self.resolve_ref(reference).is_none() || !self.repository.reference_has_log(reference)? {
            return Ok(entries);
        }
        for entry in self.repository.reflog(reference)?.iter() {
            let seconds = entry.committer().when().seconds();
            let is_amend = entry.message_bytes().is_some_and(|message| message.starts_with(b"commit (amend)"));
            let (old, new) = (to_sha(entry.id_old()), to_sha(entry.id_new()));
            if !should_continue(entries.push_mut(ReflogEntry { old, new, seconds, is_amend })) {
                break;
            }
        }
        Ok(entries)
    }

    /// `None` for unrelated histories.
    pub(in crate::repo) fn find_merge_base(&self, first: &Sha, second: &Sha) -> Result<Option<Sha>> {
        match self.repository.merge_base(self.parse_oid(first)?, self.parse_oid(second)?) {
            Err(error) if error.code() == git2::ErrorCode::NotFound => Ok(None),
            result => Ok(Some(to_sha(result?))),
        }
    }

    /// A commit is its own ancestor.
    pub(in crate::repo) fn is_ancestor(&self, ancestor: &Sha, descendant: &Sha) -> Result<bool> {
        Ok(ancestor == descendant || self.find_merge_base(ancestor, descendant)?.as_ref() == Some(ancestor))
    }

    /// As `is_ancestor`, but false if either commit cannot be read.
    pub(in crate::repo) fn is_known_ancestor(&self, ancestor: &Sha, descendant: &Sha) -> bool {
        self.is_ancestor(ancestor, descendant).unwrap_or(false)
    }

    /// `tree` names a commit or a tree. No ref points to the new commit.
    pub(in crate::repo) fn create_commit(&self, tree: &Sha, parents: &[&Sha], message: &str) -> Result<Sha> {
        let identity = self.identity.as_ref().ok_or_else(|| Error::internal("git has no identity to commit with"))?;
        let author = Signature::now(&identity.name, &identity.email)?;
        let parents = parents.iter().map(|id| self.load_commit(id)).collect::<Result<Vec<_>>>()?;
        let (tree, parents) = (self.find_tree(tree)?, Vec::from_iter(&parents));
        Ok(to_sha(self.repository.commit(None, &author, &author, message, &tree, &parents)?))
    }

    /// Creates a commit with the author, committer and message of `original`.
    pub(in crate::repo) fn copy_commit(&self, original: &Sha, tree: &Sha, parent: &Sha) -> Result<Sha> {
        let (original, parent, tree) = (self.load_commit(original)?, self.load_commit(parent)?, self.find_tree(tree)?);
        let message = String::from_utf8_lossy(original.message_bytes());
        let (author, committer) = (original.author(), original.committer());
        Ok(to_sha(self.repository.commit(None, &author, &committer, &message, &tree, &[&parent])?))
    }
}
