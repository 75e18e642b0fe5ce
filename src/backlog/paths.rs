//! File system functions for backlog paths.

use std::{
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use crate::util::files::open_file;

const MAX_DOCUMENT_COUNT: usize = 12;

/// `directory.join(name)`, with a leading `../` resolved because git paths cannot contain it.
pub(super) fn join_normalized(directory: &Path, name: &str) -> PathBuf {
    name.strip_prefix("../").map_or_else(|| directory.join(name), |name| directory.with_file_name(name))
}

/// Reads the first `max_bytes` of `path`.
pub(super) fn read_file_prefix(path: &Path, max_bytes: usize) -> io::Result<Vec<u8>> {
    let file = open_file(path)?;
    let mut bytes = Vec::with_capacity(max_bytes.min(file.metadata()?.len() as usize));
    file.take(max_bytes as u64).read_to_end(&mut bytes).map(|_| bytes)
}

/// The paths under `base` that match `pattern`, ignoring case. `*` matches one whole component.
/// The `glob` crate cannot replace this: it looks up literal components case-sensitively.
pub(super) fn find_matching_paths(base: &Path, pattern: &str) -> Vec<PathBuf> {
    let mut paths = pattern.split('/').fold(vec![base.to_owned()], |directories, expected| {
        let entries = directories.iter().flat_map(fs::read_dir).flatten().flatten();
        let is_match = |entry: &fs::DirEntry| expected == "*" || entry.file_name().eq_ignore_ascii_case(expected);
        entries.filter(is_match).map(|entry| entry.path()).collect()
    });
    paths.sort();
    paths
}

/// The files in `directory` that match `patterns`. A symlink that leaves `directory` is excluded, since it could put
/// any file in a prompt.
pub(super) fn list_documents(directory: &Path, patterns: &[&str]) -> Vec<PathBuf> {
    let paths = patterns.iter().flat_map(|pattern| find_matching_paths(directory, pattern));
    let is_contained = |path: &PathBuf| path.canonicalize().is_ok_and(|resolved| resolved.starts_with(directory));
    paths.filter(|path| path.is_file() && is_contained(path)).take(MAX_DOCUMENT_COUNT).collect()
}
