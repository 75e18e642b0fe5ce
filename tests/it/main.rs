//! Tests through the binary, with real git, real processes and a real database, grouped by feature.

mod layers;
mod schemas;
mod stored_formats;
mod support;

/// Adapters for agent CLIs, and gbagent.
mod agents {
    mod claude_and_codex;
    mod claude_background_tasks;
    mod gbagent;
    mod other_clis;
}

/// Backlog formats, and the commands that edit a backlog.
mod backlog {
    mod commands;
    mod formats;
    mod markdown;
    mod parent_tasks;
}

/// Setup and verify: isolation and tamper detection.
mod checks {
    mod baseline_check;
    mod check_slots;
    mod random_builders;
}

/// Commands, input validation and views.
mod cli {
    mod commands;
    mod control_commands;
    mod debug_log;
    mod examples;
    mod input_validation;
    mod man_pages;
    mod mcp;
    mod query_commands;
    mod service;
    mod ships;
    mod ui_rendering;
}

/// Waves that several machines share.
mod cluster {
    mod control;
    mod failover;
    mod shared_wave;
}

/// Recovery from crashes, hangs and exhausted resources.
mod faults {
    mod corrupt_ledger;
    mod crash_recovery;
    mod git_faults;
    mod resources;
    mod supervisor_faults;
    mod transient_faults;
}

/// Providers, accounts and judges.
mod fleet {
    mod fleet_file;
    mod judges;
    mod providers;
}

/// Pull requests, merges and issues on GitHub.
mod forge {
    mod auto_merge;
    mod branch_races;
    mod issues;
    mod pull_requests;
    mod workflow_runs;
}

/// The wave branch, slots and salvage.
mod git {
    mod base_branch;
    mod dropped_commits;
    mod item_identity;
    mod salvage;
    mod slot_change_detection;
    mod slots;
    mod stray_work;
}

/// Waves on a Graphban server.
mod graphban {
    mod area_reservations;
    mod concurrent_clients;
    mod routing;
    mod waves;
}

/// The sandbox, child processes and secrets.
mod security {
    mod child_processes;
    mod quarantine;
    mod sandbox;
    mod secret_masking;
    mod secret_screening;
}

/// Scheduling, attempts, budgets and landing.
mod wave {
    mod budget;
    mod candidates;
    mod escalation;
    mod item_lifecycle;
    mod landing_queue;
    mod scheduling;
}
