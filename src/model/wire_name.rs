//! Conversions between unit enum variants and their serialized names.

use serde::Serialize;

/// The serialized name of a unit enum variant.
pub fn to_wire_name(value: impl Serialize) -> String {
    match serde_json::to_value(value) {
        Ok(serde_json::Value::String(name)) => name,
        _ => String::new(),
    }
}

/// The unit enum variant with this serialized name, in any letter case.
pub fn from_wire_name<T: serde::de::DeserializeOwned>(name: &str) -> Option<T> {
    serde_json::from_value(name.trim().to_lowercase().into()).ok()
}
