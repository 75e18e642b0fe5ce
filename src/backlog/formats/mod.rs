//! The table of formats. Each format's module parses its items and builds the edits that mark one done.

mod backlog_md;
mod beads;
mod common;
mod definition;
mod kiro;
mod openspec;
mod ralph;
mod ralphy;
mod sample;
mod speckit;
mod taskmaster;

pub(super) use self::{
    definition::{BacklogFormat, CHECKLIST, DatabaseTool},
    sample::FormatSample,
};

/// In detection order: the first format whose `is_match` accepts a file parses it.
pub(super) const FORMATS: [&BacklogFormat; 9] = [
    &backlog_md::FORMAT,
    &beads::FORMAT,
    &ralph::FORMAT,
    &ralphy::FORMAT,
    &taskmaster::FORMAT,
    &speckit::FORMAT,
    &kiro::FORMAT,
    &openspec::FORMAT,
    &CHECKLIST,
];
