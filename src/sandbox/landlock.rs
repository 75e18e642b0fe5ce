//! Enforces a [`FilesystemPolicy`] with Linux's Landlock.
//!
//! A Landlock rule can only allow access, and applies to a whole subtree. "Everything except the hidden paths" is
//! therefore expressed as one rule for each sibling of a hidden path and of its ancestors.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io,
    os::unix::{fs::OpenOptionsExt, process::CommandExt},
    path::Path,
    process::Command,
};

use caps::{CapSet, Capability, CapsHashSet};
use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, RulesetError, Scope,
};
use nix::fcntl::OFlag;

use super::{filesystem_policy::FilesystemPolicy, level::SandboxLevel};

/// An older kernel enforces the subset that it supports.
const NEWEST_ABI: ABI = ABI::V9;
/// The C library resolves host and user names through these sockets.
const NAME_SERVICE_SOCKETS: [&str; 4] =
    ["/run/nscd", "/run/systemd/resolve", "/run/systemd/userdb", "/var/lib/sss/pipes"];
/// The capabilities that children of root keep. With others they could read any process's environment or the raw disk.
const RETAINED_CAPABILITIES: [Capability; 7] = [
    Capability::CAP_CHOWN,
    Capability::CAP_DAC_OVERRIDE,
    Capability::CAP_FOWNER,
    Capability::CAP_KILL,
    Capability::CAP_NET_BIND_SERVICE,
    Capability::CAP_SETGID,
    Capability::CAP_SETUID,
];

pub fn detect_sandbox_level() -> SandboxLevel {
    let create_strict_ruleset = || Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    // Without this right no file can be moved between directories, which breaks compilers.
    if create_strict_ruleset().handle_access(AccessFs::Refer).and_then(Ruleset::create).is_err() {
        SandboxLevel::None("this kernel has no Landlock, or one from before Linux 5.19")
    } else if create_strict_ruleset().scope(Scope::Signal).is_err() {
        SandboxLevel::Partial("signals, and sockets such as Docker's and the SSH agent's")
    } else if create_strict_ruleset().handle_access(AccessFs::ResolveUnix).is_err() {
        SandboxLevel::Partial("sockets such as Docker's and the SSH agent's")
    } else {
        SandboxLevel::Full
    }
}

/// Applies `policy` to the process of `command`, between fork and exec.
pub(crate) fn restrict_command(command: &mut Command, policy: &FilesystemPolicy) -> io::Result<()> {
    let mut rules = Some(build_ruleset(policy).map_err(io::Error::other)?);
    let permitted = caps::read(None, CapSet::Permitted).map_err(io::Error::other)?;
    let retained: CapsHashSet =
        RETAINED_CAPABILITIES.into_iter().filter(|capability| permitted.contains(capability)).collect();
    let restrict = move || {
        // Landlock forbids new privileges, so exec does not give these back to root.
        let has_dropped_capabilities =
            [CapSet::Effective, CapSet::Permitted].iter().all(|&set| caps::set(None, set, &retained).is_ok());
        let is_confined = rules.take().is_some_and(|rules| rules.restrict_self().is_ok());
        if has_dropped_capabilities && is_confined { Ok(()) } else { Err(io::ErrorKind::Unsupported.into()) }
    };
    // SAFETY: `restrict` makes system calls on what was built before the fork, and allocates only when they fail.
    unsafe { command.pre_exec(restrict) };
    Ok(())
}

fn build_ruleset(policy: &FilesystemPolicy) -> Result<RulesetCreated, RulesetError> {
    let read = AccessFs::ReadFile | AccessFs::Execute;
    let write = AccessFs::from_all(NEWEST_ABI) & !(AccessFs::MakeChar | AccessFs::MakeBlock);
    let mut rules = Ruleset::default()
        .handle_access(AccessFs::from_all(NEWEST_ABI))?
        .scope(Scope::from_all(NEWEST_ABI))?
        .create()?;
    // A path that does not exist needs no rule.
    let mut grant = |path: &Path, access: BitFlags<AccessFs>, flags: OFlag| {
        let opened = File::options().read(true).custom_flags((flags | OFlag::O_PATH).bits()).open(path);
        opened.map_or(Ok(()), |file| (&mut rules).add_rule(PathBeneath::new(file, access)).map(drop))
    };
    let is_hidden = |path: &Path| policy.hidden.iter().any(|hidden| path.starts_with(hidden));
    let parents: BTreeSet<&Path> = policy.hidden.iter().flat_map(|hidden| hidden.ancestors()).collect();
    let entries = parents.iter().filter(|parent| !is_hidden(parent)).flat_map(fs::read_dir).flatten().flatten();
    // A symlink could point to a hidden path. Its target has its own rule.
    for sibling in entries.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink())) {
        if !parents.contains(&*sibling.path()) {
            grant(&sibling.path(), read, OFlag::O_NOFOLLOW)?;
        }
    }
    grant(Path::new("/"), AccessFs::ReadDir.into(), OFlag::empty())?;
    NAME_SERVICE_SOCKETS
        .iter()
        .try_for_each(|path| grant(path.as_ref(), AccessFs::ResolveUnix.into(), OFlag::empty()))?;
    policy.readable.iter().try_for_each(|path| grant(path, read, OFlag::empty()))?;
    policy.writable.iter().try_for_each(|path| grant(path, write, OFlag::empty()))?;
    Ok(rules)
}
