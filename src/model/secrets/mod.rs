//! Secret values: masking them in text, and finding them in a change.

pub mod encodings;
mod fingerprints;
mod json;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::{Arc, LazyLock},
};

use aho_corasick::{AhoCorasick, AhoCorasickKind};
pub use fingerprints::SecretFingerprints;
use regex::bytes::Regex;

use self::encodings::{Encoding, remove_nuls, search_views};
use super::{Error, Result};
use crate::util::text::compile_pattern;

/// The prefix of each relay token, by which a token is detected without being stored.
pub const SEAT_TOKEN_PREFIX: &str = "gbfleet_seat_";
/// gbfleet's own credentials, which are removed from every child's environment.
pub const OWN_SECRET_VARIABLES: [&str; 2] = ["GBFLEET_API_KEY", LEDGER_VARIABLE];
pub const LEDGER_VARIABLE: &str = "GBFLEET_LEDGER";
const MASK: &str = "[secret]";
/// A shorter value occurs inside ordinary words, so it matches only as a whole word.
pub const MIN_SUBSTRING_LENGTH: usize = 8;
/// A shorter value is not searched for.
pub const MIN_SECRET_LENGTH: usize = 4;

/// A DFA searches faster than an NFA, but takes up to 1 KiB for each byte of its patterns.
const MAX_DFA_PATTERN_BYTES: usize = 4 << 10;

/// Credentials that have a recognizable format: a description and a pattern for each.
const WELL_KNOWN_PATTERNS: [(&str, &str); 9] = [
    ("a private key", r"-----BEGIN (?:[A-Z0-9]+ )*PRIVATE KEY(?: BLOCK)?-----"),
    ("a GitHub token", r"\b(?:gh[pousr]_[A-Za-z0-9]{36}|github_pat_[A-Za-z0-9_]{60})"),
    ("a GitLab token", r"\bglpat-[A-Za-z0-9_-]{20}"),
    ("a model provider's key", r"\bsk-(?:(?:ant|proj|svcacct|or)-[A-Za-z0-9_-]{32}|[A-Za-z0-9]{48})"),
    ("an AWS access key", r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b"),
    ("a Google API key", r"\bAIza[A-Za-z0-9_-]{35}"),
    ("a Slack token", r"\bxox[abprs]-[0-9]{8}[A-Za-z0-9-]{16}"),
    ("a Stripe key", r"\b[rs]k_live_[A-Za-z0-9]{20}"),
    ("a package registry's token", r"\b(?:npm_[A-Za-z0-9]{36}|pypi-AgE[A-Za-z0-9_-]{50})"),
];

/// Each well-known kind of credential in the content, with its first bytes.
pub fn find_well_known_credentials(content: &[u8]) -> impl Iterator<Item = (&'static str, &[u8])> {
    static ANY: LazyLock<Regex> =
        LazyLock::new(|| compile_pattern(&WELL_KNOWN_PATTERNS.map(|(_, pattern)| format!("({pattern})")).join("|")));
    ANY.captures_iter(content).filter_map(|found| {
        (1..).zip(WELL_KNOWN_PATTERNS).find_map(|(group, (kind, _))| Some((kind, found.get(group)?.as_bytes())))
    })
}

/// Masks each word that starts with a well-known credential, and the user information of each URL.
pub fn mask_credential_patterns(text: &str) -> String {
    static PATTERN: LazyLock<Regex> = LazyLock::new(|| {
        let credentials = WELL_KNOWN_PATTERNS.map(|(_, pattern)| pattern).join("|");
        compile_pattern(&format!(r"((?:{credentials})[\w-]*)|://([^/\s]+)@"))
    });
    let matches = PATTERN.captures_iter(text.as_bytes()).filter_map(|groups| groups.get(1).or(groups.get(2)));
    mask_ranges(text, matches.map(|found| found.range()).collect())
}

/// Whether a variable, field or flag with this name is likely to hold a secret.
pub fn is_secret_name(name: &str) -> bool {
    let name = name.to_lowercase();
    ["key", "token", "secret", "passw", "passphrase", "credential", "mnemonic"].iter().any(|sign| name.contains(sign))
        || name.split(|c: char| !c.is_alphanumeric()).any(|word| matches!(word, "pat" | "pass" | "pwd"))
}

/// Identifies copies of a `--copy` file by fragments of its content.
#[derive(Clone, Debug)]
pub struct FileSignature {
    /// The file's description in messages.
    pub source: String,
    /// They hold no NUL bytes.
    pub samples: BTreeSet<Vec<u8>>,
    /// How many of `samples` a copy holds, at least.
    pub required_count: usize,
    /// If set, an unencoded copy also has exactly this many bytes.
    pub exact_size: Option<u64>,
}

/// What `Secrets::scan_view` has found in one file so far.
#[derive(Debug, Default)]
pub struct SecretMatches {
    /// Each value, with its source.
    values: BTreeMap<Vec<u8>, String>,
    samples: BTreeSet<Vec<u8>>,
    has_encoded_sample: bool,
}

impl SecretMatches {
    pub fn contains_value(&self, value: &str) -> bool {
        self.values.contains_key(value.as_bytes())
    }

    /// Whether enough of the signature's samples were found.
    pub fn contains_file(&self, signature: &FileSignature) -> bool {
        signature.samples.intersection(&self.samples).count() >= signature.required_count
    }
}

/// The secret values that gbfleet holds or has passed to a child.
#[derive(Clone, Default)]
pub struct Secrets(Arc<SecretIndex>);

#[derive(Default)]
struct SecretIndex {
    /// Each value, with its source.
    values: Vec<(String, String)>,
    signatures: Vec<FileSignature>,
    /// By pattern: an index into `values`. The patterns after these are samples.
    value_indices: Vec<usize>,
    /// `None` if there are no patterns. After a build error, every scan fails and every text is masked whole.
    automaton: Option<Result<AhoCorasick>>,
}

impl Secrets {
    /// Takes each value with the name of its source. Ignores those shorter than `MIN_SUBSTRING_LENGTH`.
    pub fn new(values: impl IntoIterator<Item = (String, String)>) -> Self {
        Self::with_signatures(values.into_iter().filter(|(value, _)| value.len() >= MIN_SUBSTRING_LENGTH), Vec::new())
    }

    /// As `new`, for a caller that has vetted its short values: those from `MIN_SECRET_LENGTH` bytes are kept.
    pub fn with_signatures(values: impl IntoIterator<Item = (String, String)>, signatures: Vec<FileSignature>) -> Self {
        let values = values.into_iter().filter(|(value, _)| value.len() >= MIN_SECRET_LENGTH);
        let values = Vec::from_iter(BTreeMap::from_iter(values));
        let forms = values
            .iter()
            .enumerate()
            .flat_map(|(index, (value, _))| list_forms(value).into_iter().map(move |form| (index, form)));
        let (value_indices, mut patterns): (Vec<usize>, Vec<Vec<u8>>) = forms.unzip();
        patterns.extend(BTreeSet::from_iter(signatures.iter().flat_map(|it| &it.samples)).into_iter().cloned());
        let automaton = (!patterns.is_empty()).then(|| {
            let is_large = patterns.iter().map(Vec::len).sum::<usize>() > MAX_DFA_PATTERN_BYTES;
            AhoCorasick::builder()
                .kind(is_large.then_some(AhoCorasickKind::ContiguousNFA))
                .build(&patterns)
                .map_err(|error| Error::internal(format_args!("cannot build the secret search automaton: {error}")))
        });
        Self(Arc::new(SecretIndex { values, signatures, value_indices, automaton }))
    }

    pub(super) fn list_values(&self) -> impl Iterator<Item = &str> {
        self.0.values.iter().map(|(value, _)| value.as_str())
    }

    /// Replaces each secret, in any encoding that `search_views` decodes.
    pub fn mask_in_place(&self, text: &mut String) {
        match self.scan_views(text.as_bytes(), &mut SecretMatches::default(), &mut |_| {}) {
            Ok(ranges) if ranges.is_empty() => {}
            Ok(ranges) => *text = mask_ranges(text, ranges),
            Err(_) => *text = MASK.to_owned(),
        }
    }

    pub fn mask_text(&self, text: impl Into<String>) -> String {
        let mut text = text.into();
        self.mask_in_place(&mut text);
        text
    }

    /// Calls `scan_view` and `inspect` on each view of `content`. Returns the range of each value in `content`.
    pub fn scan_views(
        &self,
        content: &[u8],
        matches: &mut SecretMatches,
        inspect: &mut dyn FnMut(&[u8]),
    ) -> Result<Vec<Range<usize>>> {
        let mut failure = None;
        let ranges = search_views(content, |view, encoding| {
            inspect(view);
            self.scan_view(view, encoding, matches).map_err(|error| failure = Some(error)).unwrap_or_default()
        });
        failure.map_or(Ok(ranges), Err)
    }

    /// Adds what one view of a file holds to `matches`. Returns the range of each value in `view`.
    pub fn scan_view(&self, view: &[u8], encoding: Encoding, matches: &mut SecretMatches) -> Result<Vec<Range<usize>>> {
        let mut ranges = find_seat_tokens(view);
        matches.values.extend(ranges.iter().map(|range| (view[range.clone()].to_vec(), "the seat's token".into())));
        let Some(automaton) = &self.0.automaton else { return Ok(ranges) };
        for found in automaton.as_ref().map_err(Clone::clone)?.find_overlapping_iter(view) {
            let Some(&value_index) = self.0.value_indices.get(found.pattern().as_usize()) else {
                matches.samples.insert(view[found.range()].to_vec());
                matches.has_encoded_sample |= encoding != Encoding::Plain;
                continue;
            };
            if is_delimited(view, found.range(), encoding) {
                let (value, source) = &self.0.values[value_index];
                matches.values.entry(value.clone().into_bytes()).or_insert_with(|| source.clone());
                ranges.push(found.range());
            }
        }
        Ok(ranges)
    }

    /// The secrets in a file of `size` bytes: a key that identifies each, and its source.
    pub fn resolve_matches(&self, matches: SecretMatches, size: u64) -> BTreeMap<Vec<u8>, String> {
        let is_copied = |signature: &&FileSignature| {
            matches.contains_file(signature)
                && (matches.has_encoded_sample || signature.exact_size.is_none_or(|expected| expected == size))
        };
        let signatures = if matches.samples.is_empty() { &[] } else { &self.0.signatures[..] };
        let copies: Vec<_> = signatures.iter().filter(is_copied).map(|it| it.source.clone()).collect();
        let mut found = matches.values;
        found.extend(copies.into_iter().map(|source| (source.clone().into_bytes(), source)));
        found
    }
}

impl std::fmt::Debug for Secrets {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Secrets({})", self.0.values.len())
    }
}

/// The byte strings that stand for `value` in a view: itself, its JSON escape, and its UTF-16 forms without NULs.
pub(super) fn list_forms(value: &str) -> BTreeSet<Vec<u8>> {
    let quoted = serde_json::Value::from(value).to_string();
    let mut forms = BTreeSet::from([value.into(), quoted[1..quoted.len() - 1].into()]);
    if !value.is_ascii() {
        for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
            forms.insert(remove_nuls(&Vec::from_iter(value.encode_utf16().flat_map(to_bytes))));
        }
    }
    forms.retain(|form: &Vec<u8>| form.len() >= MIN_SECRET_LENGTH);
    forms
}

/// Whether a match counts: a short one must be a whole word, except among the arbitrary bytes of decoded base64.
pub(super) fn is_delimited(view: &[u8], range: Range<usize>, encoding: Encoding) -> bool {
    let starts_word = match &view[..range.start] {
        [.., b'\\', b'n' | b'r' | b't'] => true,
        before => !before.last().is_some_and(u8::is_ascii_alphanumeric),
    };
    range.len() >= MIN_SUBSTRING_LENGTH
        || encoding == Encoding::Base64
        || (starts_word && !view.get(range.end).is_some_and(u8::is_ascii_alphanumeric))
}

pub(super) fn find_seat_tokens(view: &[u8]) -> Vec<Range<usize>> {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| compile_pattern(&format!("{SEAT_TOKEN_PREFIX}[0-9a-f]{{32}}")));
    TOKEN.find_iter(view).map(|found| found.range()).collect()
}

/// Replaces each of `ranges` with `MASK`. Overlapping ranges get one mask.
pub(super) fn mask_ranges(text: &str, mut ranges: Vec<Range<usize>>) -> String {
    ranges.sort_by_key(|range| range.start);
    let (mut masked, mut offset) = (String::with_capacity(text.len()), 0);
    for range in ranges {
        let start = text.floor_char_boundary(range.start);
        if start >= offset {
            masked.extend([&text[offset..start], MASK]);
        }
        offset = offset.max(text.ceil_char_boundary(range.end));
    }
    masked + &text[offset..]
}

#[cfg(test)]
mod tests {
    use base64::{
        Engine,
        engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
    };

    use super::*;

    const VALUE: &str = "k3y???>>>~~~value";

    fn build_secrets(value: &str) -> Secrets {
        Secrets::with_signatures([(value.to_owned(), String::new())], Vec::new())
    }

    #[test]
    fn base64_is_masked_at_every_alignment_and_line_width() {
        for (prefix, engine) in ["", "a", "ab"].into_iter().flat_map(|it| [(it, STANDARD), (it, URL_SAFE_NO_PAD)]) {
            let encoded = engine.encode(format!("{prefix}{VALUE}"));
            for (width, separator) in (1..30).flat_map(|width| ["\n", "\r\n  ", "\\n"].map(|it| (width, it))) {
                let lines = Vec::from_iter(encoded.as_bytes().chunks(width).map(String::from_utf8_lossy));
                let masked = build_secrets(VALUE).mask_text(format!("é: {}.", lines.join(separator)));
                let (before, after) = masked.split_once(MASK).unwrap_or_else(|| panic!("{masked} has no mask"));
                let count_symbols = |text: &str| text.replace(separator, "").replace(['=', '.'], "").len();
                assert_eq!((count_symbols(before), count_symbols(after)), ("é: ".len() + prefix.len(), 0), "{masked}");
            }
        }
    }

    #[test]
    fn short_value_is_masked_only_as_a_whole_word() {
        let masked = build_secrets("hunter2").mask_text("hunter2 hunter22 ahunter2 user:hunter2@host");
        assert_eq!(masked, "[secret] hunter22 ahunter2 user:[secret]@host");
    }

    #[test]
    fn url_passwords_and_well_known_credentials_are_masked_by_pattern() {
        let text = format!("https://me:p@ss@host/a@b glpat-{} end", "x".repeat(26));
        assert_eq!(mask_credential_patterns(&text), "https://[secret]@host/a@b [secret] end");
    }

    #[test]
    fn failed_automaton_fails_scans_and_masks_all_text() {
        let automaton = Some(Err(Error::internal("too many states")));
        let secrets = Secrets(Arc::new(SecretIndex { automaton, ..SecretIndex::default() }));
        assert!(secrets.scan_view(b"text", Encoding::Plain, &mut SecretMatches::default()).is_err());
        assert_eq!(secrets.mask_text("text"), MASK);
    }
}
