//! Reads a repository's `gbfleet.toml` and backlog. It writes nothing.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use super::backlog_renames;
use crate::{
    backlog::{Backlog, PlanRequest},
    config::{
        PROJECT_FILE, ProjectConfig,
        options::{RunOptions, WaveLocation},
    },
    model::{Error, Item, Result},
    repo::{BacklogWriter, Repo},
    util::text::format_truncated_list,
};

#[derive(Debug)]
pub struct ProjectInputs {
    pub repo: Repo,
    pub(super) config: ProjectConfig,
    /// `None` if the items are on a server, or are issues.
    pub backlog: Option<Backlog>,
    pub items: Vec<Arc<Item>>,
    /// The fingerprint of the backlog's files, taken before `items` were read.
    pub(super) backlog_fingerprint: String,
}

pub fn discover_repo(location: &WaveLocation) -> Result<Repo> {
    Repo::discover(&location.directory, &location.variables)
}

/// Reads the whole backlog of the repository at `location`.
pub fn load_project(location: &WaveLocation) -> Result<ProjectInputs> {
    read_project(location, discover_repo(location)?, None)
}

pub fn read_project(location: &WaveLocation, repo: Repo, prd: Option<&str>) -> Result<ProjectInputs> {
    let config = ProjectConfig::load_file(repo.root())?;
    if location.has_unused_label {
        return Err(Error::config("--label selects issues, but --backlog is a file", "Omit --label"));
    }
    if location.has_remote_source() {
        return Ok(ProjectInputs {
            repo,
            config,
            backlog: None,
            items: Vec::new(),
            backlog_fingerprint: String::new(),
        });
    }
    let backlog = Backlog::require_backlog(repo.root(), get_backlog_path(location, &config).as_deref())?;
    let backlog_fingerprint = backlog.compute_fingerprint();
    let (backlog, items) = backlog_renames::read_backlog(&repo, &backlog, prd, location.is_shared())?;
    let items = items.into_iter().map(Arc::new).collect();
    Ok(ProjectInputs { repo, config, backlog: Some(backlog), items, backlog_fingerprint })
}

/// `--backlog`, else the path in `config`. A relative flag is tried from the working directory, then from `--repo`.
pub fn get_backlog_path(location: &WaveLocation, config: &ProjectConfig) -> Option<PathBuf> {
    let resolve = |path: &PathBuf| if path.exists() { path.clone() } else { location.directory.join(path) };
    location.backlog.as_ref().map(resolve).or_else(|| config.backlog.clone())
}

impl ProjectInputs {
    /// The inputs of a wave whose only item is to write `plan`.
    pub(super) fn from_plan(repo: Repo, plan: &PlanRequest) -> Result<Self> {
        let (config, backlog) = (ProjectConfig::load_file(repo.root())?, Some(plan.backlog.clone()));
        Ok(Self { repo, config, backlog, items: vec![plan.create_plan_item()], backlog_fingerprint: String::new() })
    }

    pub(super) fn get_backlog_writer(&self) -> Arc<dyn BacklogWriter> {
        self.backlog.clone().map_or(Arc::new(()), |backlog| Arc::new(backlog))
    }

    /// The subset of `paths` that `HEAD` contains.
    fn filter_tracked_paths(&self, mut paths: Vec<String>) -> Result<Vec<String>> {
        let objects = self.repo.open_objects()?;
        paths.retain(|path| objects.resolve_head().is_some_and(|head| objects.has_path(&head, Path::new(path))));
        Ok(paths)
    }

    /// A tracked backlog file with uncommitted changes.
    pub(super) fn find_edited_backlog_file(&self) -> Result<Option<String>> {
        let (backlog, mut paths) = (self.get_backlog_writer(), self.repo.list_uncommitted_paths()?);
        paths.retain(|path| backlog.contains_path(path));
        Ok(self.filter_tracked_paths(paths)?.into_iter().next())
    }

    /// Notices about differences between the checkout and what jobs will see.
    pub fn describe_uncommitted_changes(&self, options: &RunOptions) -> Result<Vec<String>> {
        let is_backlog_path = |path: &String| self.backlog.as_ref().is_some_and(|backlog| backlog.contains_path(path));
        let (backlog_paths, mut paths): (Vec<_>, Vec<_>) =
            self.repo.list_uncommitted_paths()?.into_iter().partition(is_backlog_path);
        paths.retain(|path| path != PROJECT_FILE);
        let mut notices = Vec::from_iter((!paths.is_empty()).then(|| {
            let paths = format_truncated_list(&paths);
            format!("jobs start from the last commit, and will not see your uncommitted changes to {paths}")
        }));
        if let Some(export) = self.backlog.as_ref().filter(|backlog| backlog.is_database_export()) {
            notices.push(format!(
                "items are read from {}, so export it again if the database is newer; \
                 they are closed in the database when the base contains them",
                export.name()
            ));
        } else if !options.uses_pull_requests() {
            notices.extend(self.filter_tracked_paths(backlog_paths)?.into_iter().map(|path| {
                format!("{path} has uncommitted edits: commit them and run again before you merge, to avoid a conflict")
            }));
        }
        Ok(notices)
    }
}
