//! Formatting and parsing gbfleet's commit messages. The trailers are a stored format: a fresh clone has no other state.

use crate::{
    model::{Item, ItemFingerprint, ItemId, ItemKey, Landing, Sha, Verdict, VerifyResult, to_wire_name},
    repo::git::Commit,
    util::text::truncate_to_line,
};

const KEY_TRAILER: &str = "Gbfleet-Key";
const ITEM_TRAILER: &str = "Gbfleet-Item";
const TEXT_TRAILER: &str = "Gbfleet-Text";
const SECTION_TRAILER: &str = "Gbfleet-Section";
const BACKLOG_TRAILER: &str = "Gbfleet-Backlog";
const BASE_TRAILER: &str = "Gbfleet-Base";
const BASE_POSITION_TRAILER: &str = "Gbfleet-Base-Position";
const OUTCOME_TRAILER: &str = "Gbfleet-Outcome";
const WORK_TRAILER: &str = "Gbfleet-Work";
/// Not `Gbfleet-Item`, which scripts may interpret as "landed".
const WORK_ITEM_TRAILER: &str = "Gbfleet-Work-Item";
const FROM_TRAILER: &str = "Gbfleet-From";
const REPLACES_TRAILER: &str = "Gbfleet-Replaces";
const CHECKOUT_TRAILER: &str = "Gbfleet-Checkout";
const ABSORBED_TRAILER: &str = "Gbfleet-Absorbed";

/// The state of the base when a wave last merged it. Each landing stores it.
#[derive(Clone, Debug)]
pub(in crate::repo) struct BasePosition {
    pub commit: Sha,
    /// A digest of the newest entry of the base's reflog, or empty. Timestamps are too coarse to order entries.
    pub reflog_cursor: String,
}

/// One line, so that no title can add a trailer.
pub(in crate::repo) fn format_subject(item: &Item) -> String {
    truncate_to_line(&item.title, 120)
}

/// It identifies the item, because a forge's squash may keep nothing else.
pub fn format_pull_request_title(item: &Item) -> String {
    truncate_to_line(&format!("{} {}", item.id, item.title), 200)
}

pub(in crate::repo) fn format_landing_message(item: &Item, base: &str, landing: &Landing) -> String {
    let mut outcome = format!("verify={} review={}", to_wire_name(landing.verify), to_wire_name(landing.verdict));
    let flags = [(landing.unchanged, " unchanged"), (!landing.ticked, " unticked"), (landing.sensitive, " sensitive")];
    outcome.extend(flags.into_iter().filter_map(|(is_set, flag)| is_set.then_some(flag)));
    let fingerprint = ItemFingerprint::from_serialized(landing.text_digest.as_deref().unwrap_or_default());
    let origin = item.backlog_origin.as_deref().filter(|origin| !origin.contains(char::is_control)).unwrap_or_default();
    let optional =
        [(TEXT_TRAILER, fingerprint.text), (SECTION_TRAILER, fingerprint.section), (BACKLOG_TRAILER, origin)];
    let optional = optional.into_iter().filter(|(_, value)| !value.is_empty());
    let optional: String = optional.map(|(name, value)| format!("{name}: {value}\n")).collect();
    let (subject, id, key) = (format_subject(item), truncate_to_line(&item.id, 100), &item.key);
    let identity = format!("{ITEM_TRAILER}: {id}\n{KEY_TRAILER}: {key}\n");
    format!("{subject}\n\n{identity}{optional}{BASE_TRAILER}: {base}\n{OUTCOME_TRAILER}: {outcome}\n")
}

/// Returns a landing's `message` with `position` as its only base position.
pub(in crate::repo) fn set_base_position(message: &str, position: &BasePosition) -> String {
    let lines = message.trim_end().lines().enumerate();
    let lines = lines.filter(|(index, line)| *index == 0 || !line.starts_with(BASE_POSITION_TRAILER));
    let message: String = lines.flat_map(|(_, line)| [line, "\n"]).collect();
    let value = format!("{} {}", position.commit, position.reflog_cursor);
    format!("{message}{BASE_POSITION_TRAILER}: {}\n", value.trim_end())
}

pub(in crate::repo) fn format_work_message(
    subject: &str,
    id: &ItemId,
    wave: &str,
    key: &ItemKey,
    base_commit: &Sha,
) -> String {
    let (id, trailers) = (truncate_to_line(id, 100), format_work_trailers(wave, key, base_commit));
    format!(
        "WIP: {subject}\n\nSaved by gbfleet. It is not checked or reviewed.\n\n{WORK_ITEM_TRAILER}: {id}\n{trailers}"
    )
}

pub(in crate::repo) fn format_work_trailers(wave: &str, key: &ItemKey, base_commit: &Sha) -> String {
    format!("{WORK_TRAILER}: {wave} {key}\n{FROM_TRAILER}: {base_commit}\n")
}

/// `commit` is the local commit whose content a pushed one has.
pub(in crate::repo) fn format_replaces_trailer(commit: &Sha) -> String {
    format!("{REPLACES_TRAILER}: {commit}\n")
}

/// `name` identifies the clone that pushes a checkpoint.
pub(in crate::repo) fn format_checkout_trailer(name: &str) -> String {
    format!("{CHECKOUT_TRAILER}: {name}\n")
}

pub(in crate::repo) fn format_fence_message(base: &str) -> String {
    format!("Refuse a lost supervisor's push\n\nIt changes nothing.\n\n{BASE_TRAILER}: {base}\n")
}

/// `absorbed` is a commit of `branch` whose content `base` has by squash or rebase.
pub(in crate::repo) fn format_base_merge_message(base: &str, branch: &str, absorbed: Option<&Sha>) -> String {
    let absorbed = absorbed.map_or_default(|commit| format!("{ABSORBED_TRAILER}: {commit}\n"));
    format!("Merge {base} into {branch}\n\n{BASE_TRAILER}: {base}\n{absorbed}")
}

/// For the edits that a replay of single-parent commits omits.
pub(in crate::repo) fn format_replay_remainder(base: &str, branch: &str) -> String {
    format!(
        "Adapt {branch} to the rewritten {base}\n\nIt has the edits of earlier merge commits and of conflict repairs.\n"
    )
}

impl Commit {
    /// Lines that a squash merge quotes are indented, and do not match.
    fn get_trailer(&self, name: &str) -> Option<&str> {
        let values = self.message.lines().skip(1).filter_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
        values.last().map(str::trim)
    }

    pub fn get_landing(&self) -> Option<(ItemKey, Landing)> {
        Some((self.get_trailer(KEY_TRAILER)?.into(), self.parse_landing(|name| self.get_trailer(name))))
    }

    /// Its own landing, or those that it quotes as a squash does.
    pub fn list_landings(&self) -> impl Iterator<Item = (ItemKey, Landing)> {
        self.message.split(KEY_TRAILER).skip(1).filter_map(move |block| {
            let find_value =
                |name: &str| block.lines().find_map(|line| line.trim().strip_prefix(name)?.strip_prefix(": "));
            Some((block.split_whitespace().nth(1)?.into(), self.parse_landing(find_value)))
        })
    }

    /// The keys of `list_landings`.
    pub fn list_named_keys(&self) -> impl Iterator<Item = ItemKey> {
        self.message.split(KEY_TRAILER).skip(1).filter_map(|block| block.split_whitespace().nth(1)).map(Into::into)
    }

    fn parse_landing<'a>(&self, find_value: impl Fn(&str) -> Option<&'a str>) -> Landing {
        let outcome = find_value(OUTCOME_TRAILER).unwrap_or_default();
        let has_flag = |flag: &str| outcome.split(' ').any(|word| word == flag);
        let has_verdict = |verdict: &Verdict| has_flag(&format!("review={}", to_wire_name(verdict)));
        let section = find_value(SECTION_TRAILER).unwrap_or_default();
        Landing {
            commit: self.id.clone(),
            unchanged: has_flag("unchanged"),
            verify: if has_flag("verify=passed") { VerifyResult::Passed } else { VerifyResult::None },
            verdict: [Verdict::Approved, Verdict::Skipped].into_iter().find(has_verdict).unwrap_or(Verdict::Unjudged),
            sensitive: has_flag("sensitive"),
            ticked: !has_flag("unticked"),
            text_digest: find_value(TEXT_TRAILER).map(|text| ItemFingerprint { text, section }.to_serialized()),
        }
    }

    /// Whether it was created for a wave's branch. A commit that is proposed on an item's branch also has a landing.
    pub fn is_wave_landing(&self) -> bool {
        self.get_trailer(KEY_TRAILER).is_some() && self.get_trailer(WORK_TRAILER).is_none()
    }

    pub fn get_base_position(&self) -> Option<BasePosition> {
        let value = self.get_trailer(BASE_POSITION_TRAILER)?;
        let (commit, reflog_cursor) = value.split_once(' ').unwrap_or((value, ""));
        Some(BasePosition { commit: commit.into(), reflog_cursor: reflog_cursor.into() })
    }

    pub fn get_backlog_origin(&self) -> Option<&str> {
        self.get_trailer(BACKLOG_TRAILER)
    }

    /// If it is an item's work in `wave`: the item's key, and the commit that the work is based on.
    pub fn get_work_origin(&self, wave: &str) -> Option<(ItemKey, Sha)> {
        let (_, key) = self.get_trailer(WORK_TRAILER)?.split_once(' ').filter(|(name, _)| *name == wave)?;
        Some((key.into(), self.get_trailer(FROM_TRAILER)?.into()))
    }

    /// The item whose landing or work it is. `None` for a user's commit or a merge of the base.
    pub fn get_item_key(&self) -> Option<ItemKey> {
        let get_work_key = || Some(self.get_trailer(WORK_TRAILER)?.split_once(' ')?.1);
        self.get_trailer(KEY_TRAILER).or_else(get_work_key).map(Into::into)
    }

    /// The commit ids in the message that `git revert` writes.
    pub fn list_reverted_ids(&self) -> impl Iterator<Item = &str> {
        let suffixes = self.message.split("This reverts commit ").skip(1);
        suffixes.filter_map(|suffix| suffix.split(|c: char| !c.is_ascii_hexdigit()).next()).filter(|id| id.len() >= 7)
    }

    pub fn get_item_id(&self) -> Option<&str> {
        self.get_trailer(ITEM_TRAILER).or_else(|| self.get_trailer(WORK_ITEM_TRAILER))
    }

    pub fn get_replaced_commit(&self) -> Option<Sha> {
        self.get_trailer(REPLACES_TRAILER).map(Into::into)
    }

    pub fn get_checkout_name(&self) -> Option<&str> {
        self.get_trailer(CHECKOUT_TRAILER)
    }

    pub fn get_base_name(&self) -> Option<&str> {
        self.get_trailer(BASE_TRAILER)
    }

    pub fn get_absorbed_commit(&self) -> Option<Sha> {
        self.get_trailer(ABSORBED_TRAILER).map(Into::into)
    }
}
