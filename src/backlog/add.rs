//! Appends an item to a Markdown checklist, after its last item.

use std::{collections::HashSet, fs, io::Write};

use super::{
    descriptor::Backlog,
    ids,
    input::ParsePurpose,
    parsed_item::ParsedItem,
    text_edit::{self, TextEdit},
};
use crate::{
    model::{Error, Item, PathContext, Result},
    util::text::decode_text,
};

/// The arguments of `gbfleet add`.
#[derive(Debug)]
pub struct NewItem {
    pub title: String,
    pub after: Vec<String>,
    pub touches: Vec<String>,
}

impl Backlog {
    /// Appends `new_item`, creating the file if needed. Writes only if the result parses with exactly one more item.
    pub fn add_item(&self, new_item: &NewItem) -> Result<Item> {
        loop {
            let exists = self.path.exists();
            let files = if exists { self.load_files()? } else { vec![(self.name.clone(), Vec::new())] };
            let existing = self
                .parse_files(&files, ParsePurpose::StatusOnly)
                .map_err(|error| error.into_error(&files, &self.name))?;
            if !self.format.is_checklist {
                let message =
                    format_args!("cannot add an item to {}: it is managed by {}", self.name, self.format.name);
                return Err(Error::config(message, self.format.add_item_hint));
            }
            let before = &files[0].1;
            let insertion = new_item.build_insertion(&decode_text(before), &existing);
            let after = text_edit::apply_edits(before, vec![&insertion]);
            let keys: HashSet<_> = existing.iter().map(|entry| &entry.item.key).collect();
            let mut added = self.parse_bytes(&after)?;
            added.retain(|item| !keys.contains(&item.key));
            let is_duplicate = |item: &Item| {
                existing.iter().any(|other| other.item.parent.is_none() && other.item.title == item.title)
            };
            let Some(item) = added.pop().filter(|item| added.is_empty() && !is_duplicate(item)) else {
                let message =
                    format_args!("title {:?} does not add exactly one new item to {}", new_item.title, self.name);
                return Err(Error::config(message, "Use a non-empty title that no other item has"));
            };
            if !exists {
                fs::File::create_new(&self.path).and_then(|mut file| file.write_all(&after)).with_path(&self.path)?;
            }
            if !exists || self.replace_file_if_unchanged(&self.name, before, &after)? {
                return Ok(item);
            }
        }
    }
}

impl NewItem {
    fn build_insertion(&self, text: &str, existing: &[ParsedItem]) -> TextEdit {
        let normalize_spaces = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
        let (title, newline) = (normalize_spaces(&self.title), text_edit::detect_line_ending(text));
        let has_id = title.split(' ').next().is_some_and(|word| ids::is_id(ids::strip_decoration(word)));
        let id = find_next_id(existing).filter(|_| !has_id && !title.is_empty()).map(|id| id + " ").unwrap_or_default();
        let mut lines = format!("- [ ] {id}{title}");
        let quote_path = |path: &String| if path.contains(' ') { format!("`{path}`") } else { path.clone() };
        for (name, values) in
            [("after", self.after.clone()), ("touches", self.touches.iter().map(quote_path).collect())]
        {
            lines.extend(
                (!values.is_empty()).then(|| format!("{newline}  - {name}: {}", normalize_spaces(&values.join(", ")))),
            );
        }
        let Some(end) = existing.iter().map(|entry| entry.end_offset).max() else {
            let separator = if text.is_empty() || text.ends_with(['\n', '\r']) { "" } else { newline };
            return TextEdit::new_insertion(text.len(), format!("{separator}{lines}{newline}"));
        };
        let end = text.ceil_char_boundary(end);
        let line_end = text[end..].find(['\n', '\r']).map_or(text.len(), |offset| end + offset);
        TextEdit::new_insertion(line_end, format!("{newline}{lines}"))
    }
}

/// The first unused id in sequence after the last top-level item's. `None` if that item has no explicit id.
fn find_next_id(existing: &[ParsedItem]) -> Option<String> {
    let Some(last) = existing.iter().rfind(|entry| entry.parent_index.is_none()) else { return Some("A1".into()) };
    let id = Some(&*last.item.id)
        .filter(|id| (ids::is_id(id) || ids::is_number(id)) && *id != ids::build_slug(&last.item.title))?;
    let id = id.trim_end_matches(char::is_alphabetic);
    let (stem, digits) = id.split_at(id.trim_end_matches(|c: char| c.is_ascii_digit()).len());
    let used_ids: HashSet<String> = existing.iter().map(|entry| entry.item.id.to_lowercase()).collect();
    let mut candidates =
        (digits.parse::<u32>().ok()?.into()..u64::MAX).map(|number| format!("{stem}{:01$}", number + 1, digits.len()));
    candidates.find(|id| !used_ids.contains(&id.to_lowercase())).map(|id| if stem.is_empty() { id + "." } else { id })
}
