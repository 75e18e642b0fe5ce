//! `gbfleet doctor`: runs the read-only steps of `startup` one at a time, and continues after a failure.

mod fleet;
mod project;
mod report;

pub(super) use self::{fleet::check_fleet, report::DoctorReport};
use crate::{config::options::RunOptions, driver::read_memory_usage, model::Result, sandbox::SandboxLevel, startup};

pub(super) async fn run_doctor(options: RunOptions) -> Result<i32> {
    let mut report = DoctorReport::default();
    if let Err(error) = startup::validate_options(options.clone()) {
        report.record_failure("flags", &error);
    }
    let repo = startup::discover_repo(&options.location).and_then(|repo| repo.check_has_commits().map(|()| repo));
    if let Some(repo) = report.record_result("repo", repo, |repo| repo.root().display().to_string()) {
        project::check_project(&mut report, &options, repo).await;
    }
    fleet::check_agents(&mut report, &options).await;
    match read_memory_usage() {
        Some(memory) => {
            let (free, total) = (memory.free_bytes >> 20, memory.total_bytes >> 20);
            report.print_pass("memory", &format!("{free} of {total} MiB is free"))
        }
        None => report.print_unknown("memory", "free memory cannot be measured, so --headroom has no effect"),
    }
    let level = startup::get_sandbox_level(&options.sandbox);
    report.print_status(level == SandboxLevel::Full, "confinement", &level.to_string());
    Ok(report.to_exit_code())
}
