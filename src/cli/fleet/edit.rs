//! `gbfleet fleet enable`, `disable`, `set-default`, `set-model` and `edit`.

use std::{fs, process::Command};

use jiff::Timestamp;

use crate::{
    cli::output::print_line,
    config::{fleet::FleetPaths, provider_health::HealthFile, toml_document::TomlFile, toml_editing::set_value},
    model::{Error, PathContext, Result, RouteTarget, Step, TaskKind, Tier, Variables, from_wire_name},
    util::{text::decode_text, user_file::replace_if_unchanged},
};

/// Sets `key` in the table `providers.PROVIDER.SUBTABLE...` of the active file.
pub(super) fn set_provider_key(
    paths: &FleetPaths,
    provider: &str,
    subtable: &[&str],
    key: &str,
    value: impl Into<toml_edit::Value>,
) -> Result<()> {
    let (table, value) = ([&["providers", provider], subtable].concat(), value.into());
    let message = format!("{}.{key} = {value} in {}", table.join("."), paths.get_active_path().display());
    paths.edit_provider(provider, |document| set_value(document, &table, key, value))?;
    print_line(&message);
    Ok(())
}

pub(super) fn enable_provider(paths: &FleetPaths, target: &RouteTarget) -> Result<()> {
    let mut is_edited = false;
    // A project's file cannot enable a provider that the user's file disables, so both are edited.
    // Git tracks the project's file, so it is written only if it disables or omits the provider.
    for candidate in [&FleetPaths { project: None, ..paths.clone() }, paths] {
        let Some(file) = candidate.load_active_file()? else { continue };
        let entry = file.providers.iter().find(|entry| entry.name == target.provider);
        if entry.map_or(file.path == paths.get_active_path(), |entry| !entry.is_enabled) {
            set_provider_key(candidate, &target.provider, &[], "enabled", true)?;
            is_edited = true;
        }
    }
    let cleared = HealthFile::for_current_user()?.clear_entries(&target.to_string(), Timestamp::now())?;
    for (account_key, health) in &cleared {
        print_line(&format!("cleared the error that {account_key} reported at {:.0}: {}", health.at, health.evidence));
    }
    if !is_edited && cleared.is_empty() {
        print_line(&format!("{target} is already enabled, and has no recorded error"));
    }
    Ok(())
}

/// `work` is the value of `--for`.
pub(super) fn set_model(paths: &FleetPaths, provider: &str, model: &str, work: Option<String>) -> Result<()> {
    let Some(work) = work.map(|work| work.to_lowercase()) else {
        return set_provider_key(paths, provider, &[], "model", model);
    };
    let (table, key): (&[&str], &str) = match from_wire_name(&work) {
        _ if from_wire_name::<Tier>(&work).is_some() => {
            return set_provider_key(paths, provider, &["models"], &work, model);
        }
        _ if from_wire_name::<TaskKind>(&work).is_some() => (&["routing", "kinds"], &work),
        Some(Step::Review) => (&["routing"], "judges"),
        Some(_) => (&["routing", "steps"], &work),
        None => {
            let hint = "Pass cheap, frontier, qa, docs, code-small, code-large, plan, build, review, repair or rule";
            return Err(Error::config(format_args!("--for {work}: unknown tier, kind or step"), hint));
        }
    };
    let target = format!("{provider}:{model}");
    paths
        .edit_provider(provider, |document| set_value(document, table, key, toml_edit::Array::from_iter([&target])))?;
    print_line(&format!("{work} is routed to {target}"));
    Ok(())
}

/// Edits a temporary copy of the active file, and saves it only if it is valid.
pub(super) fn run_editor(paths: &FleetPaths, variables: &Variables) -> Result<()> {
    let path = paths.get_active_path();
    let original = decode_text(&fs::read(path).unwrap_or_default()).into_owned();
    let draft = tempfile::Builder::new().prefix("fleet-").suffix(".toml").tempfile();
    let (_, draft_path) = draft.and_then(|file| Ok(file.keep()?)).with_path(path)?;
    fs::write(&draft_path, &original).with_path(&draft_path)?;
    let editor = ["VISUAL", "EDITOR"].iter().find_map(|name| variables.get(*name).filter(|value| !value.is_empty()));
    let script = format!("{} \"$1\"", editor.map_or("vi", String::as_str));
    let status = Command::new("sh").args(["-c", &script, "sh"]).arg(&draft_path).status().with_path(&draft_path)?;
    let save_draft = || {
        let text = fs::read_to_string(&draft_path).with_path(&draft_path)?;
        if !status.success() {
            return Err(Error::config(format_args!("the editor failed with {status}"), "Check VISUAL and EDITOR"));
        }
        paths.parse_file(&TomlFile::parse_text(path, &text)?)?;
        replace_if_unchanged(path, &original, &text)
    };
    save_draft().map_err(|error| {
        let prefix = error.hint.as_ref().map_or_default(|hint| format!("{hint}. "));
        error.with_hint(format_args!("{prefix}Nothing was saved, and your text is in {}", draft_path.display()))
    })?;
    print_line(&format!("saved {}", path.display()));
    fs::remove_file(&draft_path).with_path(&draft_path)
}
