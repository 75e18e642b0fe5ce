//! Salted digests that find a wave's secrets in text without storing their values.
//!
//! A later `gbfleet logs` runs without the wave's environment, and the ledger must not store the values.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use serde::{Deserialize, Serialize};

use super::{
    MIN_SECRET_LENGTH, MIN_SUBSTRING_LENGTH, Secrets,
    encodings::{Encoding, search_views},
    find_seat_tokens, is_delimited, list_forms, mask_ranges,
};
use crate::util::text::compute_digest;

/// By a 16-bit hash of a secret's first bytes: its length and digest.
type DigestTable = BTreeMap<u16, BTreeSet<(usize, String)>>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SecretFingerprints {
    salt: u64,
    /// Keyed by the first `MIN_SUBSTRING_LENGTH` bytes.
    by_start: DigestTable,
    /// Shorter values, keyed by the first `MIN_SECRET_LENGTH` bytes.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    short_by_start: DigestTable,
}

impl SecretFingerprints {
    pub fn new(secrets: &Secrets, salt: u64) -> Self {
        let mut fingerprints = Self { salt, ..Self::default() };
        for value in secrets.list_values() {
            // Logs are read line by line, and a patch prefixes each line.
            let lines = value.lines().filter(|line| line.len() >= MIN_SUBSTRING_LENGTH).map(Vec::from);
            for form in list_forms(value).into_iter().chain(lines) {
                let is_short = form.len() < MIN_SUBSTRING_LENGTH;
                let key =
                    fingerprints.hash_prefix(&form[..if is_short { MIN_SECRET_LENGTH } else { MIN_SUBSTRING_LENGTH }]);
                let fingerprint = (form.len(), fingerprints.compute_salted_digest(&form));
                let table = if is_short { &mut fingerprints.short_by_start } else { &mut fingerprints.by_start };
                table.entry(key).or_default().insert(fingerprint);
            }
        }
        fingerprints
    }

    /// Both must come from one ledger, so that they have the same salt.
    pub fn merge_fingerprints(mut self, other: Self) -> Self {
        for (table, added) in [(&mut self.by_start, other.by_start), (&mut self.short_by_start, other.short_by_start)] {
            added.into_iter().for_each(|(key, fingerprints)| table.entry(key).or_default().extend(fingerprints));
        }
        Self { salt: other.salt, ..self }
    }

    /// Masks the same values as the `Secrets` that these were built from.
    pub fn mask_text(&self, text: &str) -> String {
        let search = |view: &[u8], encoding| [self.find_values(view, encoding), find_seat_tokens(view)].concat();
        mask_ranges(text, search_views(text.as_bytes(), search))
    }

    /// The range of each secret in one view of a text.
    pub fn find_values(&self, view: &[u8], encoding: Encoding) -> Vec<Range<usize>> {
        let mut ranges = Vec::new();
        let tables = [(&self.by_start, MIN_SUBSTRING_LENGTH), (&self.short_by_start, MIN_SECRET_LENGTH)];
        for (table, prefix_length) in tables.into_iter().filter(|(table, _)| !table.is_empty()) {
            for (start, prefix) in view.windows(prefix_length).enumerate() {
                let Some(fingerprints) = table.get(&self.hash_prefix(prefix)) else { continue };
                // Many values can share a prefix, so each length is hashed once.
                let find_length_after =
                    |length: usize| Some(fingerprints.range((length + 1, String::new())..).next()?.0);
                let lengths = std::iter::successors(find_length_after(0), |&length| find_length_after(length));
                ranges.extend(lengths.map(|length| start..start + length).filter(|range| {
                    view.get(range.clone())
                        .is_some_and(|value| fingerprints.contains(&(value.len(), self.compute_salted_digest(value))))
                        && is_delimited(view, range.clone(), encoding)
                }));
            }
        }
        ranges
    }

    /// `prefix` has at most 8 bytes.
    fn hash_prefix(&self, prefix: &[u8]) -> u16 {
        const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
        let mut bytes = [0; 8];
        bytes[..prefix.len()].copy_from_slice(prefix);
        ((u64::from_le_bytes(bytes) ^ self.salt).wrapping_mul(MULTIPLIER) >> 48) as u16
    }

    fn compute_salted_digest(&self, value: &[u8]) -> String {
        compute_digest([&self.salt.to_le_bytes()[..], value])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secret_is_masked_in_plain_json_and_multiline_forms() {
        let values = ["hunter2-é-1", "hunter2-é-1-longer", "first \"line\"\nsecond line"];
        let fingerprints = SecretFingerprints::new(&Secrets::new(values.map(|value| (value.into(), String::new()))), 7);
        assert_eq!(
            fingerprints.mask_text("é hunter2-é-1-longer, hunter2-é-1 hunter2-é-2"),
            "é [secret], [secret] hunter2-é-2"
        );
        assert_eq!(fingerprints.mask_text(&serde_json::json!([values[2]]).to_string()), r#"["[secret]"]"#);
        assert_eq!(fingerprints.mask_text("+first \"line\"\n+second line\n"), "+[secret]\n+[secret]\n");
        assert!(!serde_json::to_string(&fingerprints).unwrap().contains("hunter2"));
    }
}
