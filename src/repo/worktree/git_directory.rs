//! Writing a slot's git directory, as `git init` would but without the cost of a process.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::Duration,
};

use super::{Worktree, filesystem::remove_path, index_diff::IndexDiff};
use crate::{
    model::{PathContext, Result, Sha},
    repo::git::{config::format_config_entry, index::FileStat},
    util::mutex::lock_mutex,
};

const SLOT_GIT_CONFIG: [(&str, &str); 12] = [
    ("core.bare", "false"),
    ("core.filemode", "true"),
    ("core.logallrefupdates", "true"),
    ("core.fsmonitor", "false"),
    ("core.splitindex", "false"),
    ("core.sparsecheckout", "false"),
    ("core.ignorestat", "false"),
    ("commit.gpgsign", "false"),
    ("tag.gpgsign", "false"),
    ("gc.auto", "0"),
    ("maintenance.auto", "false"),
    ("submodule.active", "."),
];

impl Worktree<'_> {
    /// Creates two git directories in `parent`: one for the running job's snapshot, and one for the next job.
    pub fn fill_git_directory_pool(&self, parent: &Path) -> Result<()> {
        let Some(mut pool) = self.cache.map(|cache| lock_mutex(&cache.git_directory_pool)) else { return Ok(()) };
        for directory in ["1", "2"].map(|name| parent.join(name)) {
            if !pool.contains(&directory) {
                self.write_git_directory_template(&directory)?;
                pool.push(directory);
            }
        }
        Ok(())
    }

    /// Writes the part that is constant for a whole wave.
    fn write_git_directory_template(&self, directory: &Path) -> Result<()> {
        remove_path(directory)?;
        for name in ["", "objects", "objects/info", "refs", "refs/heads", "info"] {
            fs::create_dir_all(directory.join(name)).with_path(directory)?;
        }
        append_to_file(&directory.join("config"), self.format_git_config()?)?;
        Self::add_alternate(directory, &self.repo.common_directory().join("objects"))?;
        ["HEAD", "index", "info/exclude"].iter().try_for_each(|name| append_to_file(&directory.join(name), ""))
    }

    /// Replaces `directory`. Without a `branch`, `HEAD` is detached at `commit`.
    pub fn write_git_directory(
        &self,
        directory: &Path,
        branch: Option<&str>,
        commit: &Sha,
        index_diff: Option<&IndexDiff>,
    ) -> Result<()> {
        remove_path(directory)?;
        let template = self.cache.and_then(|cache| lock_mutex(&cache.git_directory_pool).pop());
        if template.is_none_or(|template| fs::rename(template, directory).is_err()) {
            self.write_git_directory_template(directory)?;
        }
        let head = branch.map_or_else(|| format!("{commit}\n"), |branch| format!("ref: refs/heads/{branch}\n"));
        append_to_file(&directory.join("HEAD"), head)?;
        for name in ["shallow", "info/attributes", "info/exclude"] {
            let source = self.repo.common_directory().join(name);
            match fs::read(&source) {
                Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {}
                content => append_to_file(&directory.join(name), content.with_path(&source)?)?,
            }
        }
        let index = directory.join("index");
        if !self.saved_index.exists() {
            return remove_path(&index);
        }
        // With a new mtime on the index, git does not read the files that were checked out in its last second.
        let keeps_mtime = index_diff.is_none_or(|diff| diff.has_racy_edit);
        let target = File::options().write(true).open(&index);
        target.and_then(|target| copy_index(&self.saved_index, target, keeps_mtime)).with_path(&index)
    }

    pub(super) fn save_index(&self, directory: &Path) -> Result<()> {
        let result =
            File::create(&self.saved_index).and_then(|target| copy_index(&directory.join("index"), target, true));
        result.and_then(|()| wait_for_clock_tick(&self.saved_index)).with_path(&self.saved_index)
    }

    /// Writes the local `branches`, and the repository's tags and remote-tracking refs.
    pub(super) fn write_refs(&self, directory: &Path, branches: &[(&str, &Sha)]) -> Result<()> {
        let objects = self.repo.open_objects()?;
        let mut refs = [objects.list_refs("refs/tags/")?, objects.list_refs("refs/remotes/")?].concat();
        refs.extend(branches.iter().map(|(name, commit)| (format!("refs/heads/{name}"), Sha::clone(commit))));
        let content: String = refs.iter().map(|(name, id)| format!("{id} {name}\n")).collect();
        append_to_file(&directory.join("packed-refs"), content)
    }

    fn format_git_config(&self) -> Result<String> {
        let identity = self.repo.require_identity()?;
        let object_format: &[(&str, &str)] = match self.repo.open_objects()?.is_sha256() {
            true => &[("core.repositoryformatversion", "1"), ("extensions.objectformat", "sha256")],
            false => &[("core.repositoryformatversion", "0")],
        };
        let entries =
            self.repo.config().iter_inherited_entries().chain(SLOT_GIT_CONFIG).chain(object_format.iter().copied());
        let entries = entries.chain([("user.name", &*identity.name), ("user.email", &*identity.email)]);
        Ok(entries.filter_map(|(key, value)| format_config_entry(key, value)).collect())
    }

    /// Makes git in the git `directory` read `objects` too.
    pub fn add_alternate(directory: &Path, objects: &Path) -> Result<()> {
        append_to_file(&directory.join("objects/info/alternates"), [objects.as_os_str().as_bytes(), b"\n"].concat())
    }

    /// Makes git in the git `directory` ignore `paths` too.
    pub fn exclude_paths<'p>(directory: &Path, paths: impl IntoIterator<Item = &'p PathBuf>) -> Result<()> {
        let escape_byte = |&byte: &u8| match byte {
            b'*' | b'?' | b'[' | b'\\' | b' ' => vec![b'\\', byte],
            b'\n' => vec![b'?'],
            _ => vec![byte],
        };
        let mut content = vec![b'\n'];
        for path in paths {
            content.extend(std::iter::once(b'/').chain(path.as_os_str().as_bytes().iter().flat_map(escape_byte)));
            content.push(b'\n');
        }
        append_to_file(&directory.join("info/exclude"), content)
    }
}

/// ext4 flushes a truncated file to disk immediately, so no file here is truncated.
fn append_to_file(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    let file = File::options().append(true).create(true).open(path);
    file.and_then(|mut file| file.write_all(content.as_ref())).with_path(path)
}

/// git compares the index's mtime with those of its entries, to detect an edit in the same clock tick.
fn copy_index(source: &Path, mut target: File, keeps_mtime: bool) -> io::Result<()> {
    let mut source = File::open(source)?;
    io::copy(&mut source, &mut target)?;
    if keeps_mtime { target.set_modified(source.metadata()?.modified()?) } else { Ok(()) }
}

/// Returns once the file system's clock has passed the checkout, so that any edit gets a later ctime.
fn wait_for_clock_tick(index: &Path) -> io::Result<()> {
    let file = File::options().write(true).open(index)?;
    // It does not wait for a clock that counts seconds. git then does all the comparing.
    for delay_ms in 0..5 {
        let metadata = file.metadata()?;
        let stat = FileStat::from_metadata(&metadata);
        if stat.ctime > stat.mtime {
            break;
        }
        std::thread::sleep(Duration::from_millis(delay_ms));
        file.set_modified(metadata.modified()?)?;
    }
    Ok(())
}
