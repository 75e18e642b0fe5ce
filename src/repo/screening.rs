//! Scanning a change for what must not land (secrets, conflict markers) and for what needs the user's approval.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet},
    os::unix::ffi::OsStrExt,
};

use super::git::{Commit, ObjectStore, Repo, TreeEntry, merge_tree::is_conflict_marker};
use crate::{
    model::{
        Result, SecretMatches, Secrets, Sha,
        encodings::{Encoding, remove_nuls},
        find_well_known_credentials,
    },
    util::text::sanitize_text,
};

/// For each window of a file.
const MAX_CREDENTIAL_COUNT: usize = 1000;
/// Forges reject a larger blob.
const MAX_PUSHED_BLOB_BYTES: u64 = 100 << 20;

/// Files that decide what gbfleet or a CI service runs. A CI service runs them with its own secrets.
const SENSITIVE_PATH_PREFIXES: [&str; 20] = [
    "gbfleet.toml",
    "fleet.toml",
    ".gbagent.toml",
    ".gbfleet/",
    ".github/workflows/",
    ".github/actions/",
    ".gitlab-ci.yml",
    ".gitlab/ci/",
    ".circleci/",
    ".buildkite/",
    ".travis.yml",
    ".drone.yml",
    ".woodpecker",
    ".forgejo/workflows/",
    ".gitea/workflows/",
    "azure-pipelines.yml",
    "bitbucket-pipelines.yml",
    "jenkinsfile",
    "appveyor.yml",
    ".ci/",
];

#[derive(Debug, Default)]
pub(super) struct ChangeScan {
    /// The paths with a marker that one of gbfleet's own merges wrote.
    pub(super) conflict_marker_paths: Vec<String>,
    /// A description of each known secret in the change, and of each file that could not be read.
    pub(super) leaks: Vec<String>,
    /// A description of each change that the user must approve before it is pushed.
    pub(super) sensitive_changes: Vec<String>,
}

/// Maps each matched value to its source or kind.
type MatchedValues = BTreeMap<Vec<u8>, String>;

#[derive(Default)]
struct FileScan {
    /// For an LFS file, the size of the pointer.
    blob_size: u64,
    marker_count: usize,
    secrets: MatchedValues,
    credentials: MatchedValues,
}

impl Repo {
    /// Scans what the tree `to` adds to the tree `from`.
    pub(super) fn scan_change(&self, from: &Sha, to: &Sha, secrets: &Secrets) -> Result<ChangeScan> {
        let (objects, mut scan) = (self.open_objects()?, ChangeScan::default());
        let old_blobs = LazyCell::new(|| {
            BTreeSet::from_iter(objects.find_entries(from, |_, _| true).into_iter().flatten().map(|(_, id)| id))
        });
        for change in objects.list_changes(from, to)? {
            let path = change.path.to_string_lossy();
            let label = LazyCell::new(|| sanitize_text(&secrets.mask_text(&*path)));
            if change.old.is_none() {
                let source = find_secret_source(change.path.as_os_str().as_bytes(), secrets)?;
                scan.leaks.extend(source.map(|source| format!("the name {} holds {source}", *label)));
            }
            let lowercase_path = path.to_lowercase();
            if SENSITIVE_PATH_PREFIXES.iter().any(|prefix| lowercase_path.starts_with(prefix)) {
                scan.sensitive_changes.push(format!("it changes {}", *label));
            }
            let Some(id) = change.new.as_ref().and_then(TreeEntry::get_blob_id) else { continue };
            let new = match self.scan_file(&objects, id, secrets) {
                Ok(file_scan) => file_scan,
                // It adds no content, as when an LFS file whose object was never fetched is renamed.
                Err(_) if old_blobs.contains(id) => continue,
                Err(error) => {
                    scan.leaks.push(format!("{} cannot be screened: {}", *label, error.message));
                    continue;
                }
            };
            if new.blob_size > MAX_PUSHED_BLOB_BYTES {
                scan.sensitive_changes.push(format!("{} is over 100 MiB", *label));
            }
            if new.marker_count + new.secrets.len() + new.credentials.len() == 0 {
                continue;
            }
            // If the old version cannot be read, everything in the new one counts as added.
            let old = change.old.as_ref().and_then(|old| self.scan_file(&objects, old.get_blob_id()?, secrets).ok());
            let old = old.unwrap_or_default();
            let find_added = |new: MatchedValues, old: &MatchedValues| {
                new.into_iter().find(|(value, _)| !old.contains_key(value)).map(|(_, description)| description)
            };
            scan.conflict_marker_paths.extend((new.marker_count > old.marker_count).then(|| String::clone(&label)));
            scan.leaks.extend(find_added(new.secrets, &old.secrets).map(|source| format!("{} holds {source}", *label)));
            let credential = find_added(new.credentials, &old.credentials);
            scan.sensitive_changes.extend(credential.map(|kind| format!("{} holds what looks like {kind}", *label)));
        }
        Ok(scan)
    }

    /// The secrets in the message of `commit`, or those that it adds to every parent. A root is compared with `base`.
    pub(super) fn find_commit_leaks(&self, commit: &Commit, base: &Sha, secrets: &Secrets) -> Result<Vec<String>> {
        // gbfleet masks the titles in its own messages, and their trailers contain no input.
        if commit.get_item_key().is_none()
            && let Some(source) = find_secret_source(commit.message.as_bytes(), secrets)?
        {
            return Ok(vec![format!("its message holds {source}")]);
        }
        let mut leaks = Vec::new();
        for parent in commit.parents.iter().chain(commit.parents.is_empty().then_some(base)) {
            leaks = self.scan_change(parent, &commit.id, secrets)?.leaks;
            if leaks.is_empty() {
                break;
            }
        }
        Ok(leaks)
    }

    /// Which of `candidates` the files of `commit` contain unencoded.
    pub fn scan_commit_files(
        &self,
        commit: &Sha,
        candidates: &Secrets,
        includes_binary: bool,
    ) -> Result<SecretMatches> {
        // git only prints the lines: its own search time is proportional to the number of patterns.
        let options = ["grep", "--no-color", "--no-line-number", "--no-column", "-hF", "-e", ""];
        let command =
            self.build_git_command().args(options).args([if includes_binary { "-a" } else { "-I" }, commit, "--"]);
        let mut matches = SecretMatches::default();
        // It exits 1 if there are no lines.
        command.read_windows(&[0, 1], &mut |window| {
            candidates.scan_view(window, Encoding::Plain, &mut matches)?;
            if includes_binary && window.contains(&0) {
                candidates.scan_view(&remove_nuls(window), Encoding::Wide, &mut matches)?;
            }
            Ok(())
        })?;
        Ok(matches)
    }

    fn scan_file(&self, objects: &ObjectStore, id: &Sha, secrets: &Secrets) -> Result<FileScan> {
        let (mut scan, mut matches) = (FileScan::default(), SecretMatches::default());
        let (blob_size, size) = self.read_file_windows(objects, id, &mut |window| {
            scan.marker_count += window.split(|&byte| byte == b'\n').filter(|line| is_conflict_marker(line)).count();
            let mut find_credentials = |view: &[u8]| {
                let credentials = find_well_known_credentials(view).take(MAX_CREDENTIAL_COUNT);
                scan.credentials.extend(credentials.map(|(kind, value)| (value.into(), kind.into())));
            };
            secrets.scan_views(window, &mut matches, &mut find_credentials).map(drop)
        })?;
        Ok(FileScan { blob_size, secrets: secrets.resolve_matches(matches, size), ..scan })
    }
}

/// The source of a secret that `text`, a path or a commit message, contains.
fn find_secret_source(text: &[u8], secrets: &Secrets) -> Result<Option<String>> {
    let mut matches = SecretMatches::default();
    secrets.scan_views(text, &mut matches, &mut |_| {})?;
    Ok(secrets.resolve_matches(matches, text.len() as u64).into_values().next())
}
