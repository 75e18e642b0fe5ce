//! Lenient accessors for the server's JSON, in which any field can be missing or null.

use serde_json::Value;

/// Returns "" unless `value` is a string.
pub(super) fn as_text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn as_nonempty(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

/// Yields nothing unless `value` is an array.
pub(super) fn iter_array(value: &Value) -> std::slice::Iter<'_, Value> {
    value.as_array().map_or(&[][..], Vec::as_slice).iter()
}

pub(super) fn remove_field(object: &mut Value, name: &str) -> Option<Value> {
    object.as_object_mut()?.remove(name)
}

pub(super) fn remove_null_fields(mut object: Value) -> Value {
    object.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    object
}
