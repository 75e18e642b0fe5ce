//! Digests of each seed's journal, which show that a refactoring has changed no decision.
//!
//! With `GBFLEET_DIGESTS=DIRECTORY`, each test writes one line per seed to `DIRECTORY/<test name>`. With
//! `GBFLEET_SEEDS` too, it writes the entries of each of those seeds, to find where two journals differ.

use std::{cell::RefCell, fs::File, io::Write, path::PathBuf, sync::LazyLock};

use gbfleet::{
    model::{LedgerWrite, StepOutput},
    util::text,
};
use serde_json::Value;

static OUTPUT_DIRECTORY: LazyLock<Option<PathBuf>> =
    LazyLock::new(|| std::env::var_os("GBFLEET_DIGESTS").map(PathBuf::from));

thread_local! {
    static ENTRIES: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

/// Adds the journal entries in one step's `output` to the current seed's digest.
pub fn record_entries(output: &StepOutput) {
    if OUTPUT_DIRECTORY.is_none() {
        return;
    }
    for write in output.writes() {
        let LedgerWrite::Append(entry) = write else { continue };
        let mut value = serde_json::to_value(entry).unwrap();
        clear_messages(&mut value);
        ENTRIES.with_borrow_mut(|entries| entries.push(value.to_string()));
    }
}

/// Appends the digest of the entries recorded since the previous call.
pub fn write_digest(seed: u64) {
    let Some(directory) = &*OUTPUT_DIRECTORY else { return };
    let entries = ENTRIES.take();
    std::fs::create_dir_all(directory).unwrap();
    let path = directory.join(std::thread::current().name().unwrap());
    let mut file = File::options().create(true).append(true).open(&path).unwrap();
    writeln!(file, "{seed} {} {}", entries.len(), text::compute_digest(&entries)).unwrap();
    if std::env::var_os("GBFLEET_SEEDS").is_some() {
        std::fs::write(path.with_extension(format!("{seed}.jsonl")), entries.join("\n")).unwrap();
    }
}

/// Empties each string that contains a space, so that rewording a message does not change the digest.
fn clear_messages(value: &mut Value) {
    match value {
        Value::String(text) if text.contains(' ') => text.clear(),
        Value::Array(values) => values.iter_mut().for_each(clear_messages),
        Value::Object(fields) => fields.values_mut().for_each(clear_messages),
        _ => {}
    }
}
