//! Manifests contain both dependencies and test settings. Only the test settings are taken from the base.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::value::RawValue;

use super::finding::BaselineReplacement;

enum ManifestFormat {
    /// With the root-level keys that decide the check.
    Json(&'static str),
    /// With the dotted keys that decide the check.
    Toml(&'static str),
    /// Replaced as a whole if a changed line mentions tests.
    Text,
}

const MANIFEST_FORMATS: [(&str, ManifestFormat); 12] = [
    ("package.json", ManifestFormat::Json("scripts workspaces config jest mocha ava tap c8 nyc")),
    ("composer.json", ManifestFormat::Json("scripts")),
    ("deno.json", ManifestFormat::Json("tasks test exclude")),
    (
        "Cargo.toml",
        ManifestFormat::Toml(
            "test bin lib.test lib.doctest lib.harness package.autotests package.autolib features.default profile lints \
             workspace.members workspace.default-members workspace.exclude workspace.lints",
        ),
    ),
    (
        "pyproject.toml",
        ManifestFormat::Toml("tool.pytest tool.coverage tool.tox tool.mypy tool.ruff tool.poe tool.pdm.scripts"),
    ),
    ("setup.cfg", ManifestFormat::Text),
    ("pom.xml", ManifestFormat::Text),
    ("build.gradle", ManifestFormat::Text),
    ("build.gradle.kts", ManifestFormat::Text),
    ("CMakeLists.txt", ManifestFormat::Text),
    ("vite.config.js", ManifestFormat::Text),
    ("vite.config.ts", ManifestFormat::Text),
];
const EXTENSIBLE_LIST_KEYS: [&str; 2] = ["features.default", "workspace.members"];
const TEST_WORDS: [&str; 5] = ["test", "skip", "surefire", "addopts", "exclude"];

fn find_format(path: &str) -> Option<&'static ManifestFormat> {
    MANIFEST_FORMATS.iter().find(|(name, _)| path.rsplit('/').next() == Some(name)).map(|(_, format)| format)
}

pub(super) fn is_manifest(path: &str) -> bool {
    find_format(path).is_some()
}

/// Whether the file can configure tests by being created, as opposed to declaring a new package.
pub(super) fn is_optional_manifest(path: &str) -> bool {
    ["pyproject.toml", "setup.cfg", "vite.config.js", "vite.config.ts"].iter().any(|name| path.ends_with(name))
}

/// `None` if `new` has the same test settings as `old`.
pub(super) fn restore_test_settings(path: &str, old: &str, new: &str) -> Option<BaselineReplacement> {
    let (old, new) = (old.trim_prefix('\u{feff}'), new.trim_prefix('\u{feff}'));
    let merged = match find_format(path)? {
        ManifestFormat::Json(keys) => restore_json_keys(keys, old, new).ok(),
        ManifestFormat::Toml(keys) => restore_toml_keys(keys, old, new).ok(),
        ManifestFormat::Text => {
            let [old, new] =
                [old, new].map(|text| BTreeSet::from_iter(text.lines().map(|line| line.trim().to_lowercase())));
            let mentions_tests = |line: &String| TEST_WORDS.iter().any(|word| line.contains(word));
            return old.symmetric_difference(&new).any(mentions_tests).then_some(BaselineReplacement::BaseVersion);
        }
    };
    // Settings that cannot be parsed cannot be shown to be the same.
    merged.map_or(Some(BaselineReplacement::BaseVersion), |merged| merged.map(BaselineReplacement::Merged))
}

/// The other values keep their text, since the order of keys matters in `exports`.
fn restore_json_keys(keys: &str, old: &str, new: &str) -> serde_json::Result<Option<String>> {
    let old: BTreeMap<String, &RawValue> = serde_json::from_str(old)?;
    let mut new: BTreeMap<String, &RawValue> = serde_json::from_str(new)?;
    let parse_value = |raw: Option<&RawValue>| serde_json::from_str::<serde_json::Value>(raw?.get()).ok();
    let mut has_changed = false;
    for key in keys.split_whitespace() {
        let original = old.get(key).copied();
        has_changed |= parse_value(new.remove(key)) != parse_value(original);
        new.extend(original.map(|value| (key.to_owned(), value)));
    }
    has_changed.then(|| serde_json::to_string(&new)).transpose()
}

fn restore_toml_keys(keys: &str, old: &str, new: &str) -> Result<Option<String>, toml::de::Error> {
    let (mut old, mut new): (toml::Table, toml::Table) = (old.parse()?, new.parse()?);
    let mut has_changed = false;
    for key in keys.split_whitespace() {
        let (parents, name) = key.rsplit_once('.').unwrap_or(("", key));
        let original = find_table(&mut old, parents).and_then(|table| table.remove(name));
        let current = find_table(&mut new, parents).and_then(|table| table.remove(name));
        let is_superset = |entries: &Vec<toml::Value>| {
            original.iter().filter_map(toml::Value::as_array).flatten().all(|entry| entries.contains(entry))
        };
        // More members or features leave every test enabled.
        let is_extended = EXTENSIBLE_LIST_KEYS.contains(&key)
            && current.as_ref().and_then(toml::Value::as_array).is_some_and(is_superset);
        let original = if is_extended { current.clone() } else { original };
        has_changed |= current != original;
        let Some(original) = original else { continue };
        let parent = parents.split_terminator('.').try_fold(&mut new, |table, name| {
            table.entry(name).or_insert_with(|| toml::Table::new().into()).as_table_mut()
        });
        parent.into_iter().for_each(|table| _ = table.insert(name.into(), original.clone()));
    }
    Ok(has_changed.then(|| new.to_string()))
}

fn find_table<'a>(root: &'a mut toml::Table, dotted_key: &str) -> Option<&'a mut toml::Table> {
    dotted_key.split_terminator('.').try_fold(root, |table, name| table.get_mut(name)?.as_table_mut())
}
