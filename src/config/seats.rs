//! Parses the seats file: one `CODE [item=ID] [role=worker|reviewer]` per line.
//!
//! A code is a credential, and any word of a malformed line may be a code, so no error quotes the file.

use std::{
    collections::BTreeMap,
    io::{self, Read},
    path::Path,
};

use crate::{
    model::{Error, Result, SeatLine, SeatRole},
    util::{
        files::TimeoutReader,
        text::{decode_text, sanitize_text},
    },
};

const MAX_FILE_BYTES: usize = 1 << 20;
const SYNTAX_HINT: &str = "Write one seat per line, as CODE [item=ID] [role=worker|reviewer]";

/// A `path` of `-` reads stdin. An empty file is valid, because only some commands need a seat.
pub fn read_seats_file(path: &Path) -> Result<Vec<SeatLine>> {
    let display_path = sanitize_text(&path.to_string_lossy());
    let (name, reader): (&str, io::Result<Box<dyn Read>>) = match &*display_path {
        "-" => ("stdin", Ok(Box::new(io::stdin()))),
        // The argument may be a seat code passed in place of a path.
        name if !name.contains(['/', '.']) && !path.exists() => ("the seats file", Err(io::ErrorKind::NotFound.into())),
        name => (name, TimeoutReader::open(path).map(|file| Box::new(file) as _)),
    };
    let mut bytes = Vec::new();
    reader.and_then(|reader| reader.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)).map_err(|error| {
        Error::config(format_args!("{name}: {error}"), "Pass a readable file to --seats-file, or - for stdin")
    })?;
    parse_seats(name, &bytes)
}

fn parse_seats(name: &str, bytes: &[u8]) -> Result<Vec<SeatLine>> {
    if bytes.len() > MAX_FILE_BYTES {
        return Err(Error::config(format_args!("{name} exceeds the seats file limit of 1 MiB"), SYNTAX_HINT));
    }
    let text = decode_text(bytes).replace("\r\n", "\n");
    let mut seats = Vec::new();
    let mut first_lines = BTreeMap::new();
    for (line, text) in (1..).zip(text.split(['\n', '\r'])) {
        let build_error = |message: &str, hint: &str| Error::config(format_args!("{name}:{line}: {message}"), hint);
        // Files concatenated with `cat` have a BOM at the start of each part.
        let text = text.trim_start_matches('\u{feff}').trim();
        if text.is_empty() || text.starts_with('#') {
            continue;
        }
        let seat = parse_seat_line(line, text).map_err(|(message, hint)| build_error(&message, hint))?;
        for (field, value) in [("code", Some(&*seat.code)), ("item", seat.item.as_deref())] {
            // The server compares codes case-insensitively.
            if let Some(first) = value.and_then(|value| first_lines.insert((field, value.to_uppercase()), line)) {
                return Err(build_error(
                    &format!("duplicate {field}, also on line {first}"),
                    "Delete one of the two lines",
                ));
            }
        }
        seats.push(seat);
    }
    Ok(seats)
}

fn parse_seat_line(line: usize, text: &str) -> Result<SeatLine, (String, &'static str)> {
    if text.contains(['\0', char::REPLACEMENT_CHARACTER]) {
        return Err(("invalid UTF-8".into(), "Save the file as UTF-8"));
    }
    let mut words = text.split_whitespace();
    let code = words.next().filter(|word| is_bare_word(word));
    let code = code.ok_or(("the first word is not a bare seat code".into(), SYNTAX_HINT))?;
    let mut seat = SeatLine { line, code: code.to_owned(), item: None, role: None };
    for (word_number, word) in (2..).zip(words) {
        let build_error = |message: &str, hint| (format!("word {word_number} {message}"), hint);
        let (key, value) = word.split_once('=').unwrap_or((word, ""));
        let is_duplicate = match (&*key.to_lowercase(), &*value.to_lowercase()) {
            ("item", _) if is_bare_word(value) => seat.item.replace(value.into()).is_some(),
            ("item", _) => {
                return Err(build_error("has an invalid item id", "Write it as item=ID, with no spaces or quotes"));
            }
            ("role", "worker") => seat.role.replace(SeatRole::Worker).is_some(),
            ("role", "reviewer") => seat.role.replace(SeatRole::Reviewer).is_some(),
            ("role", _) => return Err(build_error("has an invalid role", "Write role=worker or role=reviewer")),
            _ if word.starts_with('#') => {
                return Err(build_error("begins a comment", "Put the comment on its own line"));
            }
            _ => return Err(build_error("is neither item=ID nor role=ROLE", SYNTAX_HINT)),
        };
        if is_duplicate {
            return Err(build_error("repeats a field of this seat", "Delete one"));
        }
    }
    Ok(seat)
}

/// The server defines the format of codes and ids, so this rejects only stray punctuation and non-ASCII text.
fn is_bare_word(word: &str) -> bool {
    word.contains(|c: char| c.is_ascii_alphanumeric())
        && word.chars().all(|c| c.is_ascii_graphic() && !"=,;|#\"'`<>[]{}".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    const VALID_FILE: &str = "# seats\nWORKER-K48BN2\n\nWORKER-Q7 item=DEMO-1 role=worker\nREVIEWER-Z9 role=reviewer\n";

    fn format_seats(bytes: &[u8]) -> Vec<String> {
        let seats = parse_seats("seats", bytes).unwrap();
        seats
            .iter()
            .map(|seat| format!("{} {} {:?} {:?}", seat.line, seat.code, seat.item.as_deref(), seat.role))
            .collect()
    }

    #[test]
    fn parses_any_encoding_and_line_ending() {
        let expected = [
            "2 WORKER-K48BN2 None None",
            "4 WORKER-Q7 Some(\"DEMO-1\") Some(Worker)",
            "5 REVIEWER-Z9 None Some(Reviewer)",
        ];
        let with_bom = format!("\u{feff}{}", VALID_FILE.replace('\n', "\r\n"));
        for bytes in [
            VALID_FILE.into(),
            VALID_FILE.trim_end().replace('\n', "\r").into(),
            VALID_FILE.replace(' ', "\t\u{a0}").replace('\n', " \n ").into(),
            VALID_FILE.replace("item=", "Item=").replace("role=worker", "ROLE=Worker").into(),
            with_bom.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            with_bom.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            with_bom.clone().into_bytes(),
        ] {
            assert_eq!(format_seats(&bytes), expected);
        }
    }

    #[test]
    fn rejects_malformed_line_without_quoting_it() {
        for (line, expected) in [
            ("SECRET-2 SECRET-3", "word 2 is neither"),
            ("SECRET-2 itme=SECRET-3", "word 2 is neither"),
            ("SECRET-2 item= SECRET-3", "word 2 has an invalid item"),
            ("SECRET-2 role=SECRET-3", "word 2 has an invalid role"),
            ("SECRET-2 role=worker role=worker", "word 3 repeats"),
            ("SECRET-2 # note", "word 2 begins a comment"),
            ("SECRET-2,item=A2", "the first word"),
            ("\"SECRET-2\"", "the first word"),
            ("- SECRET-2", "the first word"),
            ("item=A2 SECRET-2", "the first word"),
            ("S\0E\0", "invalid UTF-8"),
            ("secret-1", "duplicate code, also on line 1"),
            ("SECRET-2 item=SECRET-9", "duplicate item, also on line 1"),
        ] {
            let message =
                parse_seats("seats", format!("SECRET-1 item=SECRET-9\n{line}\n").as_bytes()).unwrap_err().to_string();
            assert!(message.starts_with(&format!("seats:2: {expected}")), "{line}: {message}");
            assert!(!message.to_uppercase().contains("SECRET"), "{message}");
        }
    }

    #[test]
    fn code_is_absent_from_debug_output_and_path_errors() {
        assert!(!format!("{:?}", parse_seats("seats", VALID_FILE.as_bytes())).contains("K48BN2"));
        assert!(!read_seats_file(Path::new("WORKER-K48BN2")).unwrap_err().to_string().contains("K48BN2"));
    }

    #[test]
    fn rejects_file_over_size_limit() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(1 << 30).unwrap();
        assert!(read_seats_file(file.path()).unwrap_err().message.contains("limit of 1 MiB"));
    }

    #[test]
    fn example_file_covers_each_form() {
        let seats = parse_seats("example", include_bytes!("../../seats.example.txt")).unwrap();
        let forms: Vec<_> = seats.iter().map(|seat| (seat.item.as_deref(), seat.role)).collect();
        assert_eq!(forms, [(None, None), (Some("DEMO-12"), Some(SeatRole::Worker)), (None, Some(SeatRole::Reviewer))]);
    }
}
