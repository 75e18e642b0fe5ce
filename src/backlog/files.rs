//! Lists a backlog's files on disk, reads them within the size limits, and replaces one atomically.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use super::{
    descriptor::Backlog,
    input::BacklogFiles,
    limits::{MAX_BACKLOG_BYTES, MAX_ITEM_COUNT, SPLIT_HINT},
    paths::{join_normalized, list_documents, read_file_prefix},
};
use crate::{
    model::{Error, PathContext, Result},
    util::{
        files::{self, FileMode},
        text::compute_digest,
    },
};

/// A backlog directory also contains settings files, and possibly a README.
const MAX_FILE_COUNT: usize = MAX_ITEM_COUNT + 16;

impl Backlog {
    /// The files and directories of the backlog, relative to the repository root like `name`. Some may not exist.
    pub fn list_parts(&self) -> Vec<String> {
        self.list_parts_at(&self.name)
    }

    /// As [`Self::list_parts`], if the backlog's path were `name`. The first part contains the items.
    pub fn list_parts_at(&self, name: &str) -> Vec<String> {
        self.list_part_paths(Path::new(name)).iter().map(|path| path.to_string_lossy().into_owned()).collect()
    }

    /// The path of a backlog of this format that would have a file at `file_path`.
    pub fn infer_name<'a>(&self, file_path: &'a str) -> Option<&'a str> {
        match self.format.parts.first() {
            None => Some(file_path),
            Some(part) => file_path.rsplit_once('/')?.0.strip_suffix(part)?.strip_suffix('/'),
        }
    }

    fn list_part_paths(&self, base: &Path) -> Vec<PathBuf> {
        match self.format.parts {
            [] => vec![base.to_owned()],
            parts => parts.iter().map(|part| join_normalized(base, part)).collect(),
        }
    }

    /// A digest of file metadata that changes whenever the result of `read_items` could. Compute it before reading.
    pub fn compute_fingerprint(&self) -> String {
        let files = self.list_files().into_iter().map(|(_, path)| path);
        let settings = self.format.settings_files.iter().map(|name| join_normalized(self.get_directory(), name));
        digest_metadata(files.chain(list_documents(self.get_directory(), self.format.documents)).chain(settings))
    }

    /// A constant-time subset of [`Self::compute_fingerprint`]. In a directory, it misses a file overwritten in place.
    pub fn compute_shallow_fingerprint(&self) -> String {
        digest_metadata(self.list_part_paths(&self.path).into_iter())
    }

    pub fn count_files(&self) -> usize {
        self.list_files().len()
    }

    /// Each file's repository-relative name and absolute path, sorted.
    fn list_files(&self) -> Vec<(String, PathBuf)> {
        let mut found = Vec::new();
        for (name, path) in self.list_parts().into_iter().zip(self.list_part_paths(&self.path)) {
            if self.format.parts.is_empty() || path.is_file() {
                found.push((name, path));
                continue;
            }
            let entries = fs::read_dir(&path).into_iter().flatten().flatten();
            let files = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
            let named_files =
                files.map(|entry| (format!("{name}/{}", entry.file_name().to_string_lossy()), entry.path()));
            found.extend(named_files.filter(|(name, _)| self.is_backlog_file(name)).take(MAX_FILE_COUNT + 1));
        }
        found.sort();
        found
    }

    /// Keeps those of `files` that the format parses.
    pub fn filter_backlog_files(&self, files: BacklogFiles) -> BacklogFiles {
        files.into_iter().filter(|(name, _)| self.is_backlog_file(name)).collect()
    }

    /// A backlog directory may also contain images and editor backups.
    fn is_backlog_file(&self, name: &str) -> bool {
        let is_hidden = name.rsplit('/').next().is_some_and(|name| name.starts_with('.'));
        self.format.parts.is_empty() || (!is_hidden && [".md", ".yml"].iter().any(|suffix| name.ends_with(suffix)))
    }

    pub(super) fn load_files(&self) -> Result<BacklogFiles> {
        let (found, mut remaining_bytes) = (self.list_files(), MAX_BACKLOG_BYTES);
        let build_limit_error =
            |limit: &str| Error::config(format_args!("{} exceeds the limit of {limit}", self.name), SPLIT_HINT);
        if found.len() > MAX_FILE_COUNT {
            return Err(build_limit_error("100,000 items"));
        }
        let load_file = |(name, path): (String, PathBuf)| {
            let bytes = read_file_prefix(&path, remaining_bytes + 1)
                .map_err(|error| Error::config(format_args!("{name}: {error}"), "Pass a readable file to --backlog"))?;
            remaining_bytes = remaining_bytes.checked_sub(bytes.len()).ok_or_else(|| build_limit_error("64 MiB"))?;
            Ok((name, bytes))
        };
        found.into_iter().map(load_file).collect()
    }

    /// Atomically replaces the file `name` with `after`. Returns `false` if its content is no longer `before`.
    pub(super) fn replace_file_if_unchanged(&self, name: &str, before: &[u8], after: &[u8]) -> Result<bool> {
        let relative_path = Path::new(name).strip_prefix(&self.name).unwrap_or(Path::new(name));
        let path = if self.format.parts.is_empty() { self.path.clone() } else { self.path.join(relative_path) };
        // An editor may have saved the file while the replacement was written.
        let is_unchanged = || Ok(read_file_prefix(&path, before.len() + 1)? == before);
        files::write_atomically_if(&path, after, FileMode::ExistingOr(0o600), is_unchanged).with_path(&path)
    }
}

fn digest_metadata(paths: impl Iterator<Item = PathBuf>) -> String {
    compute_digest(paths.map(|path| {
        let select_fields =
            |file: fs::Metadata| (file.ino(), file.len(), file.modified().ok(), file.ctime(), file.ctime_nsec());
        format!("{path:?} {:?}", fs::metadata(&path).ok().map(select_fields))
    }))
}
