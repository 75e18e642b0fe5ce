//! Converts the server's item rows to items, holds and prerequisites.

use std::sync::Arc;

use serde_json::Value;

use super::json::{as_nonempty, as_text, iter_array};
use crate::{
    model::{Hold, HoldKind, Item, ItemId, ItemKey, Prd, Reach, Sha},
    source::item_source::CompletedPrerequisite,
    util::text::{compute_digest, format_truncated_list, truncate_to_line},
};

/// The suffix of a blocker that the Python gbfleet wrote for an unmerged prerequisite.
pub(super) const LEGACY_HOLD_SUFFIX: &str = "[gbfleet dependency hold]";
/// The prefix of the evidence note that names the commit submitted for review.
pub(super) const SUBMITTED_NOTE_PREFIX: &str = "gbfleet submitted ";
/// The prefix of the evidence note that names the commit that a judge approved.
pub(super) const SIGNED_OFF_NOTE_PREFIX: &str = "gbfleet signed off ";
const MAX_TOUCHPOINT_BYTES: usize = 1024;

pub(super) fn parse_item(project: &str, row: &Value) -> Item {
    let id = as_text(&row["id"]);
    let key = ItemKey(compute_digest(["graphban", project, id]));
    let mut item = Item::new(id.into(), key, truncate_to_line(as_text(&row["title"]), 500));
    let create_prd = |id: &str| Arc::new(Prd { id: id.into(), title: id.into(), text: String::new(), parent: None });
    item.prd = as_nonempty(&row["prd_id"]).map(create_prd);
    let paths = iter_array(&row["touchpoints"]).filter_map(as_nonempty);
    item.touches = paths.filter(|path| path.len() <= MAX_TOUCHPOINT_BYTES).map(Into::into).collect();
    item.branch = as_nonempty(&row["branch"]).map(Into::into);
    item.in_review = row["status"] == "review";
    apply_constraints(&mut item, row);
    item
}

/// Ignores a legacy dependency hold.
pub(super) fn find_blocker(row: &Value) -> Option<&str> {
    Some(as_text(&row["blocker"]).trim()).filter(|text| !text.is_empty() && !text.ends_with(LEGACY_HOLD_SUFFIX))
}

/// Sets the reach, prerequisites and hold of `item`. `row` is from a listing or from `get_item_details`, which have
/// different subsets of these fields.
pub(super) fn apply_constraints(item: &mut Item, row: &Value) {
    if row["reach"] == "deploy" || row["brief"]["reach"]["value"] == "deploy" {
        item.reach = Reach::Deploy;
    }
    let unfinished = iter_array(&row["blocked_by"]).chain(iter_array(&row["brief"]["blocked_by"]));
    item.after = unfinished.filter_map(|other| other.as_str().or(other["id"].as_str())).map(ItemId::from).collect();
    let (blocker, resolution) = (find_blocker(row), "unblock it on the server");
    if row["status"] == "blocked" || blocker.is_some() {
        let wait_tag = iter_array(&row["tags"]).map(as_text).find(|tag| tag.starts_with("wait:"));
        let detail = blocker.or(wait_tag).map_or_default(|text| format!(": {}", truncate_to_line(text, 300)));
        item.source_hold = Some(Hold::new(HoldKind::BlockedAtSource, format!("it is blocked{detail}"), resolution));
    } else if !item.after.is_empty() && !item.in_review {
        let ids = format_truncated_list(&item.after);
        let hold = Hold::new(
            HoldKind::Prerequisite,
            format!("it comes after {ids}"),
            format!("sign off and merge {ids} first"),
        );
        item.source_hold = Some(hold.with_blockers(item.after.clone()));
    } else if row["ready"] == false && as_text(&row["blocker"]).is_empty() {
        item.source_hold = Some(Hold::new(HoldKind::BlockedAtSource, "the server reports it as not ready", resolution));
    }
}

pub(super) fn parse_completed_prerequisite(row: &Value) -> CompletedPrerequisite {
    let iter_newest_evidence = || iter_array(&row["evidence"]).rev();
    // The older server stores only an entry's `detail`, so gbfleet's notes have the commit in their text.
    let noted = iter_newest_evidence().find_map(|entry| {
        let detail = as_text(&entry["detail"]);
        let note = detail.strip_prefix(SIGNED_OFF_NOTE_PREFIX).or(detail.strip_prefix(SUBMITTED_NOTE_PREFIX))?;
        note.split_once(" on").map(|(commit, branch)| (commit, branch.trim()))
    });
    let is_commit_id = |id: &&str| (7..=64).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    let (commits, branch) = match noted {
        Some((commit, branch)) => (vec![commit], branch),
        None => {
            (iter_newest_evidence().filter_map(|entry| entry["commit"].as_str()).collect(), as_text(&row["branch"]))
        }
    };
    let urls = [&row["pr"], &row["pr"]["url"]].into_iter().chain(iter_newest_evidence().map(|entry| &entry["url"]));
    CompletedPrerequisite {
        id: as_text(&row["id"]).into(),
        commits: commits.into_iter().filter(is_commit_id).map(Sha::from).collect(),
        branch: (!branch.is_empty()).then(|| branch.into()),
        pull_request_url: urls.map(as_text).find(|url| url.contains("/pull/")).map(Into::into),
    }
}
