//! `gbfleet demo`: creates a temporary repository, and runs `gbfleet until` in it.

use std::{ffi::OsString, fs};

use clap::Args;

use super::{output::write_stderr, until};
use crate::{
    model::{LEDGER_VARIABLE, PathContext, Result, Variables},
    repo::{GitIdentity, Repo},
};

const HELP_HINT: &str = "See `gbfleet demo --help`";

macro_rules! include_demo_files {
    ($($path:literal),* $(,)?) => { [$(($path, include_str!(concat!("../../examples/demo/", $path)))),*] };
}

const DEMO_FILES: [(&str, &str); 7] = include_demo_files![
    "worker.sh",
    "project/BACKLOG.md",
    "project/gbfleet.toml",
    "project/convert.sh",
    "project/test.sh",
    "project/lib/length.sh",
    "project/tests/length.sh",
];

#[derive(Debug, Args)]
pub(super) struct DemoArgs {
    /// Use this agent CLI, which spends real tokens, instead of the scripted agent
    #[arg(long, value_name = "NAME")]
    adapter: Option<String>,
    /// Token budget for --adapter
    #[arg(long, value_name = "TOKENS", default_value = "3M", requires = "adapter")]
    budget: String,
    /// Print the JSON report even if stdout is a terminal
    #[arg(long)]
    json: bool,
}

pub(super) fn run_demo(demo: DemoArgs, mut variables: Variables) -> Result<i32> {
    variables.remove(LEDGER_VARIABLE);
    let directory = tempfile::Builder::new().prefix("gbfleet-demo-").tempdir().with_path(&std::env::temp_dir())?;
    let (root, project) = (directory.path(), directory.path().join("project"));
    for (name, text) in DEMO_FILES {
        let path = root.join(name);
        fs::create_dir_all(path.parent().unwrap_or(root)).and_then(|()| fs::write(&path, text)).with_path(&path)?;
    }
    let identity = GitIdentity { name: "gbfleet demo".into(), email: "demo@example.invalid".into() };
    Repo::init_repository(&project, &identity)?;
    let mut arguments: Vec<OsString> = ["--land", "branch", "--no-fleet"].map(Into::into).into();
    arguments.extend(demo.json.then(|| "--json".into()));
    arguments.extend(["--repo".into(), project.clone().into(), "--workspace".into(), root.join("workspace").into()]);
    let agent_description = if let Some(adapter) = demo.adapter {
        arguments.extend(["--adapter", &adapter, "--budget", &demo.budget].map(Into::into));
        format!("The worker is {adapter}, which spends real tokens.")
    } else {
        arguments.extend(["--".into(), "sh".into(), root.join("worker.sh").into()]);
        "The worker and the judge are a script: no model runs, and no tokens are spent.".into()
    };
    let (arguments, _) = until::parse_until_arguments(arguments).map_err(|error| error.with_hint(HELP_HINT))?;
    write_stderr(&format!("A unit converter and its backlog are in {}.\n{agent_description}\n\n", project.display()));
    // Keep the directory, so that the user can inspect the result.
    let _ = directory.keep();
    Ok(until::run_until(arguments, variables))
}
