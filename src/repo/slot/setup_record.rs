//! The record of a slot's last setup. It decides whether setup can be skipped, and which files are not the agent's work.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};
use walkdir::{DirEntry, WalkDir};

use super::setup_inputs::{has_install_script, list_dependency_manifests};
use crate::{
    model::{Result, Sha},
    repo::{
        git::{ObjectStore, index::split_paths},
        snapshot::{NestedRepositories, WorktreeSnapshot},
        worktree::{Worktree, filesystem::read_regular_file, scan::is_build_cache},
    },
};

/// The inputs and outputs of a successful setup. Paths are relative to the worktree's `root`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct SetupRecord {
    #[serde(rename = "inputs")]
    input_digest: String,
    /// The commit's tree, if setup created more than dependencies. Such output may depend on any file.
    built_from: Option<Sha>,
    /// The outputs that git ignores.
    ignored: Vec<PathBuf>,
    /// The outputs that git would commit, with size and mtime. One is the agent's work only if the agent changes it.
    files: Vec<(PathBuf, Option<(u64, SystemTime)>)>,
    /// The submodules that it checked out, each with the tree of its files. They are also in `ignored`.
    #[serde(default)]
    submodules: BTreeMap<PathBuf, Sha>,
}

impl SetupRecord {
    /// Records the untracked paths in `worktree`, other than the `--copy` paths `copies`, as setup's outputs.
    pub fn capture_outputs(
        worktree: &Worktree<'_>,
        commit: &Sha,
        input_digest: String,
        copies: &[PathBuf],
    ) -> Result<Self> {
        let submodules = worktree.list_initialized_submodules(commit)?;
        let (root, scan) = (worktree.root(), worktree.scan_and_remove_nested_git(commit, submodules.paths())?);
        worktree.replace_last_scan(Some(scan.clone()));
        let snapshot = WorktreeSnapshot::from_scan(worktree, commit, copies, &scan, &[])?;
        let command = snapshot.build_git_command().args(["status", "--porcelain", "-z", "--no-renames"]);
        let output =
            command.args(["--ignored=matching", "--untracked-files=all", "--ignore-submodules"]).read_bytes()?;
        let mut record = Self { input_digest, ..Self::default() };
        for entry in split_paths(&output) {
            let Some((status, path)) = entry.to_str().and_then(|entry| entry.split_at_checked(3)) else { continue };
            let path = PathBuf::from(path.trim_end_matches('/'));
            match status {
                _ if path.ends_with("__pycache__") || copies.iter().any(|copy| path.starts_with(copy)) => {}
                "!! " => record.ignored.push(path),
                "?? " => record.files.push((path.clone(), read_size_and_mtime(&root.join(path)))),
                _ => {}
            }
        }
        if scan.index_diff.is_none() {
            for path in worktree.list_populated_gitlinks(commit, submodules.paths())?.into_keys() {
                let tree = NestedRepositories::new(worktree, commit, copies).hash_submodule(&path)?;
                record.ignored.push(path.clone());
                record.submodules.insert(path, tree);
            }
        }
        let objects = worktree.repo().open_objects()?;
        if has_install_script(&objects, commit)? || record.has_build_output(root, worktree.keep()) {
            record.built_from = Some(objects.get_tree_id(commit)?);
        }
        Ok(record)
    }

    /// `digest` is `None` if there is no setup command.
    pub fn has_inputs(&self, digest: Option<&str>) -> bool {
        digest == Some(&self.input_digest)
    }

    /// The same outputs, with inputs that no commit has.
    pub fn into_invalidated(self) -> Self {
        Self { input_digest: String::new(), ..self }
    }

    pub fn is_built_from_other_tree(&self, objects: &ObjectStore, commit: &Sha) -> bool {
        self.built_from
            .as_ref()
            .is_some_and(|built_from| objects.get_tree_id(commit).is_ok_and(|tree| tree != *built_from))
    }

    pub fn get_submodule_tree(&self, path: &Path) -> Option<&Sha> {
        self.submodules.get(path)
    }

    pub fn list_outputs(&self) -> Vec<PathBuf> {
        self.ignored.iter().chain(self.list_unignored_outputs()).cloned().collect()
    }

    pub fn list_unignored_outputs(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().map(|(path, _)| path)
    }

    pub fn get_ignored_outputs(&self) -> &[PathBuf] {
        &self.ignored
    }

    /// The unignored outputs that have not changed since setup.
    pub fn list_unchanged_files(&self, root: &Path) -> Vec<PathBuf> {
        let unchanged = self.files.iter().filter(|(path, stat)| read_size_and_mtime(&root.join(path)) == *stat);
        unchanged.map(|(path, _)| path.clone()).collect()
    }

    /// Whether every output still exists, and every unignored one is unchanged.
    pub fn is_intact(&self, root: &Path) -> bool {
        self.ignored.iter().all(|path| root.join(path).symlink_metadata().is_ok())
            && self.list_unchanged_files(root).len() == self.files.len()
    }

    /// Whether an output is neither in `keep` nor a package manager's own file.
    fn has_build_output(&self, root: &Path, keep: &[String]) -> bool {
        let manifests = list_dependency_manifests();
        let is_dependency_name = |name: &str| {
            [".egg-info", ".lock"].iter().any(|suffix| name.ends_with(suffix))
                || name.starts_with(".pnp.")
                || name == ".husky"
                || manifests.contains(&name)
                || keep.iter().any(|entry| name == entry)
        };
        let is_dependency = |path: &PathBuf| {
            keep.iter().any(|entry| path.starts_with(entry))
                || path.iter().filter_map(|name| name.to_str()).any(is_dependency_name)
                || self.submodules.contains_key(path)
        };
        let is_nonempty_file = |entry: DirEntry| entry.metadata().is_ok_and(|file| file.is_file() && file.len() > 0);
        let has_content = |path: &Path| WalkDir::new(root.join(path)).into_iter().flatten().any(is_nonempty_file);
        let outputs = self.list_outputs();
        outputs.iter().any(|path| (!is_dependency(path) && has_content(path)) || has_installed_copy(&root.join(path)))
    }

    /// Whether an ignored output was modified after `time`, as by `npm install --no-save`.
    pub fn was_changed_after(&self, root: &Path, time: SystemTime) -> bool {
        // Tools write these directories as they run, and validate them before use.
        let is_cache = |entry: &DirEntry| {
            let name = entry.file_name().to_string_lossy();
            let is_hidden = entry.depth() > 0 && name.starts_with('.') && !matches!(&*name, ".bin" | ".pnpm");
            entry.file_type().is_dir()
                && (is_hidden || name == "__pycache__" || (entry.depth() == 0 && is_build_cache(entry.path())))
        };
        let walk_output =
            |path: &PathBuf| WalkDir::new(root.join(path)).into_iter().filter_entry(|entry| !is_cache(entry));
        let mut files = self.ignored.iter().flat_map(walk_output).flatten().filter(|entry| !entry.file_type().is_dir());
        files.any(|entry| entry.metadata().ok().and_then(|file| file.modified().ok()) > Some(time))
    }
}

/// Whether `directory` is a virtual environment with a copy of a local directory, as `pip install .` creates.
fn has_installed_copy(directory: &Path) -> bool {
    let is_copy = |package: DirEntry| {
        let origin = read_regular_file(&package.path().join("direct_url.json"));
        let origin: serde_json::Value = serde_json::from_str(&origin).unwrap_or_default();
        origin["dir_info"].is_object() && origin["dir_info"]["editable"] != true
    };
    // The depth of `lib/python3.x/site-packages/NAME.dist-info`.
    let packages = WalkDir::new(directory).min_depth(4).max_depth(4).into_iter().flatten();
    directory.join("pyvenv.cfg").exists()
        && packages.filter(|entry| entry.path().extension() == Some("dist-info".as_ref())).any(is_copy)
}

fn read_size_and_mtime(path: &Path) -> Option<(u64, SystemTime)> {
    let metadata = path.symlink_metadata().ok()?;
    Some((metadata.len(), metadata.modified().ok()?))
}
