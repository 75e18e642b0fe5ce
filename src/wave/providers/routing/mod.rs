//! Chooses the provider, account and model for a job. It knows nothing of the wave's items.
//!
//! `options` lists the choices that flags, rules and the matrix name, best first. `filters` drops those that cannot
//! run the job, and `scoring` orders the matrix rows that remain.

mod filters;
mod options;
mod request;
mod resolver;
mod scoring;
mod task_kind;

pub use self::{
    filters::resolve_route,
    request::{ProviderStatus, RoutingRequest},
};
