//! Reading blobs and LFS objects in overlapping windows, so that memory use does not grow with file size.

use std::{
    fs::File,
    io::{self, Read},
    path::PathBuf,
};

use super::{command::GitCommand, objects::ObjectStore, repository::Repo};
use crate::{
    model::{Error, PathContext, Result, Sha},
    repo::sync::run_concurrently,
};

const WINDOW_BYTES: usize = 4 << 20;
/// Longer than any secret in any encoding.
const OVERLAP_BYTES: usize = 64 << 10;
/// Git LFS does not treat a larger blob as a pointer.
const MAX_POINTER_BYTES: usize = 1024;

type WindowVisitor<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

/// A blob that refers to content in the Git LFS store.
pub(in crate::repo) struct LfsPointer {
    oid: String,
    size: u64,
}

impl LfsPointer {
    pub fn from_blob(blob: &[u8]) -> Option<Self> {
        let text = str::from_utf8(blob).ok().filter(|text| text.len() <= MAX_POINTER_BYTES)?;
        let get_field = |prefix: &str| text.lines().find_map(|line| line.trim().strip_prefix(prefix));
        text.trim_start().strip_prefix("version http")?;
        let oid = get_field("oid sha256:").filter(|oid| oid.len() == 64 && hex::decode(oid).is_ok())?;
        Some(Self { oid: oid.to_owned(), size: get_field("size ")?.parse().ok()? })
    }
}

impl Repo {
    /// Calls `visit` on each window of the blob `id`, then of its LFS object if it is a pointer. Returns the blob's
    /// size, and the size of the checked-out file.
    pub(in crate::repo) fn read_file_windows(
        &self,
        objects: &ObjectStore,
        id: &Sha,
        visit: WindowVisitor,
    ) -> Result<(u64, u64)> {
        let mut pointer = None;
        let mut visit_blob = |window: &[u8]| {
            pointer = LfsPointer::from_blob(window);
            visit(window)
        };
        let blob_size = match objects.read_small_blob(id, WINDOW_BYTES) {
            Some(blob) => visit_blob(&blob).map(|()| blob.len() as u64)?,
            // git streams a large blob, fetches one that a partial clone lacks, and reports any other failure.
            None => self.build_git_command().args(["cat-file", "blob", id]).read_windows(&[0], &mut visit_blob)?,
        };
        match pointer {
            None => Ok((blob_size, blob_size)),
            Some(LfsPointer { size: 0, .. }) => Ok((blob_size, 0)),
            Some(pointer) => {
                let path = self.find_lfs_object(&pointer)?;
                Ok((blob_size, read_windows(File::open(&path).with_path(&path)?, visit).with_path(&path)??))
            }
        }
    }

    /// The path of a pointer's object in the local LFS store. A missing or truncated object is an error.
    pub(in crate::repo) fn find_lfs_object(&self, LfsPointer { oid, size }: &LfsPointer) -> Result<PathBuf> {
        let stores = ["lfs"].into_iter().chain(self.config().get_value("lfs.storage"));
        let relative_path = PathBuf::from_iter(["objects", &oid[..2], &oid[2..4], oid]);
        let is_complete = |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.len() == *size);
        let path = stores.map(|store| self.common_directory().join(store).join(&relative_path)).find(is_complete);
        path.ok_or_else(|| Error::internal(format_args!("its LFS object {oid} is missing or incomplete")))
    }
}

impl GitCommand {
    /// Calls `visit` on each window of the command's output, and returns the size of that output.
    pub fn read_windows(self, success_codes: &[i32], visit: WindowVisitor) -> Result<u64> {
        let (reader, writer) = io::pipe().with_path("pipe".as_ref())?;
        let run_command = move || {
            let mut command = self.with_stdout(writer);
            let output = command.capture_output()?;
            let is_success = output.status.code().is_some_and(|code| success_codes.contains(&code));
            if is_success { Ok(()) } else { Err(Error::from(command.create_exit_error(&output))) }
        };
        let (size, exit) = run_concurrently(|| read_windows(reader, visit).with_path("pipe".as_ref()), run_command);
        size.flatten().and_then(|size| exit.map(|()| size))
    }
}

/// Returns the number of bytes read, or the first error of `visit`.
fn read_windows(mut reader: impl Read, visit: WindowVisitor) -> io::Result<Result<u64>> {
    let (mut window, mut size) = (Vec::new(), 0);
    while let length @ 1.. = (&mut reader).take(WINDOW_BYTES as u64).read_to_end(&mut window)? {
        size += length as u64;
        if let Err(error) = visit(&window) {
            return Ok(Err(error));
        }
        window.drain(..window.len().saturating_sub(OVERLAP_BYTES));
    }
    Ok(Ok(size))
}
