//! Describes the user's repository to `sandbox`, which does not know git.

use std::path::Path;

use crate::{
    model::{Result, Sha},
    repo::Repo,
    sandbox::{CheckoutLayout, Sandbox, SandboxInputs},
};

pub(crate) fn create_sandbox(inputs: SandboxInputs<'_>, repo: &Repo, base: &Sha, workspace: &Path) -> Result<Sandbox> {
    let checkout = CheckoutLayout {
        root: repo.root().to_owned(),
        hidden_paths: repo.list_checkout_paths(),
        readable_paths: repo.list_slot_readable_paths(),
        git_config: repo.format_global_config(),
        has_python_files: repo.has_file_with_suffix(base, ".py")?,
        is_tracked: {
            let (repo, base) = (repo.clone(), base.clone());
            Box::new(move |path| repo.open_objects().is_ok_and(|objects| objects.has_path(&base, path)))
        },
    };
    Sandbox::new(inputs, checkout, workspace)
}
