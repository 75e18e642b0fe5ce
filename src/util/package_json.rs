//! The fields of an npm `package.json` that gbfleet reads.

use serde_json::Value;

use super::text::decode_text;

/// A manifest that is not valid JSON has no fields.
#[derive(Debug)]
pub struct PackageJson(Value);

impl PackageJson {
    /// A byte order mark is allowed, as npm allows it.
    pub fn from_bytes(content: impl AsRef<[u8]>) -> Self {
        Self(serde_json::from_str(&decode_text(content.as_ref())).unwrap_or_default())
    }

    /// The `packageManager` field, such as `pnpm@9.1.0`.
    pub fn get_package_manager(&self) -> Option<&str> {
        self.0["packageManager"].as_str()
    }

    pub fn get_script(&self, name: &str) -> Option<&str> {
        self.0["scripts"][name].as_str()
    }

    /// The name and command of each script.
    pub fn iter_scripts(&self) -> impl Iterator<Item = (&str, &str)> {
        let scripts = self.0["scripts"].as_object().into_iter().flatten();
        scripts.filter_map(|(name, command)| Some((name.as_str(), command.as_str()?)))
    }
}
