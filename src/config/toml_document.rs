//! A user-written TOML file: case-insensitive keys, errors with line numbers, and edits that keep comments.

use std::{
    fmt::Display,
    io::{self, Read},
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;
use toml_edit::{Document, DocumentMut, Item, TableLike};

use crate::{
    model::{Error, ErrorKind, Result, from_wire_name},
    util::{
        files::open_file,
        text::{decode_text, decode_text_strictly, find_closest_match},
        user_file::{lock_directory, replace_file},
    },
};

const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Debug)]
pub struct TomlFile {
    path: PathBuf,
    document: Document<String>,
}

impl TomlFile {
    /// Returns `None` if `path` does not exist.
    pub fn read_file(path: &Path) -> Result<Option<Self>> {
        let build_error =
            |detail: &dyn Display| Error::from_message(ErrorKind::Config, format_args!("{}: {detail}", path.display()));
        // The limit applies to the read, because a symlink to a device has no length.
        let mut bytes = Vec::new();
        match open_file(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(error) => return Err(build_error(&error)),
            Ok(length) if length as u64 > MAX_FILE_BYTES => return Err(build_error(&"exceeds the limit of 1 MiB")),
            Ok(_) => {}
        }
        let Some(text) = decode_text_strictly(&bytes) else {
            let text = decode_text(&bytes);
            let offset = text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0);
            return Err(build_located_error(path, &text, offset, "invalid UTF-8").with_hint("Save the file as UTF-8"));
        };
        Self::parse_text(path, &text).map(Some)
    }

    pub fn parse_text(path: &Path, text: &str) -> Result<Self> {
        let document = Document::parse(text.to_owned()).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let line = text.lines().nth(find_line_number(text, offset) - 1).unwrap_or_default();
            let hint = match () {
                () if line.contains('\u{a0}') => "Replace its no-break space with a regular space",
                () if line.contains('\r') => "Save the file with LF or CRLF line endings",
                () => "Write TOML, with straight quotes around strings",
            };
            build_located_error(path, text, offset, error.message()).with_hint(hint)
        })?;
        Ok(Self { path: path.to_owned(), document })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn get_root(&self) -> TomlField<'_> {
        TomlField { file: self, name: String::new(), item: self.document.as_item(), offset: 0 }
    }

    /// An error at the line that contains the byte `offset`.
    pub fn build_error(&self, offset: usize, message: impl Display) -> Error {
        build_located_error(&self.path, self.get_text(), offset, message)
    }

    pub fn get_text(&self) -> &str {
        self.document.raw()
    }

    /// Edits the file under a lock, keeping its comments and line endings. `edit` receives `None` if the file does not
    /// exist, and its result is written only if `validate` accepts it.
    pub fn rewrite_file(
        path: &Path,
        edit: impl FnOnce(Option<DocumentMut>) -> Result<DocumentMut>,
        validate: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        // Resolved first, so that a symlink to the user's dotfiles stays a symlink.
        let resolved = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let directory = resolved.parent().unwrap_or(Path::new("."));
        // The file is replaced, so the lock is on its directory.
        let _lock = lock_directory(directory)?;
        let before = Self::read_file(path)?;
        let uses_crlf = before.as_ref().is_some_and(|file| file.get_text().contains("\r\n"));
        let mut text = edit(before.map(|file| file.document.into_mut()))?.to_string();
        if uses_crlf {
            text = text.replace("\r\n", "\n").replace('\n', "\r\n");
        }
        validate(&Self::parse_text(path, &text)?)?;
        replace_file(&resolved, &text)
    }
}

fn find_line_number(text: &str, offset: usize) -> usize {
    text.as_bytes()[..offset.min(text.len())].iter().filter(|&&byte| byte == b'\n').count() + 1
}

fn build_located_error(path: &Path, text: &str, offset: usize, message: impl Display) -> Error {
    let line = find_line_number(text, offset);
    Error::from_message(ErrorKind::Config, format_args!("{}:{line}: {message}", path.display()))
}

/// A key and its value. Errors never quote the value, which may be a misplaced secret.
#[derive(Clone, Debug)]
pub struct TomlField<'a> {
    file: &'a TomlFile,
    /// Lowercase.
    name: String,
    item: &'a Item,
    offset: usize,
}

impl<'a> TomlField<'a> {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn build_error(&self, message: impl Display) -> Error {
        self.file.build_error(self.offset, message)
    }

    /// `expected` describes the valid values.
    pub fn build_value_error(&self, expected: &str) -> Error {
        self.build_error(format!("invalid value for `{}`", self.name)).with_hint(format!("Write {expected}"))
    }

    /// `known_keys` is space-separated.
    pub fn build_unknown_key_error(&self, known_keys: &str) -> Error {
        let hint = match find_closest_match(&self.name, known_keys.split(' ')) {
            Some(closest) => format!("Did you mean `{closest}`?"),
            None => format!("The keys are {}", known_keys.replace(' ', ", ")),
        };
        self.build_error(format!("unknown key `{}`", self.name)).with_hint(hint)
    }

    /// Parses the key as a variant of `K`. `known_keys` lists the variants for the error.
    pub fn parse_key<K: DeserializeOwned>(&self, known_keys: &str) -> Result<K> {
        from_wire_name(&self.name).ok_or_else(|| self.build_unknown_key_error(known_keys))
    }

    /// The fields of a table, in file order.
    pub fn list_fields(&self) -> Result<Vec<Self>> {
        let build_error = || self.build_value_error(&format!("a table, as in [{}]", self.name));
        self.list_table_fields(self.item.as_table_like().ok_or_else(build_error)?)
    }

    /// Applies `parse` to each field of a table.
    pub fn parse_each<T, C: FromIterator<T>>(&self, parse: impl FnMut(&Self) -> Result<T>) -> Result<C> {
        self.list_fields()?.iter().map(parse).collect()
    }

    fn list_table_fields(&self, table: &'a dyn TableLike) -> Result<Vec<Self>> {
        let mut fields: Vec<Self> = Vec::new();
        for (name, item) in table.iter() {
            let offset = table.key(name).and_then(|key| key.span()).map_or(self.offset, |span| span.start);
            let field = Self { file: self.file, name: name.to_lowercase(), item, offset };
            if fields.iter().any(|earlier| earlier.name == field.name) {
                return Err(field.build_error(format!("duplicate key `{}`", field.name)));
            }
            fields.push(field);
        }
        Ok(fields)
    }

    /// The fields of each table in an array of tables, which may be inline.
    pub fn list_rows(&self) -> Result<Vec<Vec<Self>>> {
        let tables: Option<Vec<&dyn TableLike>> = match self.item.as_array_of_tables() {
            Some(tables) => Some(tables.iter().map(|table| table as _).collect()),
            None => self
                .item
                .as_array()
                .and_then(|array| array.iter().map(|value| Some(value.as_inline_table()? as _)).collect()),
        };
        let tables = tables.ok_or_else(|| self.build_value_error("an array of tables"))?;
        tables.into_iter().map(|table| self.list_table_fields(table)).collect()
    }

    pub fn parse_string(&self) -> Result<String> {
        self.item.as_str().map(|text| text.trim().to_owned()).ok_or_else(|| self.build_value_error("a quoted string"))
    }

    /// Also accepts a single string, as a list of one.
    pub fn parse_string_list(&self) -> Result<Vec<String>> {
        let array =
            self.item.as_array().map(|array| array.iter().map(|value| value.as_str().map(Into::into)).collect());
        let strings = array.unwrap_or_else(|| Some(vec![self.item.as_str()?.to_owned()]));
        strings.ok_or_else(|| self.build_value_error("an array of strings, as in [\"a\", \"b\"]"))
    }

    pub fn parse_bool(&self) -> Result<bool> {
        self.item.as_bool().ok_or_else(|| self.build_value_error("true or false"))
    }

    pub fn parse_integer<T: TryFrom<i64>>(&self, min: i64) -> Result<T> {
        let number = self.item.as_integer().filter(|&number| number >= min).and_then(|number| number.try_into().ok());
        number.ok_or_else(|| self.build_value_error(&format!("an integer of at least {min}")))
    }

    /// Parses the value as a variant of `T`. `choices` lists the variants for the error.
    pub fn parse_enum<T: DeserializeOwned>(&self, choices: &str) -> Result<T> {
        self.item.as_str().and_then(from_wire_name).ok_or_else(|| self.build_value_error(choices))
    }
}
