//! Checks of the repository, the ledger, the item source and the base branch.

use std::path::Path;

use super::report::DoctorReport;
use crate::{
    cluster::SharedLedger,
    config::{mcp_servers, options::RunOptions},
    driver::{RemoteServices, ResourceMonitor},
    forge,
    ledger::{Database, MetadataKind, SupervisorLock},
    model::{BacklogStatus, Error, Result},
    repo::{Remote, Repo},
    source::graphban::GraphbanServer,
    startup::{self, BaseQuery, ProjectInputs},
    util::{files::read_text, text::pluralize},
};

pub(super) async fn check_project(report: &mut DoctorReport, options: &RunOptions, repo: Repo) {
    let (location, prd) = (&options.location, options.scope.prd.as_deref());
    check_machine(report, options, &repo);
    let stored_base = check_ledger(report, options, &repo).await;
    let servers = mcp_servers::select_shared_servers(repo.root(), &options.sandbox.mcp_servers, &location.variables);
    report.record_result("mcp servers", servers, |servers| {
        let notices = String::from_iter(servers.notices.iter().map(|notice| format!("; {notice}")));
        format!("{} shared with agents{notices}", servers.entries.len())
    });
    let server = check_server(report, options, &repo).await;
    let issue_source = startup::open_issue_source(location, &repo, prd).await;
    let issue_count = issue_source.iter().flatten().next().map(|source| pluralize(source.items().len(), "open issue"));
    let project = issue_source.and_then(|_| startup::read_project(location, repo, prd));
    let describe = |project: &ProjectInputs| issue_count.unwrap_or_else(|| describe_backlog(project));
    if let Some(project) = report.record_result("backlog", project, describe) {
        check_base(report, options, &project, &BaseQuery::new(options, server.as_ref(), stored_base.as_deref()));
    }
}

fn check_machine(report: &mut DoctorReport, options: &RunOptions, repo: &Repo) {
    report.record_result("git", repo.check_git_version(), |version| format!("version {version}"));
    report.record_result("identity", repo.require_identity(), |user| format!("{} <{}>", user.name, user.email));
    match SupervisorLock::find_holder_pid(&repo.get_state_directory()) {
        Some(pid) => {
            report.print_unknown("lock", &format!("a wave is running (process {pid}); another would exit `locked`"))
        }
        None => report.print_pass("lock", "no wave is running in this repo"),
    }
    let workspace = startup::resolve_sandbox(options, repo).map(|sandbox| sandbox.workspace);
    if let Some(workspace) = report.record_result("workspace", workspace, |path| path.display().to_string()) {
        let result = ResourceMonitor::new(None, [workspace, repo.common_directory().to_owned()]).check_disks();
        report.record_result("disk", result, |()| "enough space is free for a job".into());
    }
}

/// Returns the wave's stored base branch.
async fn check_ledger(report: &mut DoctorReport, options: &RunOptions, repo: &Repo) -> Option<String> {
    let (directory, wave) = (repo.get_state_directory(), &options.location.wave);
    let stored_base =
        async { Database::open_read_only(&directory).await?.get_metadata(MetadataKind::Base, wave).await };
    let stored_base = report.record_result("ledger", stored_base.await, |_| {
        format!("{}{}", directory.display(), if Database::exists_in(&directory) { "" } else { " (not created yet)" })
    });
    if options.location.is_shared() {
        report.record_result("sharing", describe_shared_wave(options, repo).await, String::clone);
    }
    stored_base.flatten()
}

async fn describe_shared_wave(options: &RunOptions, repo: &Repo) -> Result<String> {
    let project = startup::read_project(&options.location, repo.clone(), None)?;
    let Some((url, wave)) = startup::resolve_shared_wave(&options.location, &project)? else {
        return Ok(String::new());
    };
    let members = SharedLedger::open_read_only(&url, wave.clone()).await?.list_members().await?;
    let active_count = members.iter().filter(|(_, member)| member.state.is_active()).count();
    Ok(format!("{wave} in {url}, with {} running", pluralize(active_count, "supervisor")))
}

async fn check_server(report: &mut DoctorReport, options: &RunOptions, repo: &Repo) -> Option<GraphbanServer> {
    options.location.server.as_ref()?;
    if let Some(path) = &options.scope.seats_file {
        let seats = startup::read_seats(options).and_then(|seats| require_untracked(path, repo).map(|()| seats));
        report.record_result("seats", seats, |seats| pluralize(seats.len(), "seat"));
    }
    let has_mcp_client = read_text(&repo.root().join(".mcp.json")).is_ok_and(|servers| servers.contains("gbfleet"));
    let supervision = match (has_mcp_client, &options.scope.seats_file) {
        (true, _) => "driven: .mcp.json gives a planner `gbfleet mcp`; `until` and `up` need no planner model",
        (false, Some(_)) => "deterministic: `gbfleet up` runs these seats without a planner model",
        (false, None) => "deterministic: `gbfleet until` mints its own seats without a planner model",
    };
    report.print_pass("supervision", supervision);
    let server = startup::connect_scoped_server(options).await;
    let server = report
        .record_result("server", server, |server| server.iter().map(GraphbanServer::describe_server).collect())??;
    match server.project_warning() {
        Some(warning) => report.record_failure("project", &Error::config(warning, "Pass --project")),
        None => report.print_pass("project", server.project()),
    }
    Some(server)
}

fn require_untracked(seats_file: &Path, repo: &Repo) -> Result<()> {
    let path = seats_file.canonicalize().ok().and_then(|path| Some(path.strip_prefix(repo.root()).ok()?.to_owned()));
    let is_tracked = repo.open_objects().is_ok_and(|objects| {
        objects.resolve_head().zip(path).is_some_and(|(head, path)| objects.has_path(&head, &path))
    });
    let message = format!("git tracks {}, so every agent can read its enrolment codes", seats_file.display());
    (!is_tracked).ok_or_else(|| Error::config(message, "Untrack the file, and mint new seats"))
}

fn describe_backlog(project: &ProjectInputs) -> String {
    let Some(backlog) = &project.backlog else { return "on the server".into() };
    let open_items = project.items.iter().filter(|item| item.status == BacklogStatus::Open && item.parent.is_none());
    format!("{}, with {}", backlog.name(), pluralize(open_items.count(), "open item"))
}

fn check_base(report: &mut DoctorReport, options: &RunOptions, project: &ProjectInputs, query: &BaseQuery<'_>) {
    let (repo, variables) = (&project.repo, &options.location.variables);
    let describe_remote = |remote: &Option<Remote>| {
        let Some(remote) = remote else { return "nothing is pushed".to_owned() };
        match forge::discover_forge(remote.url(), variables) {
            Ok(forge) => {
                format!("{}, with pull requests on {} (not contacted)", remote.name(), forge.get_display_name())
            }
            Err(reason) => format!("{}, with no pull request: {reason}", remote.name()),
        }
    };
    let remote = startup::resolve_remote(options, repo);
    let Some(remote) = report.record_result("remote", remote, describe_remote) else { return };
    if options.merges_on_forge() {
        let result = startup::validate_forge(options, &RemoteServices::new(repo.find_remote(), variables), None);
        report.record_result("merge", result, |()| "a forge is available for --merge".into());
    }
    let status = repo.check_branch_names().and_then(|()| query.read_branch_status(project, remote.as_ref()));
    let Some(status) = report.record_result("base", status, |status| {
        format!("{}; {} landed and not merged yet", status.base(), pluralize(status.landings().len(), "item"))
    }) else {
        return;
    };
    let copies = startup::resolve_copy_paths(options, repo, &status);
    match copies.and_then(|_| project.describe_uncommitted_changes(options)) {
        Ok(notices) if notices.is_empty() => report.print_pass("checkout", "no uncommitted changes"),
        Ok(notices) => report.print_unknown("checkout", &notices.join("; ")),
        Err(error) => report.record_failure("checkout", &error),
    }
    match startup::resolve_checks(options, project, &status) {
        Ok(checks) if checks.verify.is_none() => report.print_unknown("checks", &checks.notices.join("; ")),
        Ok(checks) => report.print_pass("checks", &format!("{}; not run by doctor", checks.notices.join("; "))),
        Err(error) => report.record_failure("checks", &error),
    }
}
