//! Builds the Markdown comment that an issue source posts on a parked issue.

use crate::{
    model::{Item, ParkKind, ParkReason, Secrets},
    util::text::{compute_digest, sanitize_text},
};

const MARKER_PREFIX: &str = "<!-- gbfleet:parked ";

pub(super) struct ParkComment {
    /// An HTML comment that identifies the item and the reason, so that a source can skip a duplicate.
    pub(super) marker: String,
    /// Starts with `marker`.
    pub(super) body: String,
}

impl ParkComment {
    /// Includes an agent's question in full, but only the first line of any other `reason`: the rest can be a check's
    /// output, which not every reader of the issue may see. Masks `secrets`.
    pub fn new(item: &Item, reason: &ParkReason, secrets: &Secrets) -> Self {
        let first_line = reason.as_str().lines().next().unwrap_or_default();
        let excerpt = if reason.kind() == ParkKind::AgentQuestion { reason.as_str() } else { first_line };
        let excerpt = sanitize_text(&secrets.mask_text(excerpt));
        let marker = format!("{MARKER_PREFIX}{} -->", compute_digest([&*item.key, &excerpt]));
        // In a code block, an agent's text cannot mention a user or load an image.
        let indented = excerpt.replace('\n', "\n    ");
        let body = format!(
            "{marker}\ngbfleet has parked this issue:\n\n    {indented}\n\n\
             A user with write access can answer here, and then run `gbfleet retry {}` with the wave's `--backlog`.",
            item.id
        );
        Self { marker, body }
    }
}

/// Whether `body` is a [`ParkComment`], which a source must omit from the item's description.
pub(super) fn is_park_comment(body: &str) -> bool {
    body.starts_with(MARKER_PREFIX)
}
