//! Parses a backlog's files into validated items.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use super::{
    descriptor::Backlog,
    error::ParseError,
    hierarchy,
    input::{BacklogFiles, ParseInput, ParsePurpose},
    parsed_item::ParsedItem,
    text_edit::decode_backlog_text,
    validate_order,
};
use crate::{
    model::{Error, Item, Result},
    util::text::{find_closest_match, format_truncated_list},
};

impl Backlog {
    /// Every item in backlog order, including parents, steps and finished items. `prd` selects a list if the file has
    /// several. It does not filter items, because those in `prd` can depend on others.
    pub fn read_items(&self, prd: Option<&str>) -> Result<Vec<Item>> {
        let items = self.build_items(&self.load_files()?, prd)?;
        prd.map_or(Ok(()), |prd| self.check_prd(&items, prd)).map(|()| items)
    }

    /// Parses `bytes` as the content of a single-file backlog.
    pub fn parse_bytes(&self, bytes: &[u8]) -> Result<Vec<Item>> {
        self.build_items(&vec![(self.name.clone(), bytes.to_vec())], None)
    }

    pub(super) fn build_items(&self, files: &BacklogFiles, prd: Option<&str>) -> Result<Vec<Item>> {
        let checked = self.parse_files(files, ParsePurpose::Work(prd)).and_then(|mut parsed| {
            parsed.iter_mut().for_each(ParsedItem::set_fingerprint);
            validate_order::resolve_prerequisites(&mut parsed, self.format.is_native())?;
            hierarchy::resolve_hierarchy(&mut parsed)?;
            validate_order::reject_cycles(&parsed).map(|()| parsed)
        });
        let parsed = checked.map_err(|error| error.into_error(files, &self.name))?;
        if parsed.is_empty() {
            return Err(Error::config(format_args!("{} contains no item", self.name), self.format.add_item_hint));
        }
        let origin: Option<Arc<str>> = Path::new(self.get_origin()).is_relative().then(|| self.get_origin().into());
        Ok(parsed.into_iter().map(|entry| Item { backlog_origin: origin.clone(), ..entry.item }).collect())
    }

    /// Runs the format's parser, without resolving or validating dependencies.
    pub(super) fn parse_files(
        &self,
        files: &BacklogFiles,
        purpose: ParsePurpose<'_>,
    ) -> Result<Vec<ParsedItem>, ParseError> {
        let mut texts = Vec::with_capacity(files.len());
        for (index, (name, bytes)) in files.iter().enumerate() {
            texts.push((&**name, decode_backlog_text(bytes).map_err(|error| error.with_file_index(index))?));
        }
        let input = ParseInput {
            name: &self.name,
            origin: self.get_origin(),
            directory: self.get_directory(),
            document_patterns: self.format.documents,
            opened_at: self.opened_at,
            files: texts,
            purpose,
        };
        let mut parsed = (self.format.parse_items)(&input)?;
        hierarchy::flag_parents_with_own_work(&mut parsed);
        Ok(parsed)
    }

    /// Rejects a `prd` that matches no item, so that a typo never selects the whole backlog.
    fn check_prd(&self, items: &[Item], prd: &str) -> Result<()> {
        if items.iter().any(|item| item.is_in_prd(prd)) {
            return Ok(());
        }
        let ids = items.iter().flat_map(Item::iter_prds).map(|prd| prd.id.as_str());
        let known_ids: BTreeSet<&str> = ids.filter(|id| !id.is_empty()).collect();
        let noun = self.format.prd_noun;
        let hint = match find_closest_match(prd, known_ids.iter().copied()) {
            Some(closest) => format!("Did you mean {closest}?"),
            None if known_ids.is_empty() => format!("No item is under any {noun}, so omit --prd"),
            None => format!("Choose one of {}", format_truncated_list(&Vec::from_iter(known_ids))),
        };
        Err(Error::config(format_args!("--prd {prd:?} matches no {noun} with items in {}", self.name), hint))
    }
}

#[cfg(test)]
mod tests {
    use std::{
        path::PathBuf,
        time::{Duration, Instant},
    };

    use super::*;

    fn parse_checklist(text: &str) -> Result<Vec<Item>> {
        Backlog::new_checklist(PathBuf::new(), "TODO.md".into()).parse_bytes(text.as_bytes())
    }

    #[test]
    fn rejects_checkbox_that_would_become_a_link() {
        for line in ["- [ ][P1] Add it", "- [ ](soon) Add it"] {
            assert!(
                parse_checklist(line).unwrap_err().message.starts_with("TODO.md:1: checkbox would parse as a link"),
                "{line}"
            );
        }
        assert_eq!(parse_checklist("- [ ] [P1] Add it").unwrap().len(), 1);
    }

    #[test]
    fn parses_mixed_line_endings() {
        let items = parse_checklist("- [ ] A1 One\r- [ ] A2 Two\r\n- [ ] A3 Three\n").unwrap();
        assert_eq!(Vec::from_iter(items.iter().map(|item| &*item.title)), ["One", "Two", "Three"]);
    }

    /// With a quadratic algorithm, each input takes minutes.
    #[test]
    fn parses_long_lines_in_linear_time() {
        let many_items: String = (0..5_000).map(|number| format!("- [ ] A{number}\n")).collect();
        for text in [
            format!("- [ ] A1 {}", ":".repeat(200_000)),
            format!("- [ ] A1\n  - touches: {}", "after:".repeat(40_000)),
            format!("{}text", "1. ".repeat(100_000)),
            format!("{many_items}  - after: {}", "z".repeat(200_000)),
        ] {
            let start = Instant::now();
            let _ = parse_checklist(&text);
            assert!(start.elapsed() < Duration::from_secs(20), "{}", &text[..40]);
        }
    }
}
