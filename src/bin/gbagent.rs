fn main() -> std::process::ExitCode {
    let role = ["gbfleet", gbfleet::vendor::AGENT_SUBCOMMAND].map(Into::into);
    gbfleet::cli::run_with_arguments(role.into_iter().chain(std::env::args_os().skip(1)).collect())
}
