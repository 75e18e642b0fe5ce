//! Plumbing that knows nothing about waves.

pub mod blocking;
pub mod error;
pub mod files;
pub mod http;
pub mod json_file;
pub mod mutex;
pub mod package_json;
pub mod text;
pub mod user_file;
