//! What a clone's refs record about items, whichever backlog they came from.

use std::{cmp::Reverse, collections::BTreeSet, path::Path};

use crate::{
    model::{ItemCommitMetadata, Result, Sha},
    repo::git::Repo,
};

/// How many commits of `HEAD` and of each wave's branch are read.
const MAX_TRACED_COMMIT_COUNT: usize = 500;

impl Repo {
    /// The heads of the branches whose names start with `prefix`: the remote's, and the local ones unless `is_shared`.
    fn list_branch_heads(&self, prefix: &str, is_shared: bool) -> Result<BTreeSet<Sha>> {
        let (objects, mut heads) = (self.open_objects()?, BTreeSet::new());
        let remote_namespace = self.find_remote().map(|remote| remote.format_ref_prefix());
        for namespace in remote_namespace.into_iter().chain((!is_shared).then(|| "refs/heads/".to_owned())) {
            heads.extend(objects.list_refs(&(namespace + prefix))?.into_iter().map(|(_, head)| head));
        }
        Ok(heads)
    }

    /// The newest trace of each item, newest first.
    pub fn list_item_traces(&self, is_shared: bool) -> Result<Vec<ItemCommitMetadata>> {
        let (objects, mut commits) = (self.open_objects()?, Vec::new());
        for head in self.list_branch_heads("gbfleet/", is_shared)?.into_iter().chain(objects.resolve_head()) {
            commits.extend(objects.list_recent_commits(&head, MAX_TRACED_COMMIT_COUNT)?);
        }
        for head in self.list_branch_heads("gb/", is_shared)? {
            commits.push(objects.read_commit(&head)?);
        }
        commits.sort_by_key(|commit| Reverse(commit.commit_seconds));
        let (mut traces, mut seen_keys) = (Vec::new(), BTreeSet::new());
        for commit in &commits {
            let landings = commit.list_landings().map(|(key, landing)| (key, landing.text_digest));
            for (key, fingerprint) in landings.chain(commit.get_item_key().map(|key| (key, None))) {
                if seen_keys.insert(key.clone()) {
                    let backlog_origin = commit.get_backlog_origin().map(Into::into);
                    traces.push(ItemCommitMetadata { key, commit: commit.id.clone(), fingerprint, backlog_origin });
                }
            }
        }
        Ok(traces)
    }

    /// The files of `commit` that `HEAD` lacks.
    pub fn list_removed_paths(&self, commit: &Sha) -> Result<Vec<String>> {
        let objects = self.open_objects()?;
        let Some(head) = objects.resolve_head() else { return Ok(Vec::new()) };
        let changed_paths = objects.list_changed_paths(commit, &head)?;
        Ok(changed_paths.into_iter().filter(|path| !objects.has_path(&head, Path::new(path))).collect())
    }

    /// Whether `HEAD` or a wave's branch has an entry at `path`.
    pub fn is_tracked_by_any_wave(&self, path: &str) -> Result<bool> {
        let (objects, heads) = (self.open_objects()?, self.list_branch_heads("gbfleet/", false)?);
        Ok(heads.into_iter().chain(objects.resolve_head()).any(|head| objects.has_path(&head, Path::new(path))))
    }
}
