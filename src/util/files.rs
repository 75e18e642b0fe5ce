//! File reads that cannot block on a FIFO, and atomic, durable writes.

use std::{
    fs::{File, Permissions},
    io::{self, Read, Write},
    os::{
        fd::AsFd,
        unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt},
    },
    path::Path,
};

use nix::poll::{PollFd, PollFlags, poll};

const PIPE_TIMEOUT_MILLISECONDS: u16 = 10_000;

/// Opens `path` for reading, following symlinks. A FIFO is an error, since `open` or `read` could block forever.
pub fn open_file(path: &Path) -> io::Result<File> {
    let file = open_nonblocking(path)?;
    if file.metadata()?.file_type().is_fifo() {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is a FIFO, not a regular file"));
    }
    Ok(file)
}

/// As `std::fs::read`, but anything other than a regular file is an error: a device may never reach EOF.
pub fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let (mut file, mut bytes) = (open_file(path)?, Vec::new());
    if !file.metadata()?.is_file() {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file"));
    }
    file.read_to_end(&mut bytes).map(|_| bytes)
}

/// As [`read_bytes`], for UTF-8 text.
pub fn read_text(path: &Path) -> io::Result<String> {
    String::from_utf8(read_bytes(path)?).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

/// A file that may be a pipe, as with a shell's `<(command)`. A read fails if no data or EOF arrives within 10 seconds.
#[derive(Debug)]
pub struct TimeoutReader(File);

impl TimeoutReader {
    pub fn open(path: &Path) -> io::Result<Self> {
        open_nonblocking(path).map(Self)
    }
}

impl Read for TimeoutReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], PIPE_TIMEOUT_MILLISECONDS)? {
            0 => Err(io::Error::new(io::ErrorKind::TimedOut, "it is a pipe, and no data arrived for 10 s")),
            _ => self.0.read(buffer),
        }
    }
}

fn open_nonblocking(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path)
}

/// The permissions of a file that is written atomically.
#[derive(Clone, Copy, Debug)]
pub enum FileMode {
    /// Mode 0600.
    Private,
    /// Those of the file that it replaces, or for a new file this mode, less the umask.
    ExistingOr(u32),
}

/// Replaces `path` with `content`. After a crash or power loss, `path` has either all of it or its old content.
pub fn write_atomically(path: &Path, content: &[u8], mode: FileMode) -> io::Result<()> {
    write_atomically_if(path, content, mode, || Ok(true)).map(drop)
}

/// As [`write_atomically`], if `precondition` holds immediately before the rename. Returns whether it held.
pub fn write_atomically_if(
    path: &Path,
    content: &[u8],
    mode: FileMode,
    precondition: impl FnOnce() -> io::Result<bool>,
) -> io::Result<bool> {
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let (new_mode, existing) = match mode {
        FileMode::Private => (0o600, None),
        FileMode::ExistingOr(new_mode) => (new_mode, path.metadata().ok()),
    };
    let mut temporary =
        tempfile::Builder::new().permissions(Permissions::from_mode(new_mode)).tempfile_in(directory)?;
    existing.map_or(Ok(()), |existing| temporary.as_file().set_permissions(existing.permissions()))?;
    temporary.as_file_mut().write_all(content)?;
    temporary.as_file().sync_all()?;
    if !precondition()? {
        return Ok(false);
    }
    temporary.persist(path)?;
    sync_directory(directory).map(|()| true)
}

/// Makes a rename in `directory` durable.
fn sync_directory(directory: &Path) -> io::Result<()> {
    match File::open(directory)?.sync_all() {
        // Some network and FUSE file systems cannot sync a directory.
        Err(error) if matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) => Ok(()),
        result => result,
    }
}
