//! String identifiers, each with its own type.

/// Declares a newtype around `String`.
macro_rules! string_newtype {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[schemars(inline)]
        #[serde(transparent)]
        pub struct $name(pub String);

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&self.0)
            }
        }

        impl std::ops::Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.to_owned())
            }
        }
    };
}

string_newtype! {
    /// An item's id as the backlog shows it. A later plan can reuse an id.
    ItemId
}
string_newtype! {
    /// An item's persistent identity: a digest of its backlog path, id and title.
    ItemKey
}
string_newtype! {
    /// A git object id, in hexadecimal.
    Sha
}

impl ItemId {
    /// Splits `api#A1` into the ship `api` and the item id `A1`.
    pub fn split_ship_prefix(&self) -> Option<(&str, &str)> {
        let is_name = |ship: &str| ship.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_'));
        self.split_once('#').filter(|(ship, id)| !ship.is_empty() && is_name(ship) && !id.is_empty())
    }

    /// The id as a component of a ref or file name. A server's ids can contain any character.
    pub fn to_safe_name(&self) -> String {
        let name: String = self
            .chars()
            .take(64)
            .map(|c| if c.is_alphanumeric() || matches!(c, '-' | '_' | '.') { c } else { '_' })
            .collect();
        if name.contains("..") || name.ends_with('.') || name.ends_with(".lock") {
            name.replace('.', "_")
        } else {
            name
        }
    }
}

impl Sha {
    pub fn as_short(&self) -> &str {
        self.0.get(..10).unwrap_or(&self.0)
    }
}
