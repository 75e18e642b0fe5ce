//! Resolves the setup and verify commands from the flags, `gbfleet.toml`, gbagent's file and inference, in that order.

use super::project_inputs::{ProjectInputs, get_backlog_path};
use crate::{
    backlog::Backlog,
    config::{
        PROJECT_FILE, ProjectConfig, ProjectFiles, gbagent, infer_commands,
        options::{RunOptions, WaveLocation},
    },
    model::{Error, Result, Sha},
    repo::{BranchStatus, ObjectStore, Repo},
};

#[derive(Debug)]
pub struct ResolvedChecks {
    pub(super) setup: Option<String>,
    pub verify: Option<String>,
    /// States each command and whether it was inferred.
    pub notices: Vec<String>,
}

pub fn resolve_checks(options: &RunOptions, project: &ProjectInputs, status: &BranchStatus) -> Result<ResolvedChecks> {
    let (flags, config) = (&options.checks, &project.config);
    let (objects, gbagent_file) = (project.repo.open_objects()?, gbagent::load_gbagent_file(project.repo.root())?);
    // The base takes precedence over the tip, so that no agent's change can remove the check.
    let [base, tip] =
        [status.base_commit(), status.get_tip()].map(|commit| infer_commands(&CommitFiles(&objects, commit)));
    let setup = flags.setup.clone().or_else(|| config.setup.clone()).or(gbagent_file.setup);
    let verify = flags.verify.clone().or_else(|| config.verify.clone()).or(gbagent_file.verify);
    let [setup_suffix, verify_suffix] =
        [&setup, &verify].map(|command| if command.is_none() { " (inferred)" } else { "" });
    let setup = setup.or(base.setup).or(tip.setup).filter(|command| !command.trim().is_empty());
    let verify = verify.or(base.verify).or(tip.verify).filter(|_| !flags.no_verify);
    if options.delivery.merge && !options.is_pushing() && verify.is_none() {
        return Err(Error::config(
            "a local --merge requires a verify command, and none is set or inferred",
            "Pass --verify CMD",
        ));
    }
    let mut notices = Vec::from_iter(setup.as_ref().map(|command| format!("setup: {command}{setup_suffix}")));
    notices.push(match &verify {
        Some(command) => format!("verify: {command}{verify_suffix}"),
        None if flags.no_verify => "--no-verify: work lands without a check".into(),
        None => {
            format!("no verify command was found, so work lands untested; set one with --verify, or in {PROJECT_FILE}")
        }
    });
    Ok(ResolvedChecks { setup, verify, notices })
}

/// The settings that a wave would use without `gbfleet.toml`.
pub fn infer_project_config(location: &WaveLocation, repo: &Repo) -> Result<ProjectConfig> {
    let backlog = Backlog::find_backlog(repo.root(), get_backlog_path(location, &ProjectConfig::default()).as_deref())?;
    let (objects, gbagent_file) = (repo.open_objects()?, gbagent::load_gbagent_file(repo.root())?);
    let inferred = objects.resolve_head().map_or_default(|head| infer_commands(&CommitFiles(&objects, &head)));
    Ok(ProjectConfig {
        backlog: backlog.map(|backlog| backlog.name().into()),
        setup: gbagent_file.setup.or(inferred.setup),
        verify: gbagent_file.verify.or(inferred.verify),
        keep: None,
    })
}

/// The files of one commit.
struct CommitFiles<'a>(&'a ObjectStore, &'a Sha);

impl ProjectFiles for CommitFiles<'_> {
    fn read_file(&self, path: &str) -> Option<String> {
        self.0.read_file(self.1, path).map(String::from_utf8_lossy_owned)
    }

    fn list_directory(&self, directory: &str) -> Vec<String> {
        self.0.list_directory(self.1, directory)
    }
}
