//! Finds a backlog by its well-known path, and detects its format.

use std::path::Path;

use super::{
    descriptor::Backlog,
    formats::{BacklogFormat, CHECKLIST, FORMATS, FormatSample},
    limits::MAX_BACKLOG_BYTES,
    paths::{find_matching_paths, read_file_prefix},
};
use crate::{
    model::{BacklogStatus, Error, Result},
    util::text::{decode_text, format_truncated_list},
};

/// The files to look for when `--backlog` names a tool's directory.
const NESTED_BACKLOG_NAMES: [&str; 5] = ["tasks.md", "tasks/tasks.json", "issues.jsonl", "tasks.yaml", "prd.json"];

impl Backlog {
    /// Opens the backlog at `explicit_path`, or else the only backlog at a well-known path under `root`.
    pub fn require_backlog(root: &Path, explicit_path: Option<&Path>) -> Result<Self> {
        Self::find_backlog(root, explicit_path)?.ok_or_else(|| {
            let (root, tools) = (root.display(), list_tool_names());
            Error::config(
                format_args!(
                    "no backlog in {root}: expected BACKLOG.md, TODO.md, TASKS.md, PRD.md or a plan of {tools}"
                ),
                "Create one with `gbfleet add \"Add the login form\"`, or pass --backlog FILE",
            )
        })
    }

    /// As [`Self::require_backlog`], but returns `None` if the repository has no backlog.
    pub fn find_backlog(root: &Path, explicit_path: Option<&Path>) -> Result<Option<Self>> {
        if let Some(path) = explicit_path {
            return Self::open_path(root, path).map(Some);
        }
        let mut found: Vec<Self> = Vec::new();
        for format in FORMATS {
            let paths = format.known_paths.iter().flat_map(|pattern| find_matching_paths(root, pattern));
            // Unrelated tools use these names too, so the content must match the kind of format.
            let backlogs = paths.flat_map(|path| Self::open_path(root, &path));
            found.extend(backlogs.filter(|backlog| backlog.format.is_checklist == format.is_checklist));
        }
        found.sort_by(|a, b| a.name.cmp(&b.name));
        found.dedup_by(|a, b| a.name == b.name);
        // A TODO.md or PRD.md without checkboxes is prose, and does not make the choice ambiguous.
        let has_tasks =
            |backlog: &Self| !backlog.format.is_checklist || inspect_sample(&backlog.path, CHECKLIST.is_match);
        if found.len() > 1 && found.iter().any(has_tasks) {
            found.retain(has_tasks);
        }
        if found.len() < 2 {
            return Ok(found.pop());
        }
        // Finishing one plan must not start another, so open items only affect the order in the error message.
        let is_finished = |backlog: &Self| {
            backlog.read_items(None).is_ok_and(|items| items.iter().all(|item| item.status != BacklogStatus::Open))
        };
        found.sort_by_cached_key(is_finished);
        let names: Vec<&str> = found.iter().map(|backlog| &*backlog.name).collect();
        let names = if names.len() == 2 { names.join(" and ") } else { format_truncated_list(&names) };
        Err(Error::config(
            format_args!("multiple backlogs found: {names}"),
            "Choose one with --backlog, or with `backlog` in gbfleet.toml",
        ))
    }

    /// The conventional paths of a Markdown checklist, in upper and lower case.
    pub fn list_conventional_names() -> impl Iterator<Item = String> {
        CHECKLIST.known_paths.iter().flat_map(|name| [name.to_uppercase().replace(".MD", ".md"), (*name).to_owned()])
    }

    fn open_path(root: &Path, explicit_path: &Path) -> Result<Self> {
        let nested_path = NESTED_BACKLOG_NAMES.iter().map(|name| explicit_path.join(name)).find(|path| path.is_file());
        let path = nested_path.as_deref().unwrap_or(explicit_path).canonicalize().map_err(|error| {
            Error::config(format_args!("{}: {error}", explicit_path.display()), "Pass an existing file to --backlog")
        })?;
        let name = path.strip_prefix(root).unwrap_or(&path).to_string_lossy().into_owned();
        let format = inspect_sample(&path, |sample| detect_format(&name, sample)).ok_or_else(|| {
            Error::config(
                format_args!("{} contains no item in a supported format", explicit_path.display()),
                format_args!("Pass a Markdown checklist, or a plan of {}", list_tool_names()),
            )
        })?;
        Ok(Self::with_format(path, name, format))
    }
}

/// Calls `inspect` on the content of `path`. An unreadable file is empty here; `load_files` reports the error.
fn inspect_sample<T>(path: &Path, inspect: impl FnOnce(&FormatSample<'_>) -> T) -> T {
    let is_readable =
        path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() <= MAX_BACKLOG_BYTES as u64);
    let bytes = is_readable.then(|| read_file_prefix(path, MAX_BACKLOG_BYTES).ok()).flatten().unwrap_or_default();
    inspect(&FormatSample { path, text: &decode_text(&bytes) })
}

fn detect_format(name: &str, sample: &FormatSample<'_>) -> Option<&'static BacklogFormat> {
    let matches_name = |pattern: &str| {
        let mut components = name.rsplit('/');
        pattern.rsplit('/').all(|expected| {
            components.next().is_some_and(|actual| expected == "*" || expected.eq_ignore_ascii_case(actual))
        })
    };
    let is_native = CHECKLIST.known_paths.iter().any(|path| path.eq_ignore_ascii_case(name)) && name != "tasks.md";
    let tool_formats = || FORMATS.iter().copied().filter(|format| !format.is_native() && !is_native);
    // A directory named after a tool decides the format. Names such as `specs` and `tasks.json` are shared.
    let is_tool_specific = |path: &str| path.contains('/') && (path.starts_with('.') || path.starts_with("openspec/"));
    let has_data_extension = ["json", "jsonl", "yaml", "yml"].iter().any(|suffix| sample.has_extension(suffix));
    tool_formats()
        .find(|format| format.known_paths.iter().any(|path| is_tool_specific(path) && matches_name(path)))
        .or_else(|| tool_formats().find(|format| (format.is_match)(sample)))
        .or((!has_data_extension && !sample.path.is_dir()).then_some(&CHECKLIST))
}

fn list_tool_names() -> String {
    let names: Vec<&str> = FORMATS.iter().filter(|format| !format.is_native()).map(|format| format.name).collect();
    names.join(", ")
}
