//! The page's structure and text sections.

use maud::{DOCTYPE, Html, html};

use super::{
    charts, graph,
    links::{format_anchor, format_link},
};
use crate::{
    model::{StatusCategory, TokenCount, to_wire_name},
    util::text::{pluralize, sanitize_text, truncate_middle},
    view::{
        format::{CATEGORIES, format_checks, format_local_time, format_seconds},
        item_history::ItemHistory,
        wave_report::WaveReportView,
    },
};

const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";
/// A longer list starts collapsed.
const MAX_EXPANDED_ITEMS: usize = 12;

impl WaveReportView {
    pub fn to_html(&self) -> String {
        let status = &self.status;
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content=(CONTENT_SECURITY_POLICY);
                    link rel="icon" href="data:,";
                    title { "gbfleet: " (status.wave) }
                    style { (Html::from_already_escaped_const(include_str!("style.css"))) }
                }
                body {
                    p.faint { "gbfleet report, " (format_local_time(status.at, "%a %-d %b %Y %H:%M %Z")) }
                    h1 { (status.format_headline()) }
                    @if let Some(detail) = status.format_detail() { p { (detail) } }
                    (self.render_figures())
                    (self.render_required_actions())
                    (charts::render_timeline(self))
                    (graph::render_dependencies(self))
                    (charts::render_spend(&self.timeline))
                    (self.render_items())
                }
            }
        };
        sanitize_text(&page.into_string())
    }

    fn render_figures(&self) -> Html {
        let (status, timeline) = (&self.status, &self.timeline);
        let waiting = status.count_items(StatusCategory::NeedsUserAction) + status.count_items(StatusCategory::ToMerge);
        let budget = status.summary.budget.map(|budget| format!("; a run's budget is {}", TokenCount(budget)));
        html! {
            div.figures {
                div.done { b { (status.format_done_count()) } "done" (status.format_destination()) }
                div.needs_you[waiting > 0] { b { (waiting) } "waiting for a person" }
                div {
                    b { (timeline.spend.tokens.map_or("unknown".into(), |tokens| TokenCount(tokens).to_string())) }
                    "tokens" (budget.unwrap_or_default())
                    @if let count @ 1.. = timeline.spend.unreported {
                        "; " (pluralize(count, "job")) " reported no usage"
                    }
                }
                div {
                    b { (format_seconds(timeline.seconds)) }
                    (pluralize(timeline.spend.jobs, "job")) " in " (pluralize(timeline.runs.len(), "run"))
                }
            }
        }
    }

    fn render_required_actions(&self) -> Html {
        let summary = &self.status.summary;
        let waiting = self
            .filter_by_category(StatusCategory::NeedsUserAction)
            .chain(self.filter_by_category(StatusCategory::ToMerge));
        let cards: Vec<Html> = waiting
            .filter_map(|(_, item)| Some((item, item.hold.as_ref()?)))
            .map(|(item, hold)| {
                html! {
                    div.card.(to_wire_name(item.category)) {
                        a href=(format_link(&item.id)) { b { (item.id) } } " " (item.title)
                        p.said { (truncate_middle(&hold.reason, 600)) }
                        p.faint { "Resolution: " code { (hold.resolution) } }
                    }
                }
            })
            .collect();
        let (first, rest) = cards.split_at(cards.len().min(MAX_EXPANDED_ITEMS / 2));
        let unmerged = summary.landed_on.as_ref().filter(|_| summary.merged_into.is_none());
        html! {
            h2 { "Needs you" }
            @for card in first { (card) }
            @if !rest.is_empty() { details { summary { (rest.len()) " more" } @for card in rest { (card) } } }
            @for (account_key, health) in &summary.providers {
                div.card.needs_you { b { (account_key) } " " (health.describe_state(account_key)) }
            }
            @for pull_request in &summary.pull_requests {
                div.card.to_merge {
                    // The URL comes from the forge, so its scheme is checked.
                    a href=[pull_request.url.starts_with("http").then_some(&pull_request.url)] { (pull_request.url) }
                    p.faint { (pull_request.branch) ": " (format_checks(pull_request)) }
                }
            }
            @if let Some(branch) = unmerged {
                div.card.to_merge {
                    "Landed work is on " code { (branch) } ", to be merged into " code { (summary.base) } "."
                }
            } @else if cards.is_empty() && summary.providers.is_empty() && summary.pull_requests.is_empty() {
                p.faint { "No item waits for a person." }
            }
        }
    }

    fn render_items(&self) -> Html {
        let render_section = |title: &str, class: String, histories: Vec<&ItemHistory>| {
            html! {
                @if !histories.is_empty() {
                    details.group.(class) open[histories.len() <= MAX_EXPANDED_ITEMS] {
                        summary { (title) " (" (histories.len()) ")" }
                        @for history in histories { (render_item_history(history)) }
                    }
                }
            }
        };
        html! {
            h2 { "Items" }
            @for category in CATEGORIES {
                @let histories = self.filter_by_category(category).map(|(history, _)| history).collect();
                (render_section(category.get_title(), to_wire_name(category), histories))
            }
            @let earlier = self.items.iter().filter(|history| history.snapshot.is_none()).collect();
            (render_section("From earlier runs", String::new(), earlier))
        }
    }
}

fn render_item_history(history: &ItemHistory) -> Html {
    let hold = history.snapshot.as_ref().and_then(|item| item.hold.as_ref());
    html! {
        details.item {
            summary {
                b { (history.id) } " " (history.title)
                @if let Some(tokens) = history.spend.tokens { span.faint { (TokenCount(tokens)) } }
            }
            div id=(format_anchor(&history.id)) {
                p { (history.list_facts().join(" · ")) }
                @if let Some(hold) = hold { p.said { (hold.reason) } p.faint { "Resolution: " (hold.resolution) } }
                ol {
                    @for entry in &history.entries {
                        li {
                            time.faint { (format_local_time(entry.at, "%a %H:%M:%S")) } " " (entry.text)
                            @if let Some(body) = &entry.body { pre { (body) } }
                        }
                    }
                }
            }
        }
    }
}
