//! Assigns ids and keys to items. Neither depends on line numbers or status, so both are stable across edits.

use std::collections::HashMap;

use super::{
    dialect::MarkdownDialect,
    error::ParseError,
    ids::{build_slug, strip_decoration},
    parsed_item::ParsedItem,
};
use crate::{
    model::{ItemId, ItemKey},
    util::text::compute_digest,
};

/// Sets each item's `id` and `key`, and each step's `parent`. `origin` is the backlog path that keys derive from.
pub(super) fn assign_ids(origin: &str, parsed: &mut [ParsedItem], dialect: &MarkdownDialect) -> Result<(), ParseError> {
    let mut line_by_id: HashMap<String, usize> = HashMap::new();
    let mut slug_counts: HashMap<String, usize> = HashMap::new();
    for ParsedItem { item, parent_index, .. } in &mut *parsed {
        let (first, rest) = item.title.split_once(' ').unwrap_or((&item.title, ""));
        let id = strip_decoration(first);
        let earlier_line = line_by_id.get(&id.to_lowercase()).filter(|_| dialect.is_id(id));
        if let (Some(line), None, false) = (earlier_line, parent_index, dialect.is_generated) {
            let hint = "Give each item a unique id; if this word is not an id, put an id before it";
            return Err(ParseError::new(item.line, format!("the id {id} is already used on line {line}"), hint));
        }
        if !dialect.is_id(id) || earlier_line.is_some() {
            *slug_counts.entry(build_slug(&item.title)).or_default() += 1;
            continue;
        }
        line_by_id.insert(id.to_lowercase(), item.line);
        let title = rest.trim_start_matches(['-', '–', '—', ':', ' ']);
        // In `**A1 Title**` the emphasis closes after the title.
        let title = if first.matches("**").count() == 1 { title.replacen("**", "", 1) } else { title.to_owned() };
        item.id = id.into();
        item.key = ItemKey(compute_digest([origin, &id.to_lowercase(), &title]));
        item.title = if title.is_empty() { item.id.to_string() } else { title };
    }
    let mut title_counts: HashMap<String, usize> = HashMap::new();
    for ParsedItem { item, .. } in
        parsed.iter().filter(|entry| entry.item.id.is_empty() && entry.parent_index.is_none())
    {
        *title_counts.entry(item.title.clone()).or_default() += 1;
    }
    let mut duplicate_counts: HashMap<String, usize> = HashMap::new();
    for index in 0..parsed.len() {
        let parent = parsed[index].parent_index.map(|parent| &parsed[parent].item);
        let parent = parent.map(|parent| (parent.id.clone(), parent.key.clone()));
        let item = &mut parsed[index].item;
        if item.id.is_empty() {
            // Headings are part of the key only for duplicate titles, so that editing a heading reopens no item.
            let has_duplicate = title_counts.get(&item.title) > Some(&1);
            let scope = parent.as_ref().map_or_else(
                || item.iter_prds().filter(|_| has_duplicate).map(|prd| &*prd.title).collect::<Vec<_>>().join("\n"),
                |(_, key)| key.to_string(),
            );
            let content_digest = compute_digest([origin, &scope, &item.title]);
            let ordinal = *duplicate_counts.entry(content_digest.clone()).and_modify(|count| *count += 1).or_default();
            item.key = ItemKey(compute_digest([content_digest, ordinal.to_string()]));
            let slug = build_slug(&item.title);
            let is_unique = !slug.is_empty() && slug_counts[&slug] == 1 && !line_by_id.contains_key(&slug);
            let mut suffixed_ids = (4..=item.key.len())
                .map(|digits| format!("{slug}-{}", &item.key[..digits]).trim_start_matches('-').to_owned());
            let is_unused = |id: &String| !line_by_id.contains_key(id) && !slug_counts.contains_key(id);
            let id = if is_unique { Some(slug.clone()) } else { suffixed_ids.find(is_unused) };
            item.id = ItemId(id.unwrap_or_else(|| item.key.to_string()));
            line_by_id.insert(item.id.to_string(), item.line);
        }
        item.parent = parent.map(|(id, _)| id);
    }
    Ok(())
}
