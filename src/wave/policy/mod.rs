//! Decisions that an effect needs while it runs, as pure functions of what the driver observed.
//!
//! They are called directly, without an event, because the journal records only the effect's result.

mod checks;
mod delivery;
mod job_outcome;
mod prerequisites;
mod resources;

pub(crate) use checks::{CheckPolicy, is_base_accepted};
pub(crate) use delivery::{DeliveryPolicy, WaveMergeStep, plan_wave_merge};
pub(crate) use job_outcome::{
    JobObservations, get_server_report, is_builder_blocked, reject_without_judge, resolve_job_outcome,
};
pub(crate) use prerequisites::{
    PrerequisiteAssessment, PrerequisiteStatus, assess_prerequisites, find_source_or_deploy_hold,
};
pub(crate) use resources::{Admission, DiskThreshold, DiskUsage, JobLoad, MemoryUsage, decide_admission};
