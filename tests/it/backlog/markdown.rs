//! Parsing the Markdown backlog, and marking its items done.

use std::collections::BTreeSet;

use gbfleet::backlog::Backlog;
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde_json::{Value, json};

use crate::support::Fixture;

const REFERENCE_BACKLOG: &str = "\
## AUTH: Sign-in
- [x] A1 Add the session table
  - touches: migrations/*, src/{a,b}.rs
- [ ] A2 Add the login form
  - after: A1
  - priority: 1
  - tier: frontier
  - [ ] Style it
- [ ] Rotate the production key
  - reach: deploy
";

fn parse_items(backlog: impl AsRef<[u8]>) -> Value {
    let repo = Fixture::empty();
    repo.write_file("plan.md", backlog);
    let run = repo.run_gbfleet("items --backlog plan.md --json");
    assert_eq!(run.exit_code, 0, "{}", run.stderr);
    run.json["items"].clone()
}

fn parse_item_ids(backlog: &str) -> Vec<String> {
    parse_items(backlog).as_array().unwrap().iter().map(|item| item["id"].as_str().unwrap().to_owned()).collect()
}

fn encode_utf16(text: &str, big_endian: bool) -> Vec<u8> {
    format!("\u{feff}{text}")
        .encode_utf16()
        .flat_map(if big_endian { u16::to_be_bytes } else { u16::to_le_bytes })
        .collect()
}

#[test]
fn items_command_prints_the_parsed_fields() {
    let create_item = |id: &str, title: &str, overrides: Value| {
        let mut item = json!({"id": id, "title": title, "done": false, "prd": "AUTH", "parent": null, "after": [], "touches": [], "priority": 2, "reach": "repo", "tier": null});
        item.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
        item
    };
    let expected = json!([
        create_item("A1", "Add the session table", json!({"done": true, "touches": ["migrations/*", "src/{a,b}.rs"]})),
        create_item("A2", "Add the login form", json!({"after": ["A1"], "priority": 1, "tier": "frontier"})),
        create_item("style-it", "Style it", json!({"parent": "A2"})),
        create_item("rotate-the-production-key", "Rotate the production key", json!({"reach": "deploy"})),
    ]);
    assert_eq!(parse_items(REFERENCE_BACKLOG), expected);
}

#[test]
fn markdown_formatting_variants_parse_identically() {
    let expected = parse_items(REFERENCE_BACKLOG);
    let variants = [
        format!("\u{feff}{REFERENCE_BACKLOG}"),
        REFERENCE_BACKLOG.replace('\n', "\r\n"),
        REFERENCE_BACKLOG.replace('\n', "\r"),
        REFERENCE_BACKLOG.replace('\n', "  \n\n"),
        REFERENCE_BACKLOG.trim_end().to_owned(),
        REFERENCE_BACKLOG
            .replace("- [", "-\u{a0}[")
            .replace("[ ] ", "[\u{a0}]\u{a0}")
            .replace(": A1", ":\u{a0}A1")
            .replace("  -", "\u{a0}\u{a0}-"),
        REFERENCE_BACKLOG.replace("  -", "\t-"),
        REFERENCE_BACKLOG.replace("  -", "    -"),
        REFERENCE_BACKLOG.replace("- ", "* "),
        REFERENCE_BACKLOG.replace("\n- ", "\n1. ").replace("  -", "   +"),
        REFERENCE_BACKLOG
            .replace("[x]", "[X]")
            .replace("after: A1", "AFTER : a1")
            .replace("reach: deploy", "Reach: Deploy"),
        REFERENCE_BACKLOG
            .replace("] A1 ", "] **A1:** ")
            .replace("] A2 Add the login form", "] **A2 Add the login form**"),
        REFERENCE_BACKLOG
            .replace("- after: A1", "- **after:** `A1`")
            .replace("- touches: migrations/*", "**touches**: `migrations/*`"),
        REFERENCE_BACKLOG.replace("priority: 1", "priority: high <!-- says the boss -->"),
        REFERENCE_BACKLOG
            .replace("priority: 1", "priority: High (blocks launch)")
            .replace("migrations/*,", "migrations/* (new),"),
        format!(
            "{REFERENCE_BACKLOG}  Before: 1/2/24\n  After: 2024-02-01\n- [ ] \n\n<details><summary>Old</summary>\n- [x] long ago\n</details>\n"
        ),
        format!("---\ntitle: Plan\n---\n# My plan\n\nWords.\n\n{REFERENCE_BACKLOG}"),
        format!(
            "{REFERENCE_BACKLOG}\n```\n- [ ] X1 An example\n```\n<!--\n- [ ] X2 Later\n-->\n- [x](a-link)\n- [P] a label\n"
        ),
        format!(
            "{REFERENCE_BACKLOG}  ```yaml\n  after: nothing-real\n  ```\n  - React: use hooks\n  - Note: be kind\n"
        ),
    ];
    for backlog in variants {
        assert_eq!(parse_items(&backlog), expected, "{backlog}");
    }
    assert_eq!(parse_items(encode_utf16(REFERENCE_BACKLOG, false)), expected.clone());
    assert_eq!(parse_items(encode_utf16(REFERENCE_BACKLOG, true)), expected);
}

#[test]
fn item_id_is_the_first_word_or_a_title_slug() {
    assert_eq!(
        parse_item_ids("- [ ] T008b x\n- [ ] AUTH-3: y\n- [ ] [task-7.1] z\n- [ ] OAuth2 login\n"),
        ["T008b", "AUTH-3", "task-7.1", "oauth2-login"]
    );
}

#[test]
fn generated_ids_are_unique_and_stable_across_edits() {
    let duplicate_titles = "## One\n- [ ] Write tests\n- [ ] Write tests\n## Two\n- [ ] Write tests\n";
    let before = parse_item_ids(duplicate_titles);
    assert_eq!(BTreeSet::from_iter(&before).len(), 3);
    assert_eq!(
        parse_item_ids(&format!("- [ ] Something new\n{}", duplicate_titles.replacen("[ ]", "[x]", 1)))[1..],
        before
    );
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn mark_done_changes_only_the_checkboxes_of_the_item_and_its_steps(
        entries in prop::collection::vec(("[a-zé添😀]{1,8}", any::<bool>(), 0..3usize), 1..8),
        newline in prop::sample::select(&["\n", "\r\n", "\n\n"][..]),
        blank in prop::sample::select(&[' ', '\u{a0}'][..]),
        encoding in 0..4,
        selection in any::<prop::sample::Index>(),
    ) {
        let selected_index = selection.index(entries.len());
        let render_backlog = |ticked: Option<usize>| {
            let mut text = format!("# Plän [ ]{newline}");
            for (index, (title, done, steps)) in entries.iter().enumerate() {
                let get_mark = |done: bool| if done { 'X' } else if ticked == Some(index) { 'x' } else { blank };
                text += &format!("- [{}] {title} [ ]{newline}", get_mark(*done));
                text += &format!("  * [{}] {title}{newline}", get_mark(false)).repeat(*steps);
            }
            match encoding {
                0 => text.into_bytes(),
                1 => format!("\u{feff}{text}").into_bytes(),
                _ => encode_utf16(&text, encoding == 2),
            }
        };
        let backlog = Backlog::new_checklist("plan.md".into(), "plan.md".into());
        let key = backlog.parse_bytes(&render_backlog(None)).unwrap().into_iter().filter(|item| item.parent.is_none()).nth(selected_index).unwrap().key;
        let changed = backlog.mark_items_done(&vec![("plan.md".into(), render_backlog(None))], &[(key, None)].into()).0.pop();
        prop_assert_eq!(changed.map_or(render_backlog(None), |(_, bytes)| bytes), render_backlog(Some(selected_index)));
    }
}
