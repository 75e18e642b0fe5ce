//! A sanitized line of terminal output, with its style.

use std::borrow::Cow;

use ratatui::{style::Style, text::Line};

use crate::{model::ItemId, util::text::sanitize_text};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LineStyle {
    Plain,
    Heading,
    Faint,
    Good,
    Alert,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StyledLine {
    text: String,
    style: LineStyle,
    /// The item that the dashboard selects with this line.
    item: Option<ItemId>,
}

impl StyledLine {
    pub fn new(style: LineStyle, text: impl AsRef<str>) -> Self {
        Self { text: sanitize_text(text.as_ref()).replace('\t', "    ").replace('\n', " "), style, item: None }
    }

    pub fn blank() -> Self {
        Self::plain("")
    }

    pub fn plain(text: impl AsRef<str>) -> Self {
        Self::new(LineStyle::Plain, text)
    }

    pub fn heading(text: impl AsRef<str>) -> Self {
        Self::new(LineStyle::Heading, text)
    }

    pub fn faint(text: impl AsRef<str>) -> Self {
        Self::new(LineStyle::Faint, text)
    }

    pub fn alert(text: impl AsRef<str>) -> Self {
        Self::new(LineStyle::Alert, text)
    }

    pub(super) fn item(&self) -> Option<&ItemId> {
        self.item.as_ref()
    }

    /// One line for each line of `text`, prefixed with `indent`.
    pub fn split_block<'a>(style: LineStyle, indent: &'a str, text: &'a str) -> impl Iterator<Item = Self> + 'a {
        text.trim_end().lines().map(move |line| Self::new(style, format!("{indent}{line}")))
    }

    pub fn with_item(self, item: &ItemId) -> Self {
        Self { item: Some(item.clone()), ..self }
    }

    pub(super) fn with_cursor(&self) -> Self {
        Self { text: format!(">{}", self.text.strip_prefix(' ').unwrap_or(&self.text)), ..self.clone() }
    }

    /// Wraps at `width` columns, with a hanging indent.
    pub(super) fn wrap_text(&self, width: usize) -> Vec<Self> {
        let indent = " ".repeat((self.text.len() - self.text.trim_start().len() + 2).min(width / 2));
        let (mut rows, mut rest) = (Vec::new(), self.text.clone());
        loop {
            let fit_length = console::truncate_str(&rest, width, "").len();
            if fit_length == rest.len() || fit_length <= indent.len() {
                rows.push(Self { text: rest, ..self.clone() });
                return rows;
            }
            let break_offset =
                rest[..fit_length].rfind(' ').filter(|&space| space > fit_length / 2).unwrap_or(fit_length);
            rows.push(Self { text: rest[..break_offset].to_owned(), ..self.clone() });
            rest = format!("{indent}{}", rest[break_offset..].trim_start());
        }
    }

    fn truncate_text(&self, width: usize) -> Cow<'_, str> {
        let is_long = console::measure_text_width(&self.text) > width;
        if is_long { console::truncate_str(&self.text, width, "…") } else { self.text.as_str().into() }
    }

    pub(super) fn to_ratatui_line(&self, width: usize, is_color_enabled: bool) -> Line<'_> {
        let style = match self.style {
            LineStyle::Heading if is_color_enabled => Style::new().bold(),
            LineStyle::Faint if is_color_enabled => Style::new().dim(),
            LineStyle::Good if is_color_enabled => Style::new().green(),
            LineStyle::Alert if is_color_enabled => Style::new().yellow(),
            _ => Style::new(),
        };
        ratatui::text::Span::styled(self.truncate_text(width), style).into()
    }

    /// The line truncated to `width` columns, with ANSI styling if `is_color_enabled`.
    pub fn format_for_terminal(&self, width: usize, is_color_enabled: bool) -> String {
        let text = self.truncate_text(width);
        let style = console::style(text.trim_end()).force_styling(is_color_enabled);
        match self.style {
            LineStyle::Plain => style,
            LineStyle::Heading => style.bold(),
            LineStyle::Faint => style.dim(),
            LineStyle::Good => style.green(),
            LineStyle::Alert => style.yellow(),
        }
        .to_string()
    }
}
