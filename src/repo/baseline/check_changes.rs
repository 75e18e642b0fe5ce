//! Collecting the findings of a change, and creating its baseline commit.

use std::{collections::BTreeSet, path::PathBuf};

use super::{
    classifier::CheckChangeClassifier,
    definition::CheckDefinition,
    finding::{BaselineReplacement, CheckFinding},
};
use crate::{
    model::{PathContext, Result, Sha},
    repo::{
        git::{TreeChange, TreeEntry},
        wave_branch::WaveBranch,
    },
    util::text::truncate_to_line,
};

const MAX_WARNING_COUNT: usize = 50;

/// What a change does to the tests and to the files that decide what verify runs.
#[derive(Debug)]
pub struct CheckChanges {
    commit: Sha,
    findings: Vec<(TreeChange, CheckFinding)>,
}

impl CheckChanges {
    /// One sentence for each indication that the check is weakened.
    pub fn format_warnings(&self) -> Vec<String> {
        let warnings = self.findings.iter().flat_map(|(change, finding)| {
            let path = truncate_to_line(&change.path.to_string_lossy(), 200);
            finding.warnings.iter().map(move |warning| format!("{path} {warning}"))
        });
        warnings.take(MAX_WARNING_COUNT).collect()
    }

    /// The paths that require a baseline run.
    pub fn list_suspect_paths(&self) -> Vec<String> {
        let suspects = self.findings.iter().filter(|(_, finding)| finding.is_suspect);
        suspects.map(|(change, _)| change.path.to_string_lossy().into_owned()).collect()
    }
}

impl WaveBranch {
    /// Compares `commit` with `parent`. If it merges the base, only paths that differ from both parents count.
    pub fn find_check_changes(&self, parent: &Sha, commit: &Sha, verify: &str) -> Result<CheckChanges> {
        let objects = self.repo().open_objects()?;
        let (mut changes, mut base) = (objects.list_changes(parent, commit)?, parent.clone());
        if let [first_parent, merged_base] = &objects.read_commit(commit)?.parents[..]
            && first_parent == parent
        {
            let paths: BTreeSet<PathBuf> = changes.into_iter().map(|change| change.path).collect();
            (changes, base) = (objects.list_changes(merged_base, commit)?, merged_base.clone());
            changes.retain(|change| paths.contains(&change.path));
        }
        changes.retain(|change| !self.backlog().contains_path(&change.path.to_string_lossy()));
        let read_text = |path: &str| objects.read_file(&base, path).map(String::from_utf8_lossy_owned);
        let manifests = objects.find_entries(&base, |name, _| name == "package.json")?;
        let manifests: Vec<String> = manifests.into_iter().map(|(path, _)| path).collect();
        let definition = CheckDefinition::from_verify_command(verify, &manifests, read_text);
        let classifier = CheckChangeClassifier::new(&objects, definition, &changes);
        let findings = changes.iter().filter_map(|change| Some((change.clone(), classifier.classify_change(change)?)));
        Ok(CheckChanges { commit: commit.clone(), findings: findings.collect() })
    }

    /// Creates the baseline commit. The caller pins it.
    pub fn create_baseline_commit(&self, CheckChanges { commit, findings }: &CheckChanges) -> Result<Sha> {
        let directory = tempfile::tempdir().with_path(&std::env::temp_dir())?;
        let index = directory.path().join("index");
        let build_command =
            || self.repo().build_git_command().env("GIT_INDEX_FILE", &index).args(["-c", "core.splitIndex=false"]);
        let mut entries = Vec::new();
        for (change, finding) in findings {
            let entry = match (&finding.replacement, &change.new) {
                (BaselineReplacement::Merged(content), Some(new)) => {
                    let id =
                        build_command().args(["hash-object", "-w", "--stdin"]).with_input(&**content).read_sha()?;
                    Some(TreeEntry { id, mode: new.mode })
                }
                _ => change.old.clone(),
            };
            entries.push((change.path.clone(), entry));
        }
        build_command().args(["read-tree", commit]).run_to_completion()?;
        build_command().update_index(commit.len(), &entries)?;
        let tree = build_command().arg("write-tree").read_sha()?;
        self.repo().open_objects()?.create_commit(&tree, &[commit], "The base's tests and check definitions\n")
    }
}
