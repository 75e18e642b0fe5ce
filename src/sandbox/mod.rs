//! The environment variables and file access of child processes.
//!
//! [`Sandbox`] assembles each process's [`SandboxPolicy`], and `landlock.rs` enforces it. The module does not know git
//! or any vendor.

mod builder;
mod checkout_isolation;
mod filesystem_policy;
pub(crate) mod known_paths;
#[cfg_attr(not(target_os = "linux"), path = "unsupported.rs")]
mod landlock;
mod level;
mod policy;
mod stubs;

pub(crate) use builder::{AgentAccess, CheckoutLayout, ProcessContext, Sandbox, SandboxInputs};
pub use filesystem_policy::FilesystemPolicy;
pub(crate) use filesystem_policy::resolve_path;
pub use landlock::detect_sandbox_level;
pub(crate) use landlock::restrict_command;
pub use level::SandboxLevel;
pub use policy::SandboxPolicy;
pub(crate) use policy::validate_pass_env;
pub use stubs::CommandStubs;
pub(crate) use stubs::REFUSED_LOG_VARIABLE;
