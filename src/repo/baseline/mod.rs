//! Finding what a change does to its own check, and creating the commit in which that is undone.
//!
//! The baseline commit is the change with the base's version of every test and check definition. An
//! unnecessary baseline run costs only time, so the rules here prefer false positives.

mod check_changes;
mod classifier;
mod definition;
mod finding;
mod manifest;
mod test_code;

pub(crate) use check_changes::CheckChanges;
