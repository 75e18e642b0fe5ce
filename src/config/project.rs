//! `gbfleet.toml`. A commit can change it, so none of its keys grants a child more access.

use std::{
    fs,
    io::{self, Write},
    path::{Component, Path, PathBuf},
};

use toml_edit::Value;

use super::toml_document::{TomlField, TomlFile};
use crate::model::{Error, PathContext, Result};

pub const PROJECT_FILE: &str = "gbfleet.toml";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProjectConfig {
    pub backlog: Option<PathBuf>,
    pub verify: Option<String>,
    pub setup: Option<String>,
    pub keep: Option<Vec<String>>,
}

impl ProjectConfig {
    /// A missing file gives the defaults.
    pub fn load_file(root: &Path) -> Result<Self> {
        let mut project = Self::default();
        if let Some(file) = TomlFile::read_file(&root.join(PROJECT_FILE))? {
            file.get_root().list_fields()?.iter().try_for_each(|field| project.apply_field(root, field))?;
        }
        Ok(project)
    }

    /// Creates the file and returns its text. An unset key is written as a comment.
    pub fn create_file(&self, root: &Path) -> Result<String> {
        let backlog = self.backlog.as_ref().map(|path| path.to_string_lossy());
        if let Some(path) = backlog.as_ref().filter(|path| normalize_contained_path(path).is_none()) {
            let message = format_args!("cannot write backlog {path} to {PROJECT_FILE}: it is outside the repository");
            return Err(Error::config(message, "Omit --backlog here, and pass it to each wave"));
        }
        let format_line = |key: &str, value: Option<&str>, example: &str| match value {
            Some(value) => format!("{key} = {}\n", Value::from(value)),
            None => format!("# {key} = \"{example}\"\n"),
        };
        let text = format_line("backlog", backlog.as_deref(), "BACKLOG.md")
            + &format_line("setup", self.setup.as_deref(), "a command that prepares a new checkout")
            + &format_line("verify", self.verify.as_deref(), "a command that must pass before work lands");
        match fs::File::create_new(root.join(PROJECT_FILE)).and_then(|mut file| file.write_all(text.as_bytes())) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                Err(Error::config(format_args!("{PROJECT_FILE} already exists"), "Edit it, or delete it first"))
            }
            result => result.with_path(&root.join(PROJECT_FILE)).map(|()| text),
        }
    }

    fn apply_field(&mut self, root: &Path, field: &TomlField<'_>) -> Result<()> {
        let parse_command = || field.parse_string().map_err(|_| field.build_value_error("a shell command in quotes"));
        match field.name() {
            "verify" if parse_command()?.is_empty() => {
                return Err(field.build_value_error("a command, or pass --no-verify"));
            }
            "verify" => self.verify = Some(parse_command()?),
            "setup" => self.setup = Some(parse_command()?),
            "backlog" => {
                let path = field.parse_string().ok().and_then(|text| Some(root.join(normalize_contained_path(&text)?)));
                let path =
                    path.filter(|path| path.canonicalize().ok().is_none_or(|resolved| resolved.starts_with(root)));
                let expected = "a quoted path inside the repository; --backlog accepts any file";
                self.backlog = Some(path.ok_or_else(|| field.build_value_error(expected))?);
            }
            "keep" => {
                let texts = field.parse_string_list().ok();
                let paths = texts.and_then(|texts| texts.iter().map(|text| normalize_contained_path(text)).collect());
                let expected = "a list of directories inside the repository, such as [\"target\"]";
                self.keep = Some(paths.ok_or_else(|| field.build_value_error(expected))?);
            }
            _ => return Err(field.build_unknown_key_error("backlog verify setup keep")),
        }
        Ok(())
    }
}

/// Normalizes a relative `path`. `None` if it is empty or absolute, or has a `..` or `.git` component.
fn normalize_contained_path(path: &str) -> Option<String> {
    let path = path.trim().replace('\\', "/");
    let names = Path::new(&path).components().filter(|part| *part != Component::CurDir).map(|part| match part {
        Component::Normal(name) if name != ".git" => name.to_str(),
        _ => None,
    });
    names.collect::<Option<Vec<_>>>().map(|names| names.join("/")).filter(|path| !path.is_empty())
}
