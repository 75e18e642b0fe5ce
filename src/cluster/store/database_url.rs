//! Parses and validates the URL of a shared ledger.

use std::path::{Path, PathBuf};

use reqwest::Url;

use crate::model::{Error, LEDGER_VARIABLE, Result};

/// sqlx silently ignores unknown parameters, which would hide a mistyped `sslmode`.
const VALUE_PARAMETERS: [&str; 9] =
    ["sslmode", "host", "hostaddr", "port", "dbname", "user", "password", "application_name", "options"];
const FILE_PARAMETERS: [&str; 3] = ["sslrootcert", "sslcert", "sslkey"];

/// A Postgres URL may contain a password, so this has no `Debug`, and `Display` omits that URL.
#[derive(Clone)]
pub enum DatabaseUrl {
    Postgres(Url),
    Sqlite(PathBuf),
}

impl DatabaseUrl {
    /// No error quotes `text`.
    pub fn parse_url(text: &str) -> Result<Self> {
        let text = text.trim();
        if let Some(path) = text.strip_prefix("sqlite:").filter(|path| path.starts_with('/')) {
            return Ok(Self::Sqlite(format!("/{}", path.trim_start_matches('/')).into()));
        }
        let is_valid = |url: &Url| {
            // With an unescaped delimiter, part of the password would be parsed and shown as the host or database.
            let first_parameter = url.query().and_then(|query| query.split('=').next()).unwrap_or_default();
            let splits_password = url.fragment().is_some() || url.path().contains('@') || first_parameter.contains('@');
            matches!(url.scheme(), "postgres" | "postgresql") && !splits_password && !url.cannot_be_a_base()
        };
        let url = Url::parse(text).ok().filter(is_valid).ok_or_else(|| {
            Error::config(
                format_args!("--ledger or {LEDGER_VARIABLE} is not a valid database URL"),
                "Write postgres://USER:PASSWORD@HOST/DATABASE, with any / ? # or @ in the password percent-encoded, \
                 or sqlite:/ABSOLUTE/PATH",
            )
        })?;
        for (name, value) in url.query_pairs().filter(|(name, _)| !VALUE_PARAMETERS.contains(&&**name)) {
            if !FILE_PARAMETERS.contains(&&*name) {
                let hint = format_args!("Use only {}, {}", VALUE_PARAMETERS.join(", "), FILE_PARAMETERS.join(", "));
                return Err(Error::config("the ledger URL has an unsupported parameter", hint));
            } else if !Path::new(&*value).is_file() {
                let hint = "Pass the path of an existing file. The system's certificates need no sslrootcert";
                return Err(Error::config(format_args!("{name} in the ledger URL is not a file"), hint));
            }
        }
        Ok(Self::Postgres(url))
    }

    pub fn get_password(&self) -> Option<String> {
        let Self::Postgres(url) = self else { return None };
        let find_in_query = || url.query_pairs().find(|(name, _)| name == "password").map(|(_, value)| value.into());
        url.password().map(Into::into).or_else(find_in_query)
    }
}

impl std::fmt::Display for DatabaseUrl {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Postgres(_) => formatter.write_str("Postgres"),
            Self::Sqlite(path) => path.display().fmt(formatter),
        }
    }
}
