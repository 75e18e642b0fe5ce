//! The timeline and spend charts. Positions are percentages, so that the charts fit any width.

use maud::{Html, html};

use super::links::format_link;
use crate::{
    model::{TokenCount, UsageTotals},
    util::text::pluralize,
    view::{
        format::{format_local_time, format_seconds, format_usage},
        timeline::{Timeline, TimelineSpan},
        wave_report::WaveReportView,
    },
};

const STEPS: [&str; 5] = ["build", "verify", "review", "repair", "rule"];
const MAX_PATH_ITEMS: usize = 12;
/// Above this span count, most spans are too narrow for borders.
const DENSE_SPAN_THRESHOLD: usize = 150;

fn compute_percentage(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { 100.0 * part / whole } else { 0.0 }
}

fn render_axis(timeline: &Timeline) -> Html {
    let format_tick = |quarter: i32| format_seconds(timeline.seconds * f64::from(quarter) / 4.0);
    html! { div.axis { @for quarter in 0..=4 { span { (format_tick(quarter)) } } } }
}

/// Each of `rows` is a name, a value and the value's label.
fn render_bars(rows: &[(String, f64, String)]) -> Html {
    let max_value = rows.iter().map(|row| row.1).fold(0.0, f64::max);
    html! {
        div.bars {
            @for (name, value, label) in rows {
                span { (name) }
                div { i style=(format!("width:{:.1}%", compute_percentage(*value, max_value))) {} }
                span.faint { (label) }
            }
        }
    }
}

fn render_span(span: &TimelineSpan, total_seconds: f64) -> Html {
    let (name, duration) = (span.item.as_deref().unwrap_or("base"), span.end - span.start);
    let title =
        format!("{name}: {}, {}{}", span.step, format_seconds(duration), if span.has_failed { ", failed" } else { "" });
    let css = format!(
        "left:{:.3}%;width:{:.3}%",
        compute_percentage(span.start, total_seconds),
        compute_percentage(duration, total_seconds)
    );
    html! {
        a.(span.step).failed[span.has_failed].critical[span.is_critical]
            href=[span.item.as_ref().map(format_link)] title=(title) style=(css) tabindex="-1" {
            @if compute_percentage(duration, total_seconds) > 1.5 + 0.7 * name.len() as f64 { span { (name) } }
        }
    }
}

pub(super) fn render_timeline(report: &WaveReportView) -> Html {
    let (timeline, path) = (&report.timeline, report.timeline.list_critical_path());
    let idle: Vec<_> = report
        .list_idle_causes()
        .into_iter()
        .map(|(reason, seconds)| (reason, seconds, format_seconds(seconds)))
        .collect();
    html! {
        @if let Some((_, started_at)) = timeline.runs.first() {
            h2 { "Timeline" }
            p.legend {
                @for step in STEPS.iter().filter(|step| timeline.spans.iter().any(|span| span.step == **step)) {
                    span { i.(step) {} (step) }
                }
                span { i.failed {} "failed or parked" }
                span { i.critical {} "critical path" }
            }
            div.lanes.dense[timeline.spans.len() > DENSE_SPAN_THRESHOLD] {
                @for lane in 0..timeline.lanes {
                    div.lane {
                        @for span in timeline.spans.iter().filter(|span| span.lane == lane) {
                            (render_span(span, timeline.seconds))
                        }
                    }
                }
                @for (start, _) in &timeline.runs[1..] {
                    hr style=(format!("left:{:.3}%", compute_percentage(*start, timeline.seconds)));
                }
            }
            (render_axis(timeline))
            p.faint {
                "One row per worker, from " (format_local_time(*started_at, "%a %H:%M")) "."
                @if timeline.runs.len() > 1 { " A dashed line starts a new run; the time between runs is omitted." }
            }
            p {
                "Critical path: "
                @for (index, id) in path.iter().take(MAX_PATH_ITEMS).enumerate() {
                    @if index > 0 { " → " }
                    a href=(format_link(id)) { (id) }
                }
                @if path.len() > MAX_PATH_ITEMS { " and " (path.len() - MAX_PATH_ITEMS) " more" }
            }
            @if !idle.is_empty() { h3 { "Why workers were idle" } (render_bars(&idle)) }
        }
    }
}

pub(super) fn render_spend(timeline: &Timeline) -> Html {
    let build_row = |(provider, usage): (&String, &UsageTotals)| {
        let label = format!("{}: {}", pluralize(usage.jobs, "job"), format_usage(usage));
        (provider.clone(), usage.tokens.unwrap_or(0) as f64, label)
    };
    let providers: Vec<_> = timeline.by_provider.iter().map(build_row).collect();
    let format_path = |total: u64| -> String {
        let format_step = |&(seconds, tokens): &(f64, u64)| {
            let y = 100.0 - compute_percentage(tokens as f64, total as f64);
            format!("H{:.2}V{y:.2}", compute_percentage(seconds, timeline.seconds))
        };
        format!("M0 100{}H100", timeline.spend_over_time.iter().map(format_step).collect::<String>())
    };
    html! {
        @if !providers.is_empty() {
            h2 { "Spend" }
            @if let Some(total) = timeline.spend.tokens {
                div.chart {
                    span.faint { (TokenCount(total)) " tokens" }
                    svg viewBox="0 0 100 100" preserveAspectRatio="none" role="img" aria-label="Tokens over time" {
                        path.area d={ (format_path(total)) "V100Z" } {}
                        path.line d=(format_path(total)) {}
                    }
                }
                (render_axis(timeline))
            }
            h3 { "By provider" }
            (render_bars(&providers))
        }
    }
}
