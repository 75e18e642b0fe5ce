//! Writes text, JSON and errors to stdout and stderr.

use std::io::{IsTerminal, Write};

use super::blocked_output;
use crate::{
    model::{Error, Variables},
    util::text::sanitize_text,
    view::STDERR_QUEUE,
};

/// Ignores a closed pipe, such as that of `| head`.
pub(super) fn write_stdout(text: &str) {
    blocked_output::order_stdout_after_stderr();
    let _ = std::io::stdout().write_all(text.as_bytes());
}

/// Returns when `text` is written, or is queued behind a blocked stderr.
pub(super) fn write_stderr(text: &str) {
    let text = text.to_owned();
    STDERR_QUEUE.submit_write(move || _ = std::io::stderr().write_all(text.as_bytes()));
    STDERR_QUEUE.flush_unless_blocked();
}

/// Writes `text` and a newline to stdout, with control characters replaced.
pub(super) fn print_line(text: &str) {
    write_stdout(&(sanitize_text(text) + "\n"));
}

/// Writes `text` and a newline to stderr, with control characters replaced.
pub(super) fn print_notice(text: &str) {
    write_stderr(&(sanitize_text(text) + "\n"));
}

pub(super) fn print_error(error: &Error) {
    let help = error.hint.as_ref().map_or_default(|hint| format!("\n  help: {hint}"));
    print_notice(&format!("error: {}{help}", error.message));
}

pub(super) fn print_json(value: &impl serde::Serialize) {
    write_stdout(&format_json_line(value));
}

/// Also escapes the terminal control characters that JSON allows unescaped.
pub(super) fn format_json_line(value: &impl serde::Serialize) -> String {
    let mut line = String::new();
    for c in serde_json::to_string(value).unwrap_or_default().chars() {
        if c.is_control() { line += &format!("\\u{:04x}", u32::from(c)) } else { line.push(c) }
    }
    line + "\n"
}

/// A wave's report is JSON with `--json`, and whenever stdout is not a terminal.
pub(super) fn should_print_json(has_json_flag: bool) -> bool {
    has_json_flag || !std::io::stdout().is_terminal()
}

pub(super) fn is_color_enabled(variables: &Variables) -> bool {
    std::io::stdout().is_terminal()
        && variables.get("NO_COLOR").is_none_or(String::is_empty)
        && variables.get("TERM").is_some_and(|name| name != "dumb")
}
