//! Pull requests and issues on github.com, `*.ghe.com` and GitHub Enterprise Server.

mod auth;
mod checks;
mod client;
mod error;
mod issues;
mod merge;
mod pulls;
mod repository;
mod retry;
mod workflows;

pub(super) use repository::GitHub;
