//! From parsed flags to a running wave, in three phases (see `run.rs`):
//!
//! 1. `resolve_inputs` validates the flags and reads every input. It has no side effects. The dry run,
//!    `service install` and `until --all` call it too; `doctor` calls its steps one at a time.
//! 2. `acquire_resources` takes the lock, opens the database and the item source, and recovers earlier work.
//! 3. The driver runs the wave.

mod backlog_renames;
mod backlog_writer;
mod base_branch;
mod budget;
mod checks;
mod driver_inputs;
mod dry_run;
mod initial_state;
mod inputs;
mod item_source;
mod project_inputs;
mod resources;
mod run;
mod sandbox_inputs;
mod secret_discovery;
mod service_environment;
mod shared_wave;
mod ship_dependencies;
mod ship_progress;
mod validate;
mod wave_secrets;

pub(crate) use self::{
    base_branch::{BaseQuery, resolve_remote},
    budget::{BudgetPolicy, compute_wave_limits},
    checks::{infer_project_config, resolve_checks},
    dry_run::{plan_dry_run, validate_startup},
    item_source::{
        connect_scoped_server, connect_server, list_items, load_routing_preferences, open_issue_source, read_seats,
    },
    project_inputs::{ProjectInputs, discover_repo, get_backlog_path, load_project, read_project},
    run::{WaveTask, run_wave, run_wave_with_signals},
    sandbox_inputs::{get_sandbox_level, resolve_copy_paths, resolve_sandbox},
    secret_discovery::contains_credential,
    service_environment::{SESSION_VARIABLES, select_required_variables},
    shared_wave::{build_query_target, resolve_shared_wave, send_control_command},
    ship_dependencies::{ShipDependencies, add_ship_context},
    validate::{validate_forge, validate_options},
};
