//! Determines which agent CLI the flags mean, or which one is installed.

use std::path::{Path, PathBuf};

use crate::{
    config::options::AgentOptions,
    model::{Error, Result, Variables},
    util::text::find_closest_match,
    vendor::{VENDORS, Vendor, find_vendor},
};

/// The vendor of `--adapter`, else the one that `--binary` is named after, else the only one on `PATH`.
pub(super) fn resolve_vendor(options: &AgentOptions, variables: &Variables) -> Result<&'static Vendor> {
    if let Some(adapter) = &options.adapter {
        return find_vendor(&adapter.to_lowercase()).ok_or_else(|| {
            let hint = match find_closest_match(adapter, VENDORS.iter().map(|vendor| vendor.name)) {
                Some(closest) => format!("Did you mean {closest}?"),
                None => format!("Choose {}, or put any command after `--`", join_programs(VENDORS, " or ")),
            };
            Error::config(format_args!("there is no adapter {adapter:?}"), hint)
        });
    }
    // `PATH` is not searched for unverified CLIs, because unrelated programs have some of their names.
    let is_detectable = |vendor: &&Vendor| !vendor.is_built_in && (vendor.is_verified || options.binary.is_some());
    let detectable = Vec::from_iter(VENDORS.iter().copied().filter(is_detectable));
    let is_match = |program: &str| match &options.binary {
        Some(binary) => binary.ends_with(program),
        None => find_executable(Path::new(program), variables).is_some(),
    };
    let matches = Vec::from_iter(detectable.iter().copied().filter(|vendor| vendor.program.is_some_and(is_match)));
    match (&matches[..], &options.binary) {
        ([vendor], _) => Ok(vendor),
        ([], Some(binary)) => {
            Err(Error::config(format_args!("--binary {} matches no known CLI", binary.display()), "Pass --adapter"))
        }
        ([], None) => Err(Error::config(
            format_args!("no agent CLI is on PATH: expected {}", join_programs(&detectable, " or ")),
            "Install one, select another with --adapter or --binary, or put any command after `--`",
        )),
        _ => Err(Error::config(
            format_args!("{} are both installed", join_programs(&matches, " and ")),
            "Choose one with --adapter, or use both with `gbfleet fleet init`",
        )),
    }
}

fn join_programs(vendors: &[&Vendor], separator: &str) -> String {
    let programs = vendors.iter().filter(|vendor| !vendor.is_built_in).filter_map(|vendor| vendor.program);
    Vec::from_iter(programs).join(separator)
}

/// The absolute path of `program`, which is a path or a name on the `PATH` of `variables`.
pub(super) fn find_executable(program: &Path, variables: &Variables) -> Option<PathBuf> {
    let path = which::which_in(program, variables.get("PATH"), std::env::current_dir().ok()?).ok()?;
    std::path::absolute(path).ok()
}
