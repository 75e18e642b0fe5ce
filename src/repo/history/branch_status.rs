//! A wave's branch relative to its base: what has landed, and what the base has absorbed or dropped.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    backlog_writer::BacklogWriter, commit_message::BasePosition, dropped_commits::BaseRefs,
    merge_detection::MergeDetector, reverts::collect_landings,
};
use crate::{
    model::{CompletionMarks, Error, Item, ItemFingerprint, ItemKey, Landing, Result, Sha},
    repo::git::{Commit, ObjectStore, Repo},
};

/// How many first-parent ancestors are searched for a `Gbfleet-Base` trailer.
const MAX_BASE_SEARCH_DEPTH: usize = 100;

#[derive(Clone, Debug)]
pub struct BranchStatus {
    base: String,
    base_commit: Sha,
    /// The head of the wave's branch, if that exists.
    head: Option<Sha>,
    /// The landings that the base does not have yet.
    landings: BTreeMap<ItemKey, Landing>,
    absorbed: Option<Sha>,
    /// `Some` if the base has dropped commits that the branch was built on.
    commits_to_replay: Option<Vec<Commit>>,
    dropped_landings: BTreeMap<ItemKey, Landing>,
    contains_base: bool,
    /// See `BasePosition`.
    reflog_cursor: String,
}

impl BranchStatus {
    /// For a wave that has no branch of its own.
    pub fn from_base(base: &str, base_commit: Sha) -> Self {
        Self {
            base: base.to_owned(),
            base_commit,
            head: None,
            landings: BTreeMap::new(),
            absorbed: None,
            commits_to_replay: None,
            dropped_landings: BTreeMap::new(),
            contains_base: false,
            reflog_cursor: String::new(),
        }
    }

    /// `base_flag` is `--base`, and `stored_base` is the base that the ledger has for `wave`.
    pub fn compute_for_wave(
        repo: &Repo,
        wave: &str,
        base_flag: Option<&str>,
        stored_base: Option<&str>,
        backlog: &dyn BacklogWriter,
    ) -> Result<Self> {
        let (objects, branch) = (repo.open_objects()?, format_wave_branch_name(wave));
        let head = objects.resolve_branch(&branch);
        let stored_base = stored_base.map(Into::into).or_else(|| find_recorded_base(&objects, head.as_ref()?));
        let base = choose_base(repo, wave, base_flag, stored_base.as_deref())?;
        let former_base = stored_base.filter(|name| *name != base && matches!(repo.find_branch(name), Ok(Some(_))));
        let pinned_base = resolve_pinned_base(&objects, wave).filter(|_| former_base.is_none());
        let status = Self::compare_with_base(repo, &base, head.clone(), pinned_base, backlog)?;
        let Some(former_base) = former_base.filter(|_| status.has_unmerged_work()) else { return Ok(status) };
        if Self::compare_with_base(repo, &former_base, head.clone(), None, backlog)?.has_unmerged_work() {
            return Err(create_base_mismatch_error(&branch, &former_base, &base));
        }
        Ok(Self { absorbed: head, commits_to_replay: None, landings: BTreeMap::new(), ..status })
    }

    /// `pinned_base` is the commit of `base` that this clone last saw in the branch whose head is `head`.
    pub fn compare_with_base(
        repo: &Repo,
        base: &str,
        head: Option<Sha>,
        pinned_base: Option<Sha>,
        backlog: &dyn BacklogWriter,
    ) -> Result<Self> {
        // The cursor is read before the base's head, so that no later update of the base is older than it.
        let refs = BaseRefs::new(repo, &repo.open_objects()?, base);
        let reflog_cursor = refs.read_cursor(&repo.open_objects()?)?;
        let Some(base_commit) = repo.find_branch(base)? else {
            let message = format_args!("base branch {base:?} does not exist or has no commits");
            return Err(Error::config(message, "Name one with --base"));
        };
        let mut status = Self { head, reflog_cursor, ..Self::from_base(base, base_commit.clone()) };
        let Some(head) = &status.head else { return Ok(status) };
        let mut detector = MergeDetector::new(repo, &base_commit, backlog)?;
        if repo.is_shallow() && detector.objects.find_merge_base(head, &base_commit)?.is_none() {
            let message = format_args!("this clone is too shallow to compare the wave's branch with {base}");
            return Err(Error::config(message, "Run `git fetch --unshallow`, or clone with all history"));
        }
        let mut commits = detector.list_unmerged_commits(head, None)?;
        let dropped_commits = detector.find_dropped_commits(&refs, &commits, pinned_base)?;
        let is_rewritten = !dropped_commits.is_empty();
        if is_rewritten {
            detector.set_dropped_commits(dropped_commits);
            let landings =
                collect_landings(std::mem::replace(&mut commits, detector.list_unmerged_commits(head, None)?));
            status.dropped_landings = filter_dropped_landings(&detector, head, landings, &commits)?;
        }
        if commits.iter().all(|commit| commit.get_absorbed_commit().is_some()) {
            (status.absorbed, status.commits_to_replay) = (Some(head.clone()), is_rewritten.then(Vec::new));
            return Ok(status);
        }
        // Unless some commits are hidden as absorbed, this needs no second walk of the branch.
        status.contains_base = match commits.iter().any(|commit| commit.get_absorbed_commit().is_some()) {
            true => detector.objects.is_ancestor(&base_commit, head)?,
            false => commits.iter().any(|commit| commit.parents.contains(&base_commit)),
        };
        if is_rewritten || !status.contains_base {
            status.absorbed = detector.find_absorbed_commit(&commits)?;
        }
        if status.absorbed.is_some() {
            commits = detector.list_unmerged_commits(head, status.absorbed.as_ref())?;
        }
        status.commits_to_replay = is_rewritten.then(|| commits.clone());
        status.landings = collect_landings(commits);
        Ok(status)
    }

    /// Renames the base of a status that was computed against its remote-tracking branch.
    pub fn with_base(self, base: &str) -> Self {
        Self { base: base.to_owned(), ..self }
    }

    pub fn base(&self) -> &str {
        &self.base
    }

    pub fn base_commit(&self) -> &Sha {
        &self.base_commit
    }

    pub fn head(&self) -> Option<&Sha> {
        self.head.as_ref()
    }

    pub fn landings(&self) -> &BTreeMap<ItemKey, Landing> {
        &self.landings
    }

    pub fn has_unmerged_work(&self) -> bool {
        self.head != self.absorbed
    }

    /// The commit that builds would start from, before any merge of a base that has moved.
    pub fn get_tip(&self) -> &Sha {
        self.head.as_ref().filter(|_| self.has_unmerged_work()).unwrap_or(&self.base_commit)
    }

    pub(in crate::repo) fn get_base_position(&self) -> BasePosition {
        BasePosition { commit: self.base_commit.clone(), reflog_cursor: self.reflog_cursor.clone() }
    }

    /// Whether the branch descends from `base_commit`. It is computed only if the branch has unmerged work.
    pub(in crate::repo) fn contains_base(&self) -> bool {
        self.contains_base
    }

    /// Whether the branch has commits that the user has dropped from the base.
    pub fn has_dropped_commits(&self) -> bool {
        self.commits_to_replay.is_some()
    }

    /// The branch's own commits, newest first. Empty unless `has_dropped_commits`.
    pub(in crate::repo) fn commits_to_replay(&self) -> &[Commit] {
        self.commits_to_replay.as_deref().unwrap_or_default()
    }

    /// The commits of the landings that the base had and has dropped, and of which it has no amended copy.
    pub(in crate::repo) fn iter_dropped_landings(&self) -> impl ExactSizeIterator<Item = &Sha> {
        self.dropped_landings.values().map(|landing| &landing.commit)
    }

    /// The newest commit of the branch whose content the base has, and has not dropped.
    pub fn get_absorbed_commit(&self) -> Option<&Sha> {
        self.absorbed.as_ref()
    }

    /// Those of `items` that are marked done in the base's version of the backlog, under the same headings.
    pub fn list_done_in_base<'a>(
        &self,
        repo: &Repo,
        backlog: &dyn BacklogWriter,
        items: impl Iterator<Item = &'a Item>,
    ) -> Result<BTreeSet<ItemKey>> {
        let files = repo.open_objects()?.read_files(&self.base_commit, &backlog.list_paths());
        let done_keys = backlog.list_done_keys(files.clone());
        let omit_text =
            |text: &String| ItemFingerprint { text: "", ..ItemFingerprint::from_serialized(text) }.to_serialized();
        let to_mark = |item: &Item| (item.key.clone(), item.fingerprint.as_ref().map(omit_text));
        let marks: CompletionMarks = items.filter(|item| done_keys.contains(&item.key)).map(to_mark).collect();
        Ok(if marks.is_empty() { BTreeSet::new() } else { backlog.mark_done(files, &marks).1 })
    }
}

/// Those `landings` of the branch at `head` that are not among its `remaining` commits, and not done in the base.
fn filter_dropped_landings(
    detector: &MergeDetector<'_>,
    head: &Sha,
    mut landings: BTreeMap<ItemKey, Landing>,
    remaining: &[Commit],
) -> Result<BTreeMap<ItemKey, Landing>> {
    let remaining: BTreeSet<&Sha> = remaining.iter().map(|commit| &commit.id).collect();
    let mut done_keys = detector.objects.list_done_keys(detector.base, detector.backlog);
    for commit in detector.objects.list_commits(&[detector.base], &[head])? {
        done_keys.extend(commit.list_named_keys().chain(detector.find_amended_landing(&commit)?.map(|(key, _)| key)));
    }
    landings.retain(|key, landing| !remaining.contains(&landing.commit) && !done_keys.contains(key));
    Ok(landings)
}

pub(in crate::repo) fn format_wave_branch_name(wave: &str) -> String {
    format!("gbfleet/{wave}")
}

/// The commit of the base that this clone last saw in the branch of `wave`.
pub(in crate::repo) fn resolve_pinned_base(objects: &ObjectStore, wave: &str) -> Option<Sha> {
    objects.resolve_ref(&format!("refs/gbfleet/base/{wave}"))
}

pub(in crate::repo) fn create_base_mismatch_error(branch: &str, former_base: &str, base: &str) -> Error {
    Error::config(
        format_args!("{branch} has unmerged work that is based on {former_base}, but this run's base is {base}"),
        format_args!("Pass --base {former_base} to continue it, or --wave NAME to start another wave"),
    )
}

/// `base_flag`, or else the current branch. gbfleet's own branches contain unmerged or unreviewed work, so if one of
/// them is checked out, `stored_base` is used.
pub fn choose_base(repo: &Repo, wave: &str, base_flag: Option<&str>, stored_base: Option<&str>) -> Result<String> {
    let (branch, current) = (format_wave_branch_name(wave), repo.get_current_branch()?);
    match (base_flag, current) {
        (Some(base), _) if base == branch => {
            Err(Error::config(format_args!("{branch} cannot be its own base"), "Name another with --base"))
        }
        (Some(base), _) => Ok(base.to_owned()),
        (None, Some(current)) if current != branch && !current.starts_with(&format!("gb/{wave}-")) => Ok(current),
        (None, Some(current)) => stored_base.map(Into::into).ok_or_else(|| {
            Error::config(format_args!("{current} is checked out, and its base is not known"), "Name it with --base")
        }),
        (None, None) => Err(Error::config(
            format_args!("no branch is checked out in {}", repo.root().display()),
            "Switch to the branch to build on, or name it with --base",
        )),
    }
}

/// The newest `Gbfleet-Base` trailer in the first-parent history of `head`.
pub(in crate::repo) fn find_recorded_base(objects: &ObjectStore, head: &Sha) -> Option<String> {
    let mut commits = objects.walk_first_parents(head).take(MAX_BASE_SEARCH_DEPTH);
    commits.find_map(|commit| commit.get_base_name().map(Into::into))
}
