//! The syntax of list bullets and checkboxes.

/// A `]` followed by one of these is a Markdown link.
pub(super) const LINK_OPENERS: [char; 2] = ['(', '['];

pub(super) fn strip_bullet(line: &str) -> Option<&str> {
    let unnumbered = line.trim_start_matches(|c: char| c.is_ascii_digit());
    match unnumbered.len() < line.len() {
        true => unnumbered.strip_prefix(['.', ')']),
        false => line.strip_prefix(['-', '*', '+']),
    }
}

/// The offset and character of the checkbox's mark in `line`, which starts with a bullet.
pub(super) fn find_checkbox(line: &str) -> Option<(usize, char)> {
    let inside = strip_bullet(line)?.trim_start().strip_prefix('[')?;
    let mark = inside.chars().next()?;
    let title = inside[mark.len_utf8()..].strip_prefix(']')?;
    // `[x](url)` is a link, and `[P]` or `[1]` is a label.
    let is_checkbox = mark == ' '
        || ((mark == 'X' || mark.is_lowercase() || !mark.is_alphanumeric()) && !title.starts_with(LINK_OPENERS));
    is_checkbox.then_some((line.len() - inside.len(), mark))
}

/// Whether `line` looks like a task, even if it is not a well-formed list item.
pub(super) fn resembles_task(line: &str) -> bool {
    let line = line.trim_start();
    let bulleted = strip_bullet(line).or_else(|| line.strip_prefix(['•', '–', '—']));
    let inside = bulleted.unwrap_or(line).trim_start().strip_prefix('[');
    inside.and_then(|inside| inside.split_once(']')).is_some_and(|(mark, title)| {
        let is_link_or_code =
            title.starts_with(['(', '[', ':', ',', ';']) || (bulleted.is_none() && title.trim().is_empty());
        matches!(mark.trim(), "" | "x" | "X") && !is_link_or_code
    })
}

/// Whether `line`, which did not parse as a task, looks like an open one. Ignoring a done or empty one loses no work.
pub(super) fn is_unparsed_task(line: &str) -> bool {
    let line = line.trim_start().trim_start_matches('#');
    resembles_task(line)
        && line
            .split_once(']')
            .is_some_and(|(mark, title)| !mark.trim_end().ends_with(['x', 'X']) && !title.trim().is_empty())
}
