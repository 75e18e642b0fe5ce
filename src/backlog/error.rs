//! An error at one line of a backlog file.

use crate::model::{Error, ErrorKind};

#[derive(Debug)]
pub(super) struct ParseError {
    file_index: usize,
    line: usize,
    message: String,
    hint: Option<String>,
}

impl ParseError {
    pub fn new(line: usize, message: impl ToString, hint: impl ToString) -> Self {
        Self { hint: Some(hint.to_string()), ..Self::from_message(line, message) }
    }

    pub fn from_message(line: usize, message: impl ToString) -> Self {
        Self { file_index: 0, line, message: message.to_string(), hint: None }
    }

    pub fn with_file_index(self, file_index: usize) -> Self {
        Self { file_index, ..self }
    }

    /// Prefixes the message with `FILE:LINE`. `backlog_name` is used if `files` is empty.
    pub fn into_error(self, files: &[(String, Vec<u8>)], backlog_name: &str) -> Error {
        let name = files.get(self.file_index).map_or(backlog_name, |(name, _)| name);
        let message = format_args!("{name}:{}: {}", self.line, self.message);
        Error { hint: self.hint.clone(), ..Error::from_message(ErrorKind::Config, message) }
    }
}
