//! Masking secrets in JSON, and in typed values by way of their JSON.

use std::collections::{BTreeSet, HashSet};

use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use super::{MASK, SecretFingerprints, Secrets};
use crate::model::{Error, Result};

/// A string in a JSON document, with the name of the field that holds it. An object key has no field name.
type Occurrence = (Option<String>, String);

impl Secrets {
    /// Masks every string and object key in `value`.
    pub fn mask_json(&self, value: &mut Value) {
        replace_strings(value, "", &mut |_, text| self.mask_text(text));
    }

    /// Returns `value` with its strings and map keys masked, or `None` if none holds a secret.
    ///
    /// A secret can equal a field name or an enum variant of `T`. Those are kept: they are not data, and `T` cannot
    /// represent their masked form. A value that cannot be masked is replaced by the error.
    pub fn mask_copy<T: Serialize + DeserializeOwned + From<Error>>(&self, value: &T) -> Option<T> {
        self.try_mask_copy(value).unwrap_or_else(|error| Some(error.into()))
    }

    fn try_mask_copy<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Option<T>> {
        let mut json = serde_json::to_value(value).map_err(Error::internal)?;
        // Keys and most values repeat, and each distinct string is searched once.
        let mut strings = HashSet::new();
        collect_strings(&json, &mut strings);
        let with_secret: HashSet<String> =
            strings.into_iter().filter(|text| self.mask_text(*text) != *text).map(str::to_owned).collect();
        if with_secret.is_empty() {
            return Ok(None);
        }
        let mut occurrences = BTreeSet::new();
        replace_strings(&mut json, "", &mut |field, text| {
            if with_secret.contains(text) {
                occurrences.insert((field.map(str::to_owned), text.to_owned()));
            }
            text.to_owned()
        });
        self.mask_representable::<T>(&mut json, &Vec::from_iter(occurrences));
        // serde's message can quote the value.
        serde_json::from_value(json).map(Some).map_err(|_| {
            Error::internal(format_args!("a {} that holds a secret cannot be masked", std::any::type_name::<T>()))
        })
    }

    /// Masks the sorted `occurrences`, and bisects them to skip those that `T` rejects.
    fn mask_representable<T: Serialize + DeserializeOwned>(&self, json: &mut Value, occurrences: &[Occurrence]) {
        let mut masked = json.clone();
        replace_strings(&mut masked, "", &mut |field, text| {
            let is_selected = occurrences.binary_search_by(|it| (it.0.as_deref(), &*it.1).cmp(&(field, text))).is_ok();
            if is_selected { self.mask_text(text) } else { text.to_owned() }
        });
        // A masked field name is ignored, not rejected, when the field has a default.
        let round_trip = T::deserialize(&masked).and_then(serde_json::to_value);
        if round_trip.is_ok_and(|result| count_masked_keys(&result) == count_masked_keys(&masked)) {
            *json = masked;
        } else if occurrences.len() > 1 {
            let (first, second) = occurrences.split_at(occurrences.len() / 2);
            // Keys sort first and are masked last, because a masked key changes the field name of its value.
            self.mask_representable::<T>(json, second);
            self.mask_representable::<T>(json, first);
        }
    }
}

impl SecretFingerprints {
    /// Masks every string and object key in `value`. Returns whether any held a secret.
    pub fn mask_json(&self, value: &mut Value) -> bool {
        let mut has_changed = false;
        replace_strings(value, "", &mut |_, text| {
            let masked = self.mask_text(text);
            has_changed |= masked != text;
            masked
        });
        has_changed
    }
}

/// Adds every string and object key in `value` to `strings`.
fn collect_strings<'a>(value: &'a Value, strings: &mut HashSet<&'a str>) {
    match value {
        Value::String(text) => _ = strings.insert(text),
        Value::Array(values) => values.iter().for_each(|value| collect_strings(value, strings)),
        Value::Object(fields) => {
            strings.extend(fields.keys().map(String::as_str));
            fields.values().for_each(|value| collect_strings(value, strings));
        }
        _ => {}
    }
}

/// `replace` gets the parts of each `Occurrence`. Keys that become equal get a numeric suffix, so no entry is lost.
fn replace_strings(value: &mut Value, field: &str, replace: &mut impl FnMut(Option<&str>, &str) -> String) {
    match value {
        Value::String(text) => *text = replace(Some(field), text),
        Value::Array(values) => values.iter_mut().for_each(|value| replace_strings(value, field, replace)),
        Value::Object(fields) => {
            let mut replaced = Map::new();
            for (key, mut value) in std::mem::take(fields) {
                replace_strings(&mut value, &key, replace);
                let mut key = replace(None, &key);
                while replaced.contains_key(&key) {
                    key += &format!("#{}", replaced.len() + 1);
                }
                replaced.insert(key, value);
            }
            *fields = replaced;
        }
        _ => {}
    }
}

fn count_masked_keys(value: &Value) -> usize {
    match value {
        Value::Array(values) => values.iter().map(count_masked_keys).sum(),
        Value::Object(fields) => {
            fields.iter().map(|(key, value)| usize::from(key.contains(MASK)) + count_masked_keys(value)).sum()
        }
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn keys_that_mask_to_the_same_text_keep_their_values() {
        let secrets = Secrets::new(["first-value", "second-value"].map(|value| (value.into(), String::new())));
        let mut value = json!({"first-value": 1, "second-value": ["a first-value"]});
        secrets.mask_json(&mut value);
        assert_eq!(value, json!({"[secret]": 1, "[secret]#2": ["a [secret]"]}));
    }

    #[test]
    fn value_that_cannot_be_deserialized_is_an_error() {
        let secrets = Secrets::new([("first-value".into(), String::new())]);
        assert!(secrets.try_mask_copy(&(f64::NAN, "first-value".to_owned())).is_err());
    }
}
