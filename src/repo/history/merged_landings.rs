//! Which items' landings the base has merged, and has not reverted.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    commit_message::format_pull_request_title,
    merge_detection::MergeDetector,
    reverts::{map_reverted_commits, remove_reverted_commits},
};
use crate::{
    model::{Item, ItemKey, Landing, Result, Sha, Verdict, VerifyResult},
    repo::git::{Commit, TreeEntry},
};

/// A landing whose content the base had at some time.
struct MergedLanding {
    key: ItemKey,
    commit: Sha,
    /// The landing that `has_commit` found in the base: this one, or a descendant that was squashed with it.
    detected_commit: Sha,
}

/// One landing's change to one path.
struct PathChange<'a> {
    commit: &'a Sha,
    before: Option<TreeEntry>,
    after: Option<TreeEntry>,
}

impl MergeDetector<'_> {
    /// How many commits of the base are searched for reverts, and for items that are merged but not marked done.
    pub const RECENT_COMMIT_COUNT: usize = 2000;

    /// The keys of those `landings` that the base has, and has not reverted.
    pub fn filter_merged(&mut self, landings: Vec<(ItemKey, Sha)>) -> Result<BTreeSet<ItemKey>> {
        let add_time = |(key, id)| Some((self.objects.read_commit(&id).ok()?.commit_seconds, key, id));
        let mut landings: Vec<(i64, ItemKey, Sha)> = landings.into_iter().filter_map(add_time).collect();
        landings.sort();
        // A squash has only a wave's combined change, so a merged landing implies that its ancestors are merged.
        let mut detected: BTreeMap<Sha, Sha> = BTreeMap::new();
        for (.., id) in landings.iter().rev() {
            if !detected.contains_key(id) && self.has_commit(id)? {
                let ancestors = self.objects.list_commits(&[id], &[self.base])?.into_iter().map(|commit| commit.id);
                for commit in ancestors.chain([id.clone()]) {
                    detected.entry(commit).or_insert_with(|| id.clone());
                }
            }
        }
        let merged = landings.into_iter().filter_map(|(_, key, commit)| {
            Some(MergedLanding { key, detected_commit: detected.get(&commit)?.clone(), commit })
        });
        self.exclude_reverted_landings(merged.collect())
    }

    /// For each of `keys`, the newest landing that the last `commit_limit` commits of `head` contain or quote.
    pub fn find_landings(
        &self,
        head: &Sha,
        keys: &BTreeSet<&ItemKey>,
        commit_limit: usize,
    ) -> Result<BTreeMap<ItemKey, Landing>> {
        let mut landings = BTreeMap::new();
        for commit in remove_reverted_commits(self.objects.list_recent_commits(head, commit_limit)?) {
            if commit.list_named_keys().any(|key| keys.contains(&key)) {
                for (key, landing) in commit.list_landings().filter(|(key, _)| keys.contains(&key)) {
                    landings.entry(key).or_insert(landing);
                }
            }
        }
        Ok(landings)
    }

    /// Those `open_items` whose pull requests are merged according to the base's commit messages, which may be a
    /// clone's only evidence. An item that was marked done after the merge, and then reopened, is omitted.
    pub fn find_named_landings(&self, open_items: &[&Item]) -> Result<BTreeMap<ItemKey, Landing>> {
        let by_title = BTreeMap::from_iter(open_items.iter().map(|item| (format_pull_request_title(item), &item.key)));
        let mut open_keys: BTreeSet<&ItemKey> = open_items.iter().map(|item| &item.key).collect();
        let (mut landings, mut backlog_versions) = (BTreeMap::new(), BTreeSet::new());
        for commit in remove_reverted_commits(self.objects.list_recent_commits(self.base, Self::RECENT_COMMIT_COUNT)?) {
            // A forge's squash may keep only the title, followed by the pull request's number.
            let title = commit.message.lines().next().and_then(|subject| subject.strip_suffix(')')?.rsplit_once(" (#"));
            let title_key = title.and_then(|(title, _)| by_title.get(title)).map(|key| (*key).clone());
            if backlog_versions.insert(self.objects.list_entry_ids(&commit.id, &self.backlog.list_paths())) {
                self.objects.list_done_keys(&commit.id, self.backlog).iter().for_each(|key| _ = open_keys.remove(key));
            }
            for key in commit.list_named_keys().chain(title_key).filter(|key| open_keys.contains(key)) {
                let quoted = commit.list_landings().find(|(quoted_key, _)| *quoted_key == key);
                let text_digest = quoted.and_then(|(_, landing)| landing.text_digest);
                landings.entry(key).or_insert_with(|| Landing { text_digest, ..build_merged_landing(&commit) });
            }
        }
        Ok(landings)
    }

    /// The landing that the `proposed` commit describes. `merged` is the base's commit for it, if that differs.
    pub fn read_landing(&self, proposed: &Sha, merged: Option<Sha>) -> Result<Landing> {
        let landing = build_merged_landing(&self.objects.read_commit(proposed)?);
        Ok(Landing { commit: merged.unwrap_or_else(|| proposed.clone()), ..landing })
    }

    fn exclude_reverted_landings(&self, landings: Vec<MergedLanding>) -> Result<BTreeSet<ItemKey>> {
        if landings.is_empty() {
            return Ok(BTreeSet::new());
        }
        let reverted = map_reverted_commits(&self.objects.list_recent_commits(self.base, Self::RECENT_COMMIT_COUNT)?);
        let read_target =
            |(id, revert)| Some((self.objects.read_commit(&self.objects.find_commit(&id)?).ok()?, revert));
        let reverted: Vec<(Commit, Sha)> = reverted.into_iter().filter_map(read_target).collect();
        let mut paths: BTreeMap<&Sha, BTreeSet<String>> = BTreeMap::new();
        let mut changes: BTreeMap<String, Vec<PathChange<'_>>> = BTreeMap::new();
        for commit in BTreeSet::from_iter(landings.iter().map(|landing| &landing.commit)) {
            let Some(parent) = self.objects.read_commit(commit)?.parents.into_iter().next() else { continue };
            for path in paths.entry(commit).insert_entry(self.list_changed_paths(&parent, commit)?).get() {
                let [before, after] = [&parent, commit].map(|side| self.objects.find_entry(side, path));
                changes.entry(path.clone()).or_default().push(PathChange { commit, before, after });
            }
        }
        let (mut keys, no_paths) = (BTreeSet::new(), BTreeSet::new());
        for landing in &landings {
            let paths = paths.get(&landing.commit).unwrap_or(&no_paths);
            if !self.is_reverted_by_message(landing, paths, &reverted)?
                && !self.is_reverted_by_content(&landing.commit, paths, &changes)?
            {
                keys.insert(landing.key.clone());
            }
        }
        Ok(keys)
    }

    /// Whether one of the `reverted` commits is `landing`, a copy of it, or the squash that merged it.
    fn is_reverted_by_message(
        &self,
        landing: &MergedLanding,
        paths: &BTreeSet<String>,
        reverted: &[(Commit, Sha)],
    ) -> Result<bool> {
        for (commit, revert) in reverted {
            let is_named = commit.id == landing.commit || commit.list_named_keys().any(|key| key == landing.key);
            // A landing that descends from the revert is a rebuild.
            if (is_named || self.is_squash_of(commit, landing, paths)?) && !self.is_ancestor(revert, &landing.commit) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn is_squash_of(&self, commit: &Commit, landing: &MergedLanding, paths: &BTreeSet<String>) -> Result<bool> {
        let [parent] = &commit.parents[..] else { return Ok(false) };
        if commit.get_item_key().is_some() || self.list_changed_paths(parent, &commit.id)?.is_disjoint(paths) {
            return Ok(false);
        }
        let has_landing = |base: &Sha| -> Result<bool> {
            let mut detector = self.with_base(base)?;
            Ok(detector.has_commit(&landing.detected_commit)? || detector.has_commit(&landing.commit)?)
        };
        Ok(has_landing(&commit.id)? && !has_landing(parent)?)
    }

    /// Detects a revert with any message: one commit restores each of `paths` to its content before `landing`, and
    /// changes only paths that landings changed. A later landing that restores a path is no revert, nor is a rename.
    fn is_reverted_by_content(
        &self,
        landing: &Sha,
        paths: &BTreeSet<String>,
        changes: &BTreeMap<String, Vec<PathChange<'_>>>,
    ) -> Result<bool> {
        let is_restored = |path: &String| {
            let (current, changes) = (self.objects.find_entry(self.base, path), &changes[path]);
            changes.iter().any(|change| change.before == current && self.is_ancestor(change.commit, landing))
                && !changes.iter().any(|change| change.after == current && self.is_ancestor(landing, change.commit))
        };
        if paths.is_empty() || !paths.iter().all(is_restored) {
            return Ok(false);
        }
        for commit in self.objects.list_commits(&[self.base], &[landing])? {
            let [parent] = &commit.parents[..] else { continue };
            let changed_paths = self.list_changed_paths(parent, &commit.id)?;
            let equals_base =
                |path: &String| self.objects.find_entry(&commit.id, path) == self.objects.find_entry(self.base, path);
            if paths.is_subset(&changed_paths) && paths.iter().all(equals_base) {
                return Ok(changed_paths.iter().all(|path| changes.contains_key(path)));
            }
        }
        Ok(false)
    }
}

/// A `commit` without landing trailers counts as unverified and unjudged.
fn build_merged_landing(commit: &Commit) -> Landing {
    let (verify, verdict, text_digest) = match commit.get_landing() {
        Some((_, landing)) => (landing.verify, landing.verdict, landing.text_digest),
        None => (VerifyResult::None, Verdict::Unjudged, None),
    };
    let commit = commit.id.clone();
    Landing { commit, unchanged: false, verify, verdict, ticked: false, sensitive: false, text_digest }
}
