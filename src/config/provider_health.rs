//! `providers.json`: the health of each provider account. It is per user, so it applies across waves and repositories.

use std::{collections::BTreeMap, io, path::PathBuf};

use etcetera::BaseStrategy;
use jiff::Timestamp;

use super::directories::find_user_directories;
use crate::{
    model::{Error, HealthState, PathContext, ProviderHealth, Result},
    util::{
        files::read_bytes,
        user_file::{lock_directory, replace_file},
    },
};

#[derive(Clone, Debug)]
pub struct HealthFile(PathBuf);

impl HealthFile {
    pub fn for_current_user() -> Result<Self> {
        let user = find_user_directories()?;
        Ok(Self(user.state_dir().unwrap_or_else(|| user.data_dir()).join("gbfleet/providers.json")))
    }

    /// The entries that are still active at `now`, by account key.
    pub fn read_entries(&self, now: Timestamp) -> Result<BTreeMap<String, ProviderHealth>> {
        let bytes = match read_bytes(&self.0) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                return Ok(BTreeMap::new());
            }
            result => result.with_path(&self.0)?,
        };
        let mut entries: BTreeMap<String, ProviderHealth> = serde_json::from_slice(&bytes).map_err(|error| {
            Error::config(format_args!("{}: {error}", self.0.display()), "Delete it, which enables every provider")
        })?;
        entries.retain(|_, health| health.is_active_at(now));
        Ok(entries)
    }

    /// A warning never replaces a rate limit, and neither replaces a disabled state.
    pub fn record_health(&self, account_key: &str, health: &ProviderHealth) -> Result<()> {
        let get_severity = |health: &ProviderHealth| match health.state {
            HealthState::Warned { .. } => 0,
            HealthState::RateLimited { .. } => 1,
            HealthState::Disabled { .. } => 2,
        };
        let has_expired =
            matches!(health.state, HealthState::RateLimited { resets_at: Some(reset), .. } if reset <= health.at);
        if has_expired || matches!(health.state, HealthState::Disabled { is_persistent: false, .. }) {
            return Ok(());
        }
        self.update_entries(health.at, |entries| {
            let is_more_severe = |existing: &ProviderHealth| {
                let still_applies = existing.fingerprint == health.fingerprint
                    || matches!(existing.state, HealthState::Disabled { .. });
                still_applies && get_severity(existing) > get_severity(health)
            };
            if !entries.get(account_key).is_some_and(is_more_severe) {
                entries.insert(account_key.to_owned(), health.clone());
            }
        })
    }

    /// Removes and returns the entries of `name`, which is an account key or a provider.
    pub fn clear_entries(&self, name: &str, now: Timestamp) -> Result<Vec<(String, ProviderHealth)>> {
        let is_match = |account_key: &String| account_key == name || account_key.split('@').next() == Some(name);
        self.update_entries(now, |entries| entries.extract_if(.., |account_key, _| is_match(account_key)).collect())
    }

    fn update_entries<T>(
        &self,
        now: Timestamp,
        edit: impl FnOnce(&mut BTreeMap<String, ProviderHealth>) -> T,
    ) -> Result<T> {
        let directory = self.0.parent().unwrap_or(&self.0);
        let _lock = lock_directory(directory)?;
        let mut entries = self.read_entries(now)?;
        let result = edit(&mut entries);
        let json = serde_json::to_string_pretty(&entries).map_err(Error::internal)?;
        replace_file(&self.0, &json).map(|()| result)
    }
}
