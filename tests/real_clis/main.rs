//! The real agent CLIs, against a mock model on loopback.
//!
//! `.ci/prepare` installs them, and `.ci/real-clis` runs these tests with no network.

#[allow(dead_code)]
#[path = "../it/support/fixture/mod.rs"]
mod fixture;
#[path = "../it/support/loopback_server.rs"]
mod loopback_server;
#[path = "../it/support/wait.rs"]
mod wait;

mod cli_setup;
mod mock_model;
mod projects;

/// Generates a test of each function for claude and codex, or, with `@`, for one CLI.
macro_rules! with_each_cli {
    ($($test:ident),+ $(,)?) => {
        with_each_cli!(@ claude crate::cli_setup::Cli::Claude; $($test)+);
        with_each_cli!(@ codex crate::cli_setup::Cli::Codex; $($test)+);
    };
    (@ $module:ident $cli:path; $($test:ident)+) => {
        mod $module {
            $(
                #[test]
                #[ignore = "needs the real CLI: run .ci/prepare, then .ci/real-clis"]
                fn $test() {
                    super::$test($cli);
                }
            )+
        }
    };
}

mod adapters;
mod background_tasks;
mod fleet;
mod jobs;
mod logins;
mod provider_errors;
mod waves;
