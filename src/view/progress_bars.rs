//! Terminal progress bars: one row per worker, one bar for items and one for the budget.

use std::{collections::BTreeMap, time::Duration};

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

use super::progress_state::{Gauge, ProgressState, WorkerRow};
use crate::{
    model::{ItemId, TokenCount},
    util::text::truncate_to_line,
};

const SPINNER_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct ProgressBars {
    screen: MultiProgress,
    /// Each row's bar, and the stage whose elapsed time it shows.
    rows: BTreeMap<ItemId, (ProgressBar, String)>,
    item_bar: ProgressBar,
    budget_bar: ProgressBar,
}

fn build_style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("━╸─")
}

impl ProgressBars {
    pub fn new() -> Self {
        let screen = MultiProgress::new();
        let add_bar = |name: &'static str| {
            let style = build_style("{prefix:>8.bold} {add_bar:28.green/dim} {wide_msg}");
            screen.add(ProgressBar::new(1).with_style(style).with_prefix(name).with_finish(ProgressFinish::AndClear))
        };
        Self { item_bar: add_bar("items"), budget_bar: add_bar("budget"), screen, rows: BTreeMap::new() }
    }

    pub fn update_bars(&mut self, state: &ProgressState, line: Option<&str>) {
        if state.is_over() {
            let row_bars = self.rows.values().map(|(bar, _)| bar);
            row_bars.chain([&self.item_bar, &self.budget_bar]).for_each(ProgressBar::finish_and_clear);
            return;
        }
        for (_, (bar, _)) in
            self.rows.extract_if(.., |item, (_, stage)| state.rows().get(item).is_none_or(|row| row.stage != *stage))
        {
            bar.finish_and_clear();
            self.screen.remove(&bar);
        }
        for (item, WorkerRow { stage, activity, tokens }) in state.rows() {
            let (bar, _) = self.rows.entry(item.clone()).or_insert_with(|| {
                let style = build_style("{spinner:.cyan} {prefix:.bold} {elapsed:>4} {wide_msg}");
                let bar = ProgressBar::new_spinner()
                    .with_style(style)
                    .with_prefix(format!("{:<12} {stage:<8}", truncate_to_line(item, 12)));
                let bar = self.screen.insert_before(&self.item_bar, bar);
                bar.enable_steady_tick(SPINNER_INTERVAL);
                (bar, stage.clone())
            });
            let tokens = tokens.map_or_default(|tokens| TokenCount(tokens).to_string());
            bar.set_message(format!("{tokens:>7}  {}", truncate_to_line(activity, 200)));
        }
        set_bar(&self.item_bar, state.measure_items());
        set_bar(&self.budget_bar, state.measure_budget());
        if let Some(line) = line {
            // A closed stderr must not end a wave.
            let _ = self.screen.println(line);
        }
    }
}

fn set_bar(bar: &ProgressBar, (value, total, label): Gauge) {
    bar.set_length(total.max(1));
    bar.set_position(value);
    bar.set_message(label);
}
