//! The dashboard's state, key bindings and layout. `cli` owns the terminal.

use ratatui::{
    Frame,
    crossterm::event::{KeyCode, KeyEvent, KeyModifiers},
    layout::{Constraint, Layout, Rect},
    text::Text,
};

use super::{format::format_local_time, status::WaveStatus, styled_line::StyledLine};
use crate::model::ItemId;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum DashboardScreen {
    #[default]
    Wave,
    History(ItemId),
    Log(ItemId),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DashboardAction {
    Quit,
    /// Run this gbfleet subcommand on the item.
    Run(&'static str, ItemId),
}

#[derive(Debug, Default)]
pub struct Dashboard {
    screen: DashboardScreen,
    is_color_enabled: bool,
    /// The error of the last refresh, if it failed.
    refresh_error: Option<String>,
    /// Replaces the key legend until the next key press.
    message: Option<String>,
    selected_item: Option<ItemId>,
    /// Until the first key press, the selection follows the top item.
    has_user_selection: bool,
    /// The items on the wave screen, in display order.
    visible_items: Vec<ItemId>,
    /// The number of rows that a history or log is scrolled back from its end.
    scrollback: usize,
    page_height: usize,
    /// The item whose stop awaits confirmation.
    pending_stop: Option<ItemId>,
}

impl Dashboard {
    pub fn new(is_color_enabled: bool) -> Self {
        Self { is_color_enabled, ..Self::default() }
    }

    pub fn screen(&self) -> &DashboardScreen {
        &self.screen
    }

    pub fn set_refresh_error(&mut self, message: Option<String>) {
        self.refresh_error = message;
    }

    pub fn show_message(&mut self, message: String) {
        (self.message, self.pending_stop) = (Some(message), None);
    }

    pub fn handle_key(&mut self, key: KeyEvent) -> Option<DashboardAction> {
        (self.message, self.has_user_selection) = (None, true);
        let code = match (key.code, key.modifiers.contains(KeyModifiers::CONTROL)) {
            (KeyCode::Char('c'), true) => return Some(DashboardAction::Quit),
            // Raw mode reports a line feed as Ctrl-J.
            (KeyCode::Char('j'), true) => KeyCode::Enter,
            (KeyCode::Char(_), true) => KeyCode::Null,
            (code, _) => code,
        };
        if let Some(item) = self.pending_stop.take() {
            return (code == KeyCode::Char('y')).then_some(DashboardAction::Run("stop", item));
        }
        let page = self.page_height as isize;
        match (code, self.selected_item.clone()) {
            (KeyCode::Char('q'), _) => return Some(DashboardAction::Quit),
            (KeyCode::Up | KeyCode::Char('k'), _) => self.scroll_rows(-1),
            (KeyCode::Down | KeyCode::Char('j'), _) => self.scroll_rows(1),
            (KeyCode::PageUp, _) => self.scroll_rows(-page),
            (KeyCode::PageDown, _) => self.scroll_rows(page),
            (KeyCode::Esc | KeyCode::Backspace | KeyCode::Left, _) => self.screen = DashboardScreen::Wave,
            (KeyCode::Enter | KeyCode::Right, Some(item)) => {
                (self.screen, self.scrollback) = (DashboardScreen::History(item), 0)
            }
            (KeyCode::Char('l'), Some(item)) => (self.screen, self.scrollback) = (DashboardScreen::Log(item), 0),
            (KeyCode::Char('r'), Some(item)) => return Some(DashboardAction::Run("retry", item)),
            (KeyCode::Char('s'), Some(item)) => {
                self.message = Some(format!("Stop {item}? y stops it, and any other key does not"));
                self.pending_stop = Some(item);
            }
            _ => {}
        }
        None
    }

    fn scroll_rows(&mut self, delta: isize) {
        if self.screen == DashboardScreen::Wave {
            let index =
                self.visible_items.iter().position(|item| Some(item) == self.selected_item.as_ref()).unwrap_or(0);
            self.selected_item =
                self.visible_items.get(index.saturating_add_signed(delta)).or(self.visible_items.last()).cloned();
        } else {
            self.scrollback = self.scrollback.saturating_add_signed(-delta);
        }
    }

    /// `detail_lines` is the content of the history or log screen.
    pub fn draw_frame(&mut self, frame: &mut Frame<'_>, status: &WaveStatus, detail_lines: &[StyledLine]) {
        let (header, legend) = match &self.screen {
            DashboardScreen::Wave => (status.render_heading(), "↑↓ choose  enter open  l log  r retry  s stop  q quit"),
            DashboardScreen::History(item) => {
                (render_title(status, item, "thread"), "↑↓ scroll  esc back  l log  r retry  s stop  q quit")
            }
            DashboardScreen::Log(item) => {
                (render_title(status, item, "log"), "↑↓ scroll  esc back  enter thread  r retry  s stop  q quit")
            }
        };
        let header_height = Constraint::Length(header.len() as u16);
        let [header_area, body_area, footer_area] =
            Layout::vertical([header_height, Constraint::Fill(1), Constraint::Length(1)]).areas(frame.area());
        self.page_height = body_area.height.into();
        let body = match self.screen {
            DashboardScreen::Wave => self.render_wave(status),
            _ => self.render_tail(detail_lines, body_area.width.into()),
        };
        let message = self.message.as_ref().or(self.refresh_error.as_ref());
        let footer = message.map_or(StyledLine::faint(legend), StyledLine::alert);
        self.draw_lines(frame, &header, header_area);
        self.draw_lines(frame, &body, body_area);
        self.draw_lines(frame, &[footer], footer_area);
    }

    fn draw_lines(&self, frame: &mut Frame<'_>, lines: &[StyledLine], area: Rect) {
        let visible_lines = lines.iter().take(area.height.into());
        let text =
            Text::from_iter(visible_lines.map(|line| line.to_ratatui_line(area.width.into(), self.is_color_enabled)));
        frame.render_widget(text, area);
    }

    fn render_wave(&mut self, status: &WaveStatus) -> Vec<StyledLine> {
        let all_lines = status.render_sections(usize::MAX);
        self.visible_items = all_lines.iter().filter_map(|line| line.item().cloned()).collect();
        self.visible_items.dedup();
        let selection =
            self.selected_item.take().filter(|item| self.has_user_selection && self.visible_items.contains(item));
        self.selected_item = selection.or(self.visible_items.first().cloned());
        let find_selection = |lines: &[StyledLine]| {
            lines.iter().position(|line| line.item().is_some() && line.item() == self.selected_item.as_ref())
        };
        // Truncate each category so that all categories fit, unless that would hide the selection.
        let row_limits = Vec::from_iter(1..self.page_height);
        let max_rows = row_limits.partition_point(|&limit| status.render_sections(limit).len() <= self.page_height);
        let mut lines = status.render_sections(max_rows.max(1));
        if find_selection(&lines).is_none() {
            lines = all_lines;
        }
        let selected_index = find_selection(&lines);
        selected_index.into_iter().for_each(|index| lines[index] = lines[index].with_cursor());
        if let count @ 1.. = self.page_height.saturating_sub(lines.len() + 2).min(status.recent.len()) {
            lines.extend([StyledLine::blank(), StyledLine::heading("Lately")]);
            for entry in &status.recent[status.recent.len() - count..] {
                lines.push(StyledLine::faint(format!("  {} {}", format_local_time(entry.at, "%H:%M:%S"), entry.text)));
            }
        }
        let first_index = selected_index
            .unwrap_or(0)
            .saturating_sub(self.page_height / 2)
            .min(lines.len().saturating_sub(self.page_height));
        lines.split_off(first_index)
    }

    fn render_tail(&mut self, lines: &[StyledLine], width: usize) -> Vec<StyledLine> {
        let reversed_rows = lines.iter().rev().flat_map(|line| line.wrap_text(width).into_iter().rev());
        let mut rows: Vec<StyledLine> = reversed_rows.take(self.scrollback + self.page_height).collect();
        self.scrollback = rows.len().saturating_sub(self.page_height);
        rows.reverse();
        rows
    }
}

fn render_title(status: &WaveStatus, item: &ItemId, screen_name: &str) -> Vec<StyledLine> {
    vec![StyledLine::heading(format!("{item}'s {screen_name}  ·  {}", status.format_headline())), StyledLine::blank()]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_dashboard() -> Dashboard {
        Dashboard { selected_item: Some("A1".into()), ..Dashboard::default() }
    }

    #[test]
    fn stop_requires_confirmation() {
        let mut dashboard = create_dashboard();
        let actions = ['s', 'n', 'y', 's', 'y'].map(|letter| dashboard.handle_key(KeyCode::Char(letter).into()));
        assert_eq!(actions, [None, None, None, None, Some(DashboardAction::Run("stop", "A1".into()))]);
    }

    #[test]
    fn control_keys_do_not_act_as_letters() {
        let mut dashboard = create_dashboard();
        let actions = ['r', 'q', 'c']
            .map(|letter| dashboard.handle_key(KeyEvent::new(KeyCode::Char(letter), KeyModifiers::CONTROL)));
        assert_eq!(actions, [None, None, Some(DashboardAction::Quit)]);
    }
}
