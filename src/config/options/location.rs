//! Flags that identify a repository, its item source and a wave.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use clap::Args;
use reqwest::Url;
use secrecy::{ExposeSecret, SecretString};

use crate::{
    config::{name_validation::parse_wave_name, ships::Ship},
    model::{IssueQuery, LEDGER_VARIABLE, Variables},
};

const DEFAULT_WAVE: &str = "wave";

/// The flags of commands that accept a backlog file, but neither issues nor a server.
#[derive(Debug, Args)]
pub struct CheckoutOptions {
    /// Path of the git checkout
    #[arg(long, value_name = "DIR", default_value = ".")]
    repo: PathBuf,
    /// Backlog file or directory [default: auto-detected, such as BACKLOG.md]
    #[arg(long, value_name = "PATH")]
    backlog: Option<PathBuf>,
}

impl CheckoutOptions {
    pub fn into_location(self, variables: Variables) -> WaveLocation {
        WaveLocation { backlog: self.backlog, ..WaveLocation::new(self.repo, variables) }
    }
}

#[derive(Debug, Args)]
#[command(mut_arg("backlog", |backlog| {
    backlog.help("Backlog file or directory, or github:OWNER/REPO for issues [default: auto-detected]")
}))]
pub struct LocationOptions {
    #[command(flatten)]
    checkout: CheckoutOptions,
    /// Label that selects the issues [default: gbfleet]
    #[arg(long, value_name = "NAME", requires = "backlog", value_parser = parse_label)]
    label: Option<String>,
    /// Base URL of a Graphban server to use instead of a backlog. The API key is read from GBFLEET_API_KEY
    #[arg(long, value_name = "URL", conflicts_with = "backlog", value_parser = parse_server_url)]
    server: Option<Url>,
    /// Project on the server [default: the API key's project]
    #[arg(long, value_name = "ID", requires = "server")]
    project: Option<String>,
    /// Share the wave with other machines through this postgres:// database [default: GBFLEET_LEDGER]
    #[arg(long, value_name = "URL", conflicts_with = "server")]
    ledger: Option<SecretString>,
    /// Wave name: work lands on gbfleet/NAME, and item branches are named gb/NAME-ID
    #[arg(long, value_name = "NAME", default_value = DEFAULT_WAVE, value_parser = parse_wave_name)]
    wave: String,
}

impl LocationOptions {
    pub fn into_location(self, mut variables: Variables) -> WaveLocation {
        variables.extend(self.ledger.map(|url| (LEDGER_VARIABLE.into(), url.expose_secret().into())));
        let CheckoutOptions { repo: directory, backlog } = self.checkout;
        let issue_query =
            backlog.as_ref().and_then(|path| IssueQuery::from_backlog_argument(path, self.label.as_deref()));
        WaveLocation {
            directory,
            backlog: backlog.filter(|_| issue_query.is_none()),
            has_unused_label: self.label.is_some() && issue_query.is_none(),
            issue_query,
            server: self.server,
            project: self.project,
            wave: self.wave,
            variables,
        }
    }
}

/// A repository, its item source and a wave name, with the environment of the command.
#[derive(Clone)]
pub struct WaveLocation {
    pub directory: PathBuf,
    pub backlog: Option<PathBuf>,
    /// Set instead of `backlog`.
    pub issue_query: Option<IssueQuery>,
    /// `--label` was given with a backlog file, which it cannot filter.
    pub has_unused_label: bool,
    pub server: Option<Url>,
    pub project: Option<String>,
    pub wave: String,
    /// Contains credentials, so `Debug` omits it.
    pub variables: Variables,
}

impl WaveLocation {
    /// The default backlog and wave of the checkout at `directory`.
    pub fn new(directory: PathBuf, variables: Variables) -> Self {
        let (backlog, issue_query, server, project, wave) = (None, None, None, None, DEFAULT_WAVE.into());
        Self { directory, backlog, issue_query, has_unused_label: false, server, project, wave, variables }
    }

    pub fn from_ship(ship: &Ship, variables: &Variables) -> Self {
        Self {
            backlog: ship.backlog.as_ref().map(|backlog| ship.path.join(backlog)),
            wave: ship.wave.clone(),
            ..Self::new(ship.path.clone(), variables.clone())
        }
    }

    /// Whether `--ledger` or `GBFLEET_LEDGER` is set. An empty value returns `true` and fails URL validation later, so
    /// that a missing CI secret does not give each machine its own budget.
    pub fn is_shared(&self) -> bool {
        self.variables.contains_key(LEDGER_VARIABLE)
    }

    /// Whether the items come from a server or from issues instead of a backlog file.
    pub fn has_remote_source(&self) -> bool {
        self.server.is_some() || self.issue_query.is_some()
    }

    /// The non-default flags that select this location in another command.
    pub fn to_flags(&self) -> Vec<(&'static str, String)> {
        let to_text = |path: &Path| path.to_string_lossy().into_owned();
        let issue_query = self.issue_query.as_ref();
        let flags = [
            ("--repo", Some(to_text(&self.directory)).filter(|directory| directory != ".")),
            ("--backlog", self.backlog.as_deref().map(to_text).or(issue_query.map(IssueQuery::to_backlog_argument))),
            ("--label", issue_query.map(|query| query.label.clone())),
            ("--server", self.server.as_ref().map(Url::to_string)),
            ("--project", self.project.clone()),
            ("--wave", Some(self.wave.clone()).filter(|wave| wave != DEFAULT_WAVE)),
        ];
        flags.into_iter().filter_map(|(flag, value)| Some((flag, value?))).collect()
    }
}

impl fmt::Debug for WaveLocation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("WaveLocation").field(&self.to_flags()).finish_non_exhaustive()
    }
}

/// GitHub treats an empty label as "all issues", and a comma as a separator.
fn parse_label(text: &str) -> Result<String, &'static str> {
    let is_single_label = !text.trim().is_empty() && !text.contains(',');
    is_single_label.then(|| text.trim().to_owned()).ok_or("expected one label, with no comma")
}

fn parse_server_url(text: &str) -> Result<Url, &'static str> {
    let is_base_url = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && url.password().is_none()
            && url.query().is_none()
    };
    let url = text.trim_end_matches('/').trim_end_matches("/api/mcp").parse().ok().filter(is_base_url);
    url.ok_or("expected a base URL without credentials or a query, such as https://graphban.example")
}
