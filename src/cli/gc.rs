//! `gbfleet gc`: prints one line for each directory or branch that it removes.

use std::path::PathBuf;

use clap::Args;

use super::output::print_line;
use crate::{
    gc::{GcEntry, collect_garbage},
    model::{Result, Variables},
    repo::Repo,
};

#[derive(Debug, Args)]
pub(super) struct GcArgs {
    /// Path of the git checkout
    #[arg(long, value_name = "DIR", default_value = ".")]
    repo: PathBuf,
    /// Print what would be removed, and remove nothing
    #[arg(long)]
    dry_run: bool,
}

pub(super) async fn run_gc(GcArgs { repo, dry_run }: GcArgs, variables: Variables) -> Result<i32> {
    let (action, mut total_bytes) = (if dry_run { "would remove" } else { "removed" }, 0);
    let format_size = |bytes: u64| format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20));
    let mut on_entry = |entry| {
        print_line(&match entry {
            GcEntry::Directory { path, bytes } => {
                total_bytes += bytes;
                format!("{action} {} ({})", path.display(), format_size(bytes))
            }
            GcEntry::Branch(branch, commit) => format!("{action} the branch {branch} (at {})", commit.as_short()),
            GcEntry::Kept(reason) => format!("kept: {reason}"),
        });
    };
    collect_garbage(Repo::discover(&repo, &variables)?, dry_run, &mut on_entry).await?;
    print_line(&format!("{} in total", format_size(total_bytes)));
    Ok(0)
}
