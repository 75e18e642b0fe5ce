//! A set of relative paths, each of which also covers everything beneath it.

use std::{
    collections::BTreeSet,
    fs,
    ops::Bound,
    path::{Path, PathBuf},
};

use super::filesystem::{is_directory, remove_path};
use crate::model::{PathContext, Result};

#[derive(Debug)]
pub(in crate::repo) struct PathSet<'a>(BTreeSet<&'a Path>);

impl<'a> FromIterator<&'a PathBuf> for PathSet<'a> {
    fn from_iter<I: IntoIterator<Item = &'a PathBuf>>(paths: I) -> Self {
        Self(paths.into_iter().map(PathBuf::as_path).collect())
    }
}

impl PathSet<'_> {
    /// Whether `path` is a member or is beneath one.
    pub fn covers_path(&self, path: &Path) -> bool {
        path.ancestors().any(|ancestor| self.0.contains(ancestor))
    }

    /// Whether `path` is a member or has one beneath it.
    pub(super) fn has_member_under(&self, path: &Path) -> bool {
        let mut following = self.0.range::<Path, _>((Bound::Included(path), Bound::Unbounded));
        following.next().is_some_and(|member| member.starts_with(path))
    }

    /// Deletes `paths` under `root`, except for the members and their ancestors.
    pub(super) fn remove_uncovered_paths(&self, root: &Path, mut paths: Vec<PathBuf>) -> Result<()> {
        while let Some(path) = paths.pop() {
            let absolute: PathBuf = root.join(&path).components().collect();
            if self.covers_path(&path) {
                continue;
            } else if self.has_member_under(&path) && is_directory(&absolute) {
                let entries = fs::read_dir(&absolute).with_path(&absolute)?.flatten();
                paths.extend(entries.map(|entry| path.join(entry.file_name())));
            } else {
                remove_path(&absolute)?;
            }
        }
        Ok(())
    }
}
