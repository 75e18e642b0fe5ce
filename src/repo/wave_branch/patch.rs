//! The patch that a judge reads. It has the text of every changed file, including those that git shows as binary.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs::File,
    io::{BufRead, BufReader, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::WaveBranch;
use crate::{
    model::{PathContext, Result, Sha},
    repo::git::{GitCommand, MAX_BLOB_BYTES, ObjectStore, TreeChange, TreeEntry, blob_reader::LfsPointer},
    util::text::{decode_text, sanitize_text},
};

/// A file with one of these extensions has no text to show, unless it is executable or its bytes are mostly text.
const BINARY_EXTENSIONS: &str = "png jpg jpeg gif webp avif ico bmp tiff pdf zip gz tgz bz2 xz zst 7z jar whl woff woff2 ttf \
    otf eot mp3 mp4 ogg wav webm mov wasm so dylib dll a o class pyc sqlite db parquet npy docx xlsx pptx";
/// Shorter runs of printable bytes in binary data are noise.
const MIN_STRING_LENGTH: usize = 4;

impl WaveBranch {
    /// Writes a patch, without the backlog, to `file`. Returns its diffstat if it is over `max_bytes`.
    pub fn write_patch(&self, from: &Sha, to: &Sha, file: &Path, max_bytes: usize) -> Result<Option<String>> {
        let build_diff = |format: &str| {
            let options = ["--find-renames", "--no-ext-diff", "--no-textconv", "--ignore-submodules=none", format];
            let exclusions = self.backlog.list_paths().into_iter().map(|path| format!(":(top,literal,exclude){path}"));
            self.build_diff_tree(from).args(options).args([from, to, "--"]).args(exclusions)
        };
        build_diff("--patch").with_stdout(File::create(file).with_path(file)?).run_to_completion()?;
        let is_binary_or_lfs = |line: Vec<u8>| {
            line.starts_with(b"Binary files ") || line.get(1..).is_some_and(|text| text.starts_with(b"oid sha256:"))
        };
        if BufReader::new(File::open(file).with_path(file)?).split(b'\n').map_while(Result::ok).any(is_binary_or_lfs) {
            self.append_hidden_text(from, to, file)?;
        }
        let is_over_limit = file.metadata().with_path(file)?.len() > max_bytes as u64;
        is_over_limit.then(|| build_diff("--stat=200").read_text()).transpose()
    }

    /// It uses the attributes of `from`, which the change cannot have edited.
    fn build_diff_tree(&self, from: &Sha) -> GitCommand {
        self.repo.build_git_command().env("GIT_ATTR_SOURCE", &**from).args(["diff-tree", "-r"])
    }

    fn append_hidden_text(&self, from: &Sha, to: &Sha, file: &Path) -> Result<()> {
        let numstat = self.build_diff_tree(from).args(["-z", "--no-renames", "--numstat", from, to]).read_bytes()?;
        let binary_paths = numstat.split(|&byte| byte == 0).filter_map(|record| record.strip_prefix(b"-\t-\t"));
        let binary_paths: BTreeSet<&Path> = binary_paths.map(|path| Path::new(OsStr::from_bytes(path))).collect();
        let (objects, mut patch) =
            (self.repo.open_objects()?, File::options().append(true).open(file).with_path(file)?);
        for TreeChange { path, old, new } in objects.list_changes(from, to)? {
            let Some(new) = new else { continue };
            let (new_content, is_in_lfs) = self.read_content(&objects, &new);
            if !is_in_lfs && !binary_paths.contains(&*path) {
                continue;
            }
            let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
            let is_media = BINARY_EXTENSIONS.split_whitespace().any(|known| extension == known)
                && !new.has_mode(git2::FileMode::BlobExecutable);
            let Some(new_content) = new_content else {
                writeln!(patch, "\nThe content of {path:?} is missing or over 64 MiB, and is not shown.")
                    .with_path(file)?;
                continue;
            };
            let Some(new_text) = extract_text(&new_content, is_media) else { continue };
            let old_content = old.and_then(|old| self.read_content(&objects, &old).0).unwrap_or_default();
            let old_text = extract_text(&old_content, is_media).unwrap_or_default();
            let (mut options, label) = (git2::DiffOptions::new(), Some(&*path));
            let options = Some(options.force_text(true));
            let diff =
                git2::Patch::from_buffers(old_text.as_bytes(), label, new_text.as_bytes(), label, options)?.to_buf()?;
            let heading = format!("\nThe text of {path:?}, which git does not show. Unprintable bytes are replaced:\n");
            patch.write_all(&[heading.as_bytes(), &diff].concat()).with_path(file)?;
        }
        Ok(())
    }

    /// The checked-out content of `entry`, and whether Git LFS stores it.
    fn read_content(&self, objects: &ObjectStore, entry: &TreeEntry) -> (Option<Vec<u8>>, bool) {
        let blob = objects.read_small_blob(&entry.id, MAX_BLOB_BYTES);
        let Some(pointer) = blob.as_deref().and_then(LfsPointer::from_blob) else { return (blob, false) };
        let is_within_limit = |path: &PathBuf| path.metadata().is_ok_and(|file| file.len() <= MAX_BLOB_BYTES as u64);
        let path = self.repo.find_lfs_object(&pointer).ok().filter(is_within_limit);
        (path.and_then(|path| std::fs::read(path).ok()), true)
    }
}

/// `content` as printable text, or only its strings if it is mostly binary. `None` for binary media.
fn extract_text(content: &[u8], is_media: bool) -> Option<String> {
    let is_unprintable = |c: char| c == char::REPLACEMENT_CHARACTER || (c.is_control() && !c.is_ascii_whitespace());
    let text = decode_text(content).replace('\0', "");
    if text.chars().filter(|&c| is_unprintable(c)).count() * 10 <= text.chars().count() {
        return Some(sanitize_text(&text));
    }
    let strings = text.split(is_unprintable).filter(|run| run.chars().count() >= MIN_STRING_LENGTH);
    (!is_media).then(|| strings.flat_map(|run| [run, "\n"]).collect())
}
