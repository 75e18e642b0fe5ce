//! How much of a filesystem policy this machine enforces.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SandboxLevel {
    Full,
    /// File access is restricted. The value lists what the kernel cannot restrict.
    Partial(&'static str),
    /// The value is the reason.
    None(&'static str),
}

impl SandboxLevel {
    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Full => "full",
            Self::Partial(_) => "partial",
            Self::None(_) => "none",
        }
    }
}

impl fmt::Display for SandboxLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Full => write!(f, "children are confined by Landlock; network access is not restricted"),
            Self::Partial(gaps) => {
                write!(f, "children are confined by Landlock, but this kernel does not restrict {gaps}")
            }
            Self::None(reason) => {
                write!(f, "children are not confined, and have all of your file permissions: {reason}")
            }
        }
    }
}
