//! Reads the setup and test commands in `.gbagent.toml`. gbagent also uses the file, so other keys are ignored.
//!
//! The file's commands do not use shell syntax. Each word is quoted, so that `sh -c` runs exactly those words.

use std::path::{Component, Path};

use serde::Deserialize;
use toml::{Spanned, Value};

use super::toml_document::TomlFile;
use crate::model::Result;

const GBAGENT_FILE: &str = ".gbagent.toml";

/// Scripts for `sh -c`, to run at the root of a worktree.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GbagentFile {
    pub setup: Option<String>,
    pub verify: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct GbagentTables {
    setup: SetupTable,
    tests: TestsTable,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a [setup] table")]
struct SetupTable {
    commands: Vec<Spanned<Value>>,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "a [tests] table")]
struct TestsTable {
    command: Option<Spanned<Value>>,
    cwd: Option<Spanned<String>>,
}

/// A missing file has no commands.
pub fn load_gbagent_file(root: &Path) -> Result<GbagentFile> {
    let Some(file) = TomlFile::read_file(&root.join(GBAGENT_FILE))? else { return Ok(GbagentFile::default()) };
    let GbagentTables { setup, tests } = toml::from_str(file.get_text()).map_err(|error| {
        let hint = "Write command = \"cargo test\" under [tests], or commands = [\"npm ci\"] under [setup]";
        file.build_error(error.span().map_or(0, |span| span.start), error.message()).with_hint(hint)
    })?;
    let build_script = |command: &Spanned<Value>| {
        let hint = "Write it as \"cargo test\", or as [\"cargo\", \"test\"]";
        quote_command(command.get_ref())
            .map_err(|message| file.build_error(command.span().start, message).with_hint(hint))
    };
    let setup = setup.commands.iter().map(build_script).collect::<Result<Vec<_>>>()?;
    let mut verify = tests.command.as_ref().map(build_script).transpose()?;
    if let (Some(verify), Some(cwd)) = (&mut verify, tests.cwd) {
        let build_error = || file.build_error(cwd.span().start, "`cwd` is outside the repository");
        verify.insert_str(0, &build_cd_prefix(root, cwd.get_ref()).ok_or_else(build_error)?);
    }
    Ok(GbagentFile { setup: (!setup.is_empty()).then(|| setup.join(" && ")), verify })
}

fn quote_command(command: &Value) -> Result<String, &'static str> {
    let parse_word = |value: &Value| match value {
        Value::String(text) => Some(text.clone()),
        Value::Integer(number) => Some(number.to_string()),
        _ => None,
    };
    let words = match command {
        Value::String(line) => shlex::split(line).ok_or("command has an unclosed quote")?,
        Value::Array(words) => {
            words.iter().map(parse_word).collect::<Option<_>>().ok_or("command has a non-string argument")?
        }
        _ => return Err("command must be a string or an array of strings"),
    };
    if words.first().is_none_or(String::is_empty) {
        return Err("command is empty");
    }
    shlex::try_join(words.iter().map(String::as_str)).map_err(|_| "command contains a NUL character")
}

/// A `cd DIRECTORY && ` prefix. `None` if `directory` is outside `root`.
fn build_cd_prefix(root: &Path, directory: &str) -> Option<String> {
    let names = Path::new(directory).components().filter(|part| *part != Component::CurDir).map(|part| match part {
        Component::Normal(name) => name.to_str(),
        _ => None,
    });
    let path = names.collect::<Option<Vec<_>>>()?.join("/");
    if path.is_empty() {
        return Some(String::new());
    }
    // The directory need not exist yet: setup or an item may create it.
    if let (Ok(resolved), Ok(root)) = (root.join(&path).canonicalize(), root.canonicalize())
        && !resolved.starts_with(root)
    {
        return None;
    }
    // `./` prevents `cd` from parsing the path as an option or searching CDPATH.
    Some(format!("cd {} && ", shlex::try_quote(&format!("./{path}")).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load_from_text(text: &str) -> (tempfile::TempDir, Result<GbagentFile>) {
        let root = tempfile::tempdir().unwrap();
        std::fs::write(root.path().join(GBAGENT_FILE), text).unwrap();
        let file = load_gbagent_file(root.path());
        (root, file)
    }

    #[test]
    fn quoted_script_runs_exact_words() {
        let (root, file) = load_from_text(
            "\u{feff}model = 1\r\n[setup]\r\ncommands = [\"mkdir 'the app'\", [\"touch\", \"the app/it's\"]]\r\n\
             [tests]\r\ncommand = \"find . -name \\\"it's\\\" -exec echo $HOME * && {} ;\"\r\ncwd = \"./the app/\"\r\nextra = 2",
        );
        let file = file.unwrap();
        let script = format!("{} && {}", file.setup.unwrap(), file.verify.unwrap());
        let output = std::process::Command::new("sh").args(["-c", &script]).current_dir(root.path()).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), "$HOME * && ./it's\n");
    }

    #[test]
    fn absent_commands_are_none() {
        let (root, file) = load_from_text("[setup]\ncommands = []\n[tests]\ncommand = ['make', '-j', 2]\ncwd = '.'");
        assert_eq!(file.unwrap(), GbagentFile { setup: None, verify: Some("make -j 2".into()) });
        assert_eq!(load_gbagent_file(&root.path().join("elsewhere")).unwrap(), GbagentFile::default());
    }

    #[test]
    fn errors_report_line_number() {
        for (text, expected) in [
            ("[tests]\ncommand = ' '", "2: command is empty"),
            ("[tests]\ncommand = \"echo 'a\"", "2: command has an unclosed quote"),
            ("[tests]\ncommand = true", "2: command must be"),
            ("[tests]\ncommand = 'make'\ncwd = '../x'", "3: `cwd` is outside"),
            ("[tests]\ncommand = 'make'\ncwd = '/x'", "3: `cwd` is outside"),
            ("[setup]\ncommands = [\n'make',\n[],\n]", "4: command is empty"),
            ("[setup]\ncommands = 'make'", "2: invalid type"),
            ("\n[tests", "2: "),
        ] {
            let message = load_from_text(text).1.unwrap_err().message;
            assert!(message.contains(&format!("{GBAGENT_FILE}:{expected}")), "{text}: {message}");
        }
    }
}
