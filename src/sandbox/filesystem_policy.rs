//! The paths that a confined process may access, and hints for the denials in its output.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    model::{Error, Result},
    util::text::truncate_to_line,
};

const DENIAL_PATTERNS: [&str; 5] = ["permission denied", "eacces", "os error 13", "operation not permitted", "eperm"];

/// Every path is readable unless it is under `hidden`. Only paths under `writable` can be written.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FilesystemPolicy {
    /// Canonical paths. `readable` and `writable` take precedence.
    pub(super) hidden: Vec<PathBuf>,
    pub(super) readable: Vec<PathBuf>,
    pub(super) writable: Vec<PathBuf>,
}

impl FilesystemPolicy {
    /// Resolves the paths of `--readable` and `--writable`, which must exist.
    pub(crate) fn from_flags(readable: &[PathBuf], writable: &[PathBuf]) -> Result<Self> {
        let resolve = |flag: &str, paths: &[PathBuf]| {
            let canonicalize = |path: &PathBuf| {
                path.canonicalize().map_err(|error| {
                    Error::config(
                        format_args!("{flag} {}: {error}", path.display()),
                        "Create the path, or omit the flag",
                    )
                })
            };
            paths.iter().map(canonicalize).collect::<Result<_>>()
        };
        let (readable, writable) = (resolve("--readable", readable)?, resolve("--writable", writable)?);
        Ok(Self { hidden: Vec::new(), readable, writable })
    }

    pub(crate) fn add_readable(&mut self, path: PathBuf) {
        self.readable.push(path);
    }

    pub(super) fn is_granted(&self, path: &Path) -> bool {
        is_under(path, &self.readable) || is_under(path, &self.writable)
    }

    pub(super) fn is_hidden(&self, path: &Path) -> bool {
        is_under(path, &self.hidden) && !self.is_granted(path)
    }

    /// Whether access to `directory` would expose a hidden path.
    pub(super) fn contains_hidden_path(&self, directory: &Path) -> bool {
        self.hidden.iter().any(|hidden| hidden.starts_with(directory))
    }

    /// A hint that names the flag which allows the last denied access in `output`.
    pub(crate) fn explain_denial(&self, output: &str) -> Option<String> {
        let lines: Vec<&str> = output.lines().collect();
        let denial_index = lines
            .iter()
            .map(|line| line.to_lowercase())
            .rposition(|line| DENIAL_PATTERNS.iter().any(|pattern| line.contains(pattern)))?;
        // cargo and npm print the path a few lines before the cause.
        let words = lines[denial_index.saturating_sub(4)..=denial_index]
            .iter()
            .rev()
            .flat_map(|line| line.rsplit(|c: char| c.is_whitespace() || "'\"`‘’“”,;()[]=".contains(c)));
        let mut paths =
            words.map(|word| Path::new(word.trim_end_matches([':', '.']))).filter(|path| path.is_absolute());
        // Many messages start with the program's own path, which is not the denied one.
        match paths.find(|path| self.is_hidden(&resolve_path(path)) || which::which(path).is_err()) {
            Some(path) => self.explain_denied_path(&resolve_path(path)),
            None => {
                Some("the sandbox may have denied an access: allow it with --readable PATH or --writable PATH".into())
            }
        }
    }

    fn explain_denied_path(&self, path: &Path) -> Option<String> {
        let existing = path.ancestors().find(|path| path.exists())?;
        // If only `/` exists, `path` is probably part of a URL.
        if is_under(path, &self.writable) || existing.parent().is_none() {
            return None;
        }
        let format_path = |path: &Path| truncate_to_line(&path.to_string_lossy(), 200);
        let shown = format_path(existing);
        Some(match (self.is_hidden(path), existing == path) {
            (true, true) => format!("the sandbox hides {shown}: pass that path to --readable to allow reads"),
            (true, false) => format!("the sandbox hides {shown}, so children cannot write there"),
            // A flag applies to the whole subtree, so the hint never names a directory with a hidden path in it.
            _ if !self.contains_hidden_path(existing) => {
                format!("the sandbox may have denied a write: allow it with --writable {shown}")
            }
            _ => {
                let missing = format_path(path.ancestors().find(|path| path.parent() == Some(existing))?);
                format!("the sandbox may have denied a write: create {missing} and pass it to --writable")
            }
        })
    }
}

/// `path` as an absolute path, with symlinks resolved in its longest existing prefix.
pub(crate) fn resolve_path(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let resolve_prefix =
        |prefix: &Path| Some(prefix.canonicalize().ok()?.join(path.strip_prefix(prefix).ok()?).components().collect());
    path.ancestors().find_map(resolve_prefix).unwrap_or_else(|| path.clone())
}

fn is_under(path: &Path, roots: &[PathBuf]) -> bool {
    roots.iter().any(|root| path.starts_with(root))
}
