//! Runs the core's effects concurrently, and turns their results into events.
//!
//! `event_loop.rs` feeds the core and commits each step to the journal. `dispatch.rs` then starts the step's effects,
//! on the components in `effects/`. The driver only observes: a decision within an effect is in `wave::policy`.

mod backlog_watcher;
mod checkout_sandbox;
mod debug_log;
mod dispatch;
mod effects;
mod event_loop;
mod event_sender;
mod journal_writer;
mod remote_services;
mod resource_monitor;
mod runners;
mod shutdown;
mod signals;
mod slot_pool;
mod slot_runner;
mod slot_task;
mod stop_requests;
mod token_limits;
mod wave_repository;

pub(crate) use backlog_watcher::BacklogWatcher;
pub(crate) use checkout_sandbox::create_sandbox;
pub(crate) use effects::seat_registry::SpawnRequest;
pub(crate) use event_loop::{OpenedWave, drive_wave};
pub(crate) use remote_services::{RemoteServices, find_server_branch};
pub(crate) use resource_monitor::{ResourceMonitor, read_memory_usage};
pub(crate) use runners::{EffectOptions, EffectResources, EffectRunners};
pub(crate) use shutdown::ShutdownListener;
pub(crate) use signals::SignalListener;
pub(crate) use slot_pool::SlotPool;
