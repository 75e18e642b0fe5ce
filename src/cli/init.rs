//! `gbfleet init`: writes the inferred project settings to `gbfleet.toml`.

use super::output::{print_notice, write_stdout};
use crate::{
    config::{PROJECT_FILE, options::WaveLocation},
    model::Result,
    startup,
    util::text::sanitize_text,
};

pub(super) fn run_init(location: &WaveLocation) -> Result<i32> {
    let repo = startup::discover_repo(location)?;
    let config = startup::infer_project_config(location, &repo)?;
    write_stdout(&sanitize_text(&config.create_file(repo.root())?));
    let next_command =
        if config.backlog.is_some() { "gbfleet until --dry-run" } else { "gbfleet add \"Your first item\"" };
    print_notice(&format!("Wrote {PROJECT_FILE}. Next: {next_command}"));
    Ok(0)
}
