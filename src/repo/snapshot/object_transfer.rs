//! Copying a snapshot's objects into the user's repository, which validates each one as it arrives.

use std::{
    fs::{self, File},
    io::{self, BufRead},
    path::{Path, PathBuf},
};

use sha2::{Digest, Sha256};

use crate::{
    model::{Error, PathContext, Result, Sha},
    repo::{
        git::{GitCommand, Repo},
        sync::run_concurrently,
    },
};

/// Copies `trees` from the repository that `source` runs in, except for the objects of `known_commit`.
pub(super) fn transfer_trees(source: GitCommand, repo: &Repo, trees: &[&Sha], known_commit: &Sha) -> Result<()> {
    let (reader, writer) = io::pipe().with_path(repo.root())?;
    let revisions: String =
        trees.iter().map(|tree| format!("{tree}\n")).chain([format!("^{known_commit}^{{tree}}\n")]).collect();
    let arguments = ["pack-objects", "-q", "--revs", "--stdout", "--window=0", "--threads=1"];
    let pack = source.args(arguments).with_input(revisions).with_stdout(writer);
    let unpack = repo.build_git_command().args(["unpack-objects", "-q", "--strict"]).with_stdin(reader);
    match run_concurrently(|| pack.run_to_completion(), || unpack.run_to_completion()) {
        // When either process exits, the other fails, so either error may be the cause.
        (Err(pack_error), Err(error)) => {
            Err(Error { message: format!("{}; {}", pack_error.message, error.message), ..error })
        }
        (pack_result, unpack_result) => pack_result.and(unpack_result),
    }
}

/// Git LFS stores content outside the object database, in files that are named by their SHA-256.
pub(super) fn transfer_lfs_objects(git_directories: &[PathBuf], repo: &Repo) -> Result<()> {
    let entries = git_directories.iter().flat_map(|directory| walkdir::WalkDir::new(directory.join("lfs/objects")));
    let mut files = entries.flatten().filter(|entry| entry.file_type().is_file());
    files.try_for_each(|file| transfer_lfs_object(file.path(), &repo.common_directory().join("lfs/objects")))
}

fn transfer_lfs_object(file: &Path, store: &Path) -> Result<()> {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let (Some(first), Some(second), 64) = (name.get(..2), name.get(2..4), name.len()) else { return Ok(()) };
    let directory = store.join(first).join(second);
    if directory.join(&*name).exists() {
        return Ok(());
    }
    let copy_if_intact = || -> io::Result<bool> {
        fs::create_dir_all(&directory)?;
        let (mut copy, mut hasher) = (tempfile::NamedTempFile::new_in(&directory)?, Sha256::new());
        io::copy(&mut File::open(file)?, &mut copy)?;
        let mut reader = io::BufReader::new(copy.reopen()?);
        while let chunk @ [_, ..] = reader.fill_buf()? {
            hasher.update(chunk);
            let length = chunk.len();
            reader.consume(length);
        }
        let is_intact = hex::encode(hasher.finalize()) == name;
        if is_intact {
            copy.persist(directory.join(&*name))?.sync_all()?;
        }
        Ok(is_intact)
    };
    let create_error = || Error::internal(format_args!("the SHA-256 of {} differs from its name", file.display()));
    copy_if_intact().with_path(file)?.ok_or_else(create_error)
}
