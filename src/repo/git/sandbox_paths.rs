//! Which parts of the user's repository a slot needs, and which it must not see.

use std::path::{Path, PathBuf};

use super::{objects::discover_repository, repository::Repo};

impl Repo {
    /// The git directory and every worktree. They contain ignored secrets, remote tokens and the ledger.
    pub fn list_checkout_paths(&self) -> Vec<PathBuf> {
        let read_link = |path: PathBuf| Some(path.join(std::fs::read_to_string(path.join("gitdir")).ok()?.trim_end()));
        let git_paths =
            self.list_linked_git_directories().filter_map(read_link).chain([self.common_directory().to_owned()]);
        let worktrees =
            git_paths.filter(|path| path.ends_with(".git")).filter_map(|path| path.parent().map(Into::into));
        worktrees.chain([self.root().to_owned(), self.common_directory().to_owned()]).collect()
    }

    /// What git reads in a slot: the object directories, including those of submodules, and files that the config names.
    pub fn list_slot_readable_paths(&self) -> Vec<PathBuf> {
        let keys = ["core.hookspath", "core.excludesfile", "core.attributesfile"];
        let paths = keys.iter().filter_map(|key| self.config().get_value(key)).map(PathBuf::from);
        let paths = paths.filter(|path| path.is_absolute() && !self.root().starts_with(path));
        paths.chain(list_object_directories(self.root())).collect()
    }

    /// The global git config as a file, without the entries that may contain a token, and whether there were any.
    pub fn format_global_config(&self) -> (String, bool) {
        self.config().format_global_entries()
    }
}

fn list_object_directories(root: &Path) -> Vec<PathBuf> {
    let Ok(repository) = discover_repository(root) else { return Vec::new() };
    let submodules = root.join(".gitmodules").exists().then(|| repository.submodules().unwrap_or_default());
    let roots = submodules.iter().flatten().map(|submodule| root.join(submodule.path()));
    let roots = roots.filter(|path| path != root && path.join(".git").exists());
    let own_directories = ["objects", "lfs/objects"].map(|name| repository.commondir().join(name));
    roots.flat_map(|path| list_object_directories(&path)).chain(own_directories).collect()
}
