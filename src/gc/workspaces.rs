//! Determines which workspaces belong to a repository. The ledger of a copied repository also lists the original's.

use std::{
    fs,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    ledger::{Database, MetadataKind},
    model::Result,
    repo::{Repo, Slot},
    sandbox::SandboxPolicy,
    util::{
        json_file::{read_json, write_json},
        text::compute_digest,
    },
};

const OWNER_FILE: &str = "owner.json";

/// The git directory whose waves use a workspace.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct WorkspaceOwner {
    path: String,
    /// Identifies the directory after a move within its file system. A copy has another inode.
    inode: u64,
}

impl WorkspaceOwner {
    fn from_repo(repo: &Repo) -> Self {
        Self {
            path: repo.common_directory().to_string_lossy().into_owned(),
            inode: repo.common_directory().metadata().map_or(0, |it| it.ino()),
        }
    }

    fn read_owner_file(workspace: &Path) -> Option<Self> {
        read_json(&workspace.join(OWNER_FILE))
    }

    fn is_deleted(&self) -> bool {
        !Path::new(&self.path).join("gbfleet").exists()
    }
}

/// The number and the directory of each slot in `workspace`.
pub(crate) fn list_slot_directories(workspace: &Path) -> impl Iterator<Item = (usize, PathBuf)> + use<> {
    let entries = fs::read_dir(workspace.join("slots")).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())))
}

pub(super) fn list_slots(workspace: &Path, repo: &Repo) -> Vec<Slot> {
    list_slot_directories(workspace).map(|(_, path)| Slot::new(path, repo, &SandboxPolicy::default())).collect()
}

/// The suffix of the name of each workspace that is created for `repo`.
pub(crate) fn get_name_suffix(repo: &Repo) -> String {
    format!("-{}", &compute_digest([repo.common_directory().as_os_str().as_bytes()])[..8])
}

/// Whether `workspace` was created for `repo`, at its current path or at one that it was moved from.
pub(crate) fn is_own_workspace(workspace: &Path, repo: &Repo) -> bool {
    let own = WorkspaceOwner::from_repo(repo);
    workspace.to_string_lossy().ends_with(&get_name_suffix(repo))
        || WorkspaceOwner::read_owner_file(workspace)
            .is_some_and(|owner| owner.path == own.path || (owner.is_deleted() && owner.inode == own.inode))
}

/// Records `repo` as the owner of its workspaces, and returns them. Adds a notice for each assigned slot in a workspace
/// that has no owner.
pub(crate) async fn claim_workspaces(
    database: &Database,
    repo: &Repo,
    notices: &mut Vec<String>,
) -> Result<Vec<PathBuf>> {
    let ((own, mut foreign), owner) = (partition_workspaces(database, repo).await?, WorkspaceOwner::from_repo(repo));
    for workspace in own.iter().filter(|it| WorkspaceOwner::read_owner_file(it).as_ref() != Some(&owner)) {
        write_json(&workspace.join(OWNER_FILE), &owner)?;
    }
    foreign.retain(|workspace| WorkspaceOwner::read_owner_file(workspace).is_none_or(|owner| owner.is_deleted()));
    for slot in foreign.iter().flat_map(|workspace| list_slots(workspace, repo)).filter(Slot::is_assigned) {
        let worktree = slot.tree().display();
        notices.push(format!(
            "{worktree} may hold unsaved work of the repository that this one was copied from, so it is left unchanged"
        ));
    }
    Ok(own)
}

pub(super) async fn list_own_workspaces(database: &Database, repo: &Repo) -> Result<Vec<PathBuf>> {
    Ok(partition_workspaces(database, repo).await?.0)
}

/// The existing workspaces in the ledger: those of `repo`, and the others.
async fn partition_workspaces(database: &Database, repo: &Repo) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let paths = database.list_metadata(MetadataKind::Workspace).await?.into_iter().map(|(path, _)| PathBuf::from(path));
    Ok(paths.filter(|path| path.exists()).partition(|path| is_own_workspace(path, repo)))
}
