//! Stubs that shadow, on `PATH`, the commands that have effects outside the repository.
//!
//! They prevent accidents only: a command that is run by its absolute path bypasses them.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use super::policy::SandboxPolicy;
use crate::{
    model::{Error, PathContext, Result},
    util::text::compute_digest,
};

const STUB_SCRIPT: &str = include_str!("../../stubs/refuse.sh");
const DENIED_COMMANDS: &str = include_str!("../../stubs/denied.txt");
/// The path of the file to which a stub appends its name when it is run.
pub(crate) const REFUSED_LOG_VARIABLE: &str = "GBFLEET_REFUSED";

#[derive(Clone, Debug)]
pub struct CommandStubs {
    names: BTreeSet<String>,
    directory: PathBuf,
}

impl CommandStubs {
    /// `allow` takes precedence over `deny` and the default list.
    pub fn new(workspace: &Path, allow: &[String], deny: &[String]) -> Result<Self> {
        if let Some(name) = allow
            .iter()
            .chain(deny)
            .find(|name| name.is_empty() || name.starts_with('.') || name.contains(['/', ',', ' ']))
        {
            return Err(Error::config(
                format_args!("{name:?} is not a valid command name"),
                "Pass one name without a path to each --allow or --deny, such as psql",
            ));
        }
        let defaults = DENIED_COMMANDS.lines().filter(|line| !line.starts_with('#')).map(str::to_owned);
        let names: BTreeSet<String> =
            defaults.chain(deny.iter().cloned()).filter(|name| !allow.contains(name)).collect();
        // Each list has its own directory, since children of an earlier wave may still use another list.
        let directory =
            workspace.join("stubs").join(compute_digest(names.iter().map(String::as_str).chain([STUB_SCRIPT])));
        Ok(Self { names, directory })
    }

    pub fn install_stubs(&self) -> Result<()> {
        let script = self.directory.join(".refuse");
        if fs::read(&script).is_ok_and(|current| current == STUB_SCRIPT.as_bytes()) {
            return Ok(());
        }
        fs::create_dir_all(&self.directory).with_path(&self.directory)?;
        for link in self.names.iter().map(|name| self.directory.join(name)).filter(|link| !link.is_symlink()) {
            symlink(".refuse", &link).with_path(&link)?;
        }
        let mut file = fs::File::create(&script).with_path(&script)?;
        file.set_permissions(fs::Permissions::from_mode(0o700))
            .and_then(|()| std::io::Write::write_all(&mut file, STUB_SCRIPT.as_bytes()))
            .with_path(&script)
    }

    /// The child must be able to write to `temp_directory`.
    pub(super) fn add_to_policy(&self, policy: SandboxPolicy, temp_directory: &Path) -> SandboxPolicy {
        policy
            .with_first_on_path(&self.directory)
            .with_variable(REFUSED_LOG_VARIABLE, temp_directory.join("gbfleet-refused"))
    }
}
