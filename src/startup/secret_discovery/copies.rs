//! Reads the secret values of the `--copy` files, and the samples that identify a copy of each file.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use super::classify::find_file_secrets;
use crate::model::{FileSignature, MIN_SUBSTRING_LENGTH, PathContext, Result, encodings::remove_nuls};

/// Limits on the time and memory used for a copied data directory. A file beyond them is matched by signature only.
const MAX_PARSED_BYTES: u64 = 64 << 20;
const MAX_VALUE_COUNT: usize = 50_000;
const MAX_TOTAL_VALUE_BYTES: usize = 4 << 20;
/// A longer value is truncated to this many bytes.
const MAX_VALUE_LENGTH: usize = 8 << 10;

const SAMPLE_COUNT: u64 = 8;
const SAMPLE_LENGTH: usize = 32;
/// The number of bytes after each sample offset that are searched for a distinctive sample.
const SAMPLE_SEARCH_BYTES: u64 = 4096;
/// A sample with fewer distinct bytes is padding or indentation, which unrelated files also contain.
const MIN_DISTINCT_SAMPLE_BYTES: usize = 8;
/// Shorter text, such as `PORT=3000`, identifies no file.
const MIN_TEXT_LENGTH: usize = 16;
/// Documentation can quote all of a shorter text, so only an identical file counts as its copy.
const MIN_EMBEDDED_TEXT_BYTES: u64 = 128;

pub(crate) struct CopiedFile {
    /// The `--copy` path that contains the file.
    pub(super) copy_path: PathBuf,
    pub(super) values: Vec<String>,
    /// The file is text, and `values` has all of its secrets.
    pub(super) is_fully_parsed: bool,
    pub(super) is_binary: bool,
    /// `None` if it is too short or too uniform to identify.
    pub(super) signature: Option<FileSignature>,
}

/// Reads the files that a slot gets for `copies`, which are relative to `root`.
pub(crate) fn read_copied_files(root: &Path, copies: &[PathBuf]) -> Result<Vec<CopiedFile>> {
    let mut entries = Vec::new();
    for copy_path in copies {
        let found = walkdir::WalkDir::new(root.join(copy_path)).follow_links(true).into_iter().flatten();
        for path in found.filter(|entry| entry.file_type().is_file()).map(walkdir::DirEntry::into_path) {
            entries.push((path.metadata().with_path(&path)?.len(), path, copy_path));
        }
    }
    // Smallest first, so that data files cannot use up the limits before a `.env` is parsed.
    entries.sort();
    let (mut files, mut parsed_bytes, mut value_count, mut value_bytes) = (Vec::new(), 0, 0, 0);
    for (size, path, copy_path) in entries {
        parsed_bytes += size;
        let is_parsed = parsed_bytes <= MAX_PARSED_BYTES;
        let (mut values, is_binary) = if is_parsed { parse_file(&path).with_path(&path)? } else { (Vec::new(), true) };
        let mut is_fully_parsed = !is_binary;
        values.retain_mut(|value| {
            let length = value.floor_char_boundary(MAX_VALUE_LENGTH);
            (value_count, value_bytes) = (value_count + 1, value_bytes + length);
            let is_kept = value_count <= MAX_VALUE_COUNT && value_bytes <= MAX_TOTAL_VALUE_BYTES;
            is_fully_parsed &= is_kept && length == value.len();
            value.truncate(length);
            is_kept
        });
        let samples = read_samples(&path, size, is_binary).with_path(&path)?;
        let signature = (!samples.is_empty()).then(|| FileSignature {
            source: format!("a copy of {}", path.strip_prefix(root).unwrap_or(&path).display()),
            required_count: if is_fully_parsed { samples.len() } else { samples.len().div_ceil(2) },
            exact_size: Some(size).filter(|&size| is_fully_parsed && size < MIN_EMBEDDED_TEXT_BYTES),
            samples,
        });
        files.push(CopiedFile { copy_path: copy_path.clone(), values, is_fully_parsed, is_binary, signature });
    }
    Ok(files)
}

/// Returns the file's secret values, and whether it is binary.
fn parse_file(path: &Path) -> io::Result<(Vec<String>, bool)> {
    let bytes = fs::read(path)?;
    // A byte order mark selects UTF-16.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let mut values = find_file_secrets(&path.file_name().unwrap_or_default().to_string_lossy(), &text);
    values.dedup();
    Ok((values, is_malformed || bytes.contains(&0)))
}

/// Takes evenly spaced samples, the last at the end of the file.
fn read_samples(path: &Path, size: u64, is_binary: bool) -> io::Result<BTreeSet<Vec<u8>>> {
    let (mut file, mut samples) = (File::open(path)?, BTreeSet::new());
    let min_length = if is_binary { MIN_SUBSTRING_LENGTH } else { MIN_TEXT_LENGTH };
    // A shell's `$(cat FILE)` drops the final line break.
    let last_offset = size.saturating_sub(SAMPLE_LENGTH as u64 + 1);
    for offset in BTreeSet::from_iter((0..SAMPLE_COUNT).map(|index| last_offset * index / (SAMPLE_COUNT - 1))) {
        let mut block = Vec::new();
        file.seek(SeekFrom::Start(offset))?;
        (&mut file).take(SAMPLE_SEARCH_BYTES).read_to_end(&mut block)?;
        let block = remove_nuls(block.strip_suffix(b"\n").unwrap_or(&block));
        let is_distinctive = |sample: &&[u8]| BTreeSet::from_iter(*sample).len() >= MIN_DISTINCT_SAMPLE_BYTES;
        let mut windows = block.windows(block.len().clamp(min_length, SAMPLE_LENGTH)).step_by(SAMPLE_LENGTH / 2);
        samples.extend(windows.find(is_distinctive).map(Vec::from));
    }
    Ok(samples)
}
