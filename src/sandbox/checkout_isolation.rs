//! Prevents processes in a slot from loading code from the user's checkout.
//!
//! An editable install or a search path can point at the checkout. A check would then test that code instead of the
//! change.

use std::path::{Path, PathBuf};

use super::policy::SandboxPolicy;
use crate::util::text::truncate_to_line;

/// Whether the base commit contains a path, which is relative to the checkout's root.
pub(crate) type IsTracked = Box<dyn Fn(&Path) -> bool + Send + Sync>;

pub(super) struct CheckoutIsolation {
    root: PathBuf,
    is_tracked: IsTracked,
    /// `PATH`, and the variables that are passed on.
    search_path_variables: Vec<String>,
    /// The directory of `sitecustomize.py`, for a project with Python files.
    python_hook: Option<PathBuf>,
}

impl CheckoutIsolation {
    pub fn new(
        root: PathBuf,
        is_tracked: IsTracked,
        passed_variables: &[String],
        python_hook: Option<PathBuf>,
    ) -> Self {
        let search_path_variables = passed_variables.iter().cloned().chain(["PATH".into()]).collect();
        Self { root, is_tracked, search_path_variables, python_hook }
    }

    /// `path` relative to the checkout's root, if it is the root or git tracks it.
    fn find_tracked_path<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let relative_path = path.strip_prefix(&self.root).ok()?;
        (relative_path.as_os_str().is_empty() || (self.is_tracked)(relative_path)).then_some(relative_path)
    }

    /// Redirects search paths and Python imports from the checkout's tracked files to `worktree`.
    pub fn redirect_paths(&self, mut policy: SandboxPolicy, worktree: &Path) -> SandboxPolicy {
        for name in &self.search_path_variables {
            let Some(value) = policy.get_variable(name) else { continue };
            let redirect =
                |entry: PathBuf| self.find_tracked_path(&entry).map_or(entry.clone(), |it| worktree.join(it));
            if let Ok(redirected) = std::env::join_paths(std::env::split_paths(value).map(redirect)) {
                policy = policy.with_variable(name, redirected);
            }
        }
        let Some(hook) = &self.python_hook else { return policy };
        let inherited = policy.get_variable("PYTHONPATH").into_iter().flat_map(std::env::split_paths);
        let python_path = std::env::join_paths(std::iter::once(hook.clone()).chain(inherited)).unwrap_or_default();
        policy
            .with_variable("PYTHONPATH", python_path)
            .with_variable("GBFLEET_CHECKOUT", &self.root)
            .with_variable("GBFLEET_WORKTREE", worktree)
    }

    /// Narrows each readable path in the checkout to its untracked entries.
    pub fn hide_tracked_files(&self, mut policy: SandboxPolicy) -> SandboxPolicy {
        if let Some(filesystem) = policy.filesystem_mut() {
            let mut pending = std::mem::take(&mut filesystem.readable);
            while let Some(path) = pending.pop() {
                if self.find_tracked_path(&path).is_none() {
                    filesystem.readable.push(path);
                } else if !path.is_symlink() {
                    let entries = std::fs::read_dir(&path).into_iter().flatten().flatten();
                    pending.extend(entries.filter(|entry| !entry.path().is_symlink()).map(|entry| entry.path()));
                }
            }
        }
        policy
    }

    /// A hint for a denial in `output`, if `output` names a tracked file of the checkout.
    pub fn explain_denial(&self, output: &str) -> Option<String> {
        let words = output.rsplit(|c: char| c.is_whitespace() || "'\"`,;:()[]=".contains(c));
        let path = words.map(Path::new).find(|path| self.find_tracked_path(path).is_some())?;
        let path = truncate_to_line(&path.to_string_lossy(), 200);
        Some(format!(
            "{path} is in your checkout, and a check must use its own worktree: refer to it by a relative path"
        ))
    }
}
