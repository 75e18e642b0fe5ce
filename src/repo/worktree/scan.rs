//! Walking a slot's files before git does, to find caches and to remove what would block or mislead git.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::filesystem::{grant_permissions, is_special_file, remove_path};
use crate::model::{PathContext, Result};

/// The directories that survive between items, unless `keep` is configured.
pub const DEFAULT_CACHE_DIRECTORIES: [&str; 14] = [
    "target",
    "node_modules",
    ".yarn",
    ".venv",
    "venv",
    ".tox",
    "__pycache__",
    ".pytest_cache",
    ".mypy_cache",
    ".ruff_cache",
    ".gradle",
    ".next",
    ".turbo",
    ".cache",
];
const CACHE_MARKER_FILES: [&str; 6] =
    ["CACHEDIR.TAG", "pyvenv.cfg", ".package-lock.json", ".modules.yaml", ".yarn-integrity", ".yarn-state.yml"];

/// All paths are relative to the worktree's root.
#[derive(Clone, Debug, Default)]
pub(in crate::repo) struct ScannedPaths {
    /// Untracked `keep` directories with a cache marker. They are not work, even if git does not ignore them.
    pub caches: Vec<PathBuf>,
    /// The other untracked `keep` directories. They survive only if git ignores them.
    pub cache_candidates: Vec<PathBuf>,
    /// FIFOs, sockets and devices, which the scan has deleted.
    pub special_files: Vec<PathBuf>,
    /// Each `.git` below the root, which makes git treat its directory as a submodule.
    pub nested_git: Vec<PathBuf>,
    /// Each `.gitattributes`.
    pub(super) attribute_files: Vec<PathBuf>,
}

impl ScannedPaths {
    /// `caches` and `cache_candidates`.
    pub fn iter_kept_directories(&self) -> impl Iterator<Item = &PathBuf> {
        self.caches.iter().chain(&self.cache_candidates)
    }
}

/// Makes every directory accessible, and deletes every special file. It follows no symlink, and enters no cache
/// or submodule. It calls `visit` on every other entry, with the relative path of its directory.
pub(super) fn scan_worktree(
    root: &Path,
    keep: &[String],
    submodules: &[PathBuf],
    is_tracked: impl Fn(&Path) -> bool,
    mut visit: impl FnMut(&Path, &fs::DirEntry),
) -> Result<ScannedPaths> {
    let (mut paths, mut pending) = (ScannedPaths::default(), vec![PathBuf::new()]);
    while let Some(parent) = pending.pop() {
        let directory = root.join(&parent);
        grant_permissions(&directory, 0o700)?;
        for entry in fs::read_dir(&directory).with_path(&directory)? {
            let entry = entry.with_path(&directory)?;
            let (name, file_type) = (entry.file_name(), entry.file_type().with_path(&directory)?);
            // git blocks on a FIFO that is named `.gitignore` or `.gitattributes`.
            if is_special_file(file_type) {
                remove_path(&entry.path())?;
                paths.special_files.push(parent.join(name));
                continue;
            }
            if name.eq_ignore_ascii_case(".git") {
                if parent != Path::new("") {
                    paths.nested_git.push(parent.join(name));
                    continue;
                } else if name == ".git" {
                    continue;
                }
            } else if file_type.is_dir() {
                let path = parent.join(&name);
                if submodules.contains(&path) {
                    continue;
                }
                if matches_keep(keep, &path) && !is_tracked(&path) {
                    if path == Path::new("node_modules") || is_cache(&entry.path()) {
                        paths.caches.push(path);
                        continue;
                    }
                    paths.cache_candidates.push(path.clone());
                }
                pending.push(path);
            }
            paths.attribute_files.extend((name == ".gitattributes").then(|| parent.join(name)));
            visit(&parent, &entry);
        }
    }
    Ok(paths)
}

/// Whether `keep` has the relative `path`, or its last component.
pub(in crate::repo) fn matches_keep(keep: &[String], path: &Path) -> bool {
    keep.iter().any(|entry| path.file_name() == Some(entry.as_ref()) || path == Path::new(entry))
}

/// A test fixture may be named `node_modules` too, but it has no package manager's marker file.
pub(in crate::repo) fn is_cache(directory: &Path) -> bool {
    directory.ends_with("__pycache__") || CACHE_MARKER_FILES.iter().any(|name| directory.join(name).exists())
}

/// Whether `directory` has only output that its tool validates, such as cargo's `target`.
pub(in crate::repo) fn is_build_cache(directory: &Path) -> bool {
    directory.join("CACHEDIR.TAG").exists() && !directory.join("pyvenv.cfg").exists()
}
