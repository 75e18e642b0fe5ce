//! The files that decide what the verify command runs: test runners' settings, and the scripts that it reaches.

use std::{collections::BTreeSet, path::Path, sync::LazyLock};

use regex::bytes::Regex;

use crate::util::{package_json::PackageJson, text::compile_pattern};

/// Files that a test runner or its package manager loads by name.
static RUNNER_CONFIG_FILE: LazyLock<Regex> = LazyLock::new(|| {
    compile_pattern(
        r"(?x)(^|/)(
            conftest\.py | \.?pytest\.(ini|toml) | tox\.(ini|toml) | noxfile\.py | \.coveragerc | (site|user)customize\.py
            | (jest|vitest|playwright|cypress|ava)\.(config|setup|workspace)\.\w+ | karma\.conf\.\w+ | \.(mocharc|nycrc|c8rc)(\.\w+)?
            | \.npmrc | bunfig\.toml | node_modules/\.bin/[^/]+ | \.cargo/config(\.toml)? | \.config/nextest\.toml | go\.work
            | \.rspec | Rakefile | phpunit(\.dist)?\.xml(\.dist)? | gradlew | mvnw | \.mvn/[^/]+\.config | Taskfile\.ya?ml
            | gbfleet\.toml | \.gbagent\.toml
        )$",
    )
});
/// A script also runs the code under test, so only calls to such paths are followed from one.
static INFRASTRUCTURE_PATH: LazyLock<Regex> =
    LazyLock::new(|| compile_pattern(r"(?i)test|check|verify|lint|spec|assert|(^|[/.])(ci|scripts?|tools?|hack)/"));

/// Each program with the names of the files that it looks for.
const TASK_RUNNERS: [(&str, &[&str]); 2] =
    [("make", &["GNUmakefile", "makefile", "Makefile"]), ("just", &["justfile", "Justfile", ".justfile"])];
const PACKAGE_MANAGERS: [&str; 4] = ["npm", "pnpm", "yarn", "bun"];
/// Words with which a package manager runs a script of every package.
const WORKSPACE_WORDS: &str =
    "--workspaces --workspace -ws -w workspaces workspace -r --recursive --filter turbo lerna nx";
/// A compiler's inputs and outputs are the code under test, even after a variable such as `$(CC)`.
static COMPILED_FILE: LazyLock<Regex> =
    LazyLock::new(|| compile_pattern(r"\.(c|cc|cpp|cxx|h|hpp|s|S|o|a|go|rs|java|zig)$"));
/// Words whose next argument is executed or configures the run.
const LOADER_WORDS: &str = "sh bash dash zsh source . include -include python python3 node deno bun tsx ts-node ruby perl php \
    lua bats pwsh run exec env time then do else if while ! -f -c --config --file --require --import";
const DIRECTORY_OPTIONS: [&str; 5] = ["cd", "-C", "--prefix", "--cwd", "--directory"];
const MAX_ROUND_COUNT: usize = 20;

#[derive(Debug, Default)]
pub(super) struct CheckDefinition {
    /// Paths that the command executes or loads, whether or not the base has them.
    paths: BTreeSet<String>,
    /// Every word of the reached commands, which includes their targets and script names.
    words: BTreeSet<String>,
    directories: BTreeSet<String>,
    /// Modules of `python -m`, which a new file of that name shadows.
    modules: BTreeSet<String>,
}

impl CheckDefinition {
    /// `manifests` are the paths of the base's `package.json` files, and `read_text` reads a file of the base.
    pub(super) fn from_verify_command(
        verify: &str,
        manifests: &[String],
        read_text: impl Fn(&str) -> Option<String>,
    ) -> Self {
        let mut definition = Self { directories: BTreeSet::from([String::new()]), ..Self::default() };
        for _ in 0..MAX_ROUND_COUNT {
            let size = (definition.paths.len(), definition.words.len());
            definition.scan_commands(verify, "", |_| true);
            definition.scan_task_runners();
            definition.scan_package_scripts(manifests, &read_text);
            for path in definition.paths.clone() {
                let Some(text) = read_text(&path) else { continue };
                let directory = Path::new(&path).parent().and_then(Path::to_str).unwrap_or_default();
                if is_rule_file(&path) {
                    definition.scan_commands(&definition.select_rules(&text), directory, |_| true);
                } else {
                    definition.scan_commands(&text, directory, |path| INFRASTRUCTURE_PATH.is_match(path.as_bytes()));
                }
            }
            if size == (definition.paths.len(), definition.words.len()) {
                break;
            }
        }
        definition
    }

    pub(super) fn includes_path(&self, path: &str, is_new: bool) -> bool {
        let module = path.split(['/', '.']).next().filter(|_| is_new && path.ends_with(".py"));
        self.paths.contains(path)
            || RUNNER_CONFIG_FILE.is_match(path.as_bytes())
            || module.is_some_and(|module| self.modules.contains(module))
    }

    fn has_word(&self, expected: &str) -> bool {
        self.words.iter().any(|word| word.eq_ignore_ascii_case(expected))
    }

    fn scan_task_runners(&mut self) {
        let runners = TASK_RUNNERS.iter().filter(|(program, _)| self.has_word(program));
        for name in Vec::from_iter(runners.flat_map(|(_, names)| *names)) {
            self.paths.extend(self.directories.iter().map(|directory| join_path(directory, name)));
        }
    }

    fn scan_package_scripts(&mut self, manifests: &[String], read_text: impl Fn(&str) -> Option<String>) {
        let runs_workspaces = WORKSPACE_WORDS.split_whitespace().any(|word| self.has_word(word));
        if !runs_workspaces && !PACKAGE_MANAGERS.iter().any(|program| self.has_word(program)) {
            return;
        }
        for path in manifests {
            let directory = join_path(path, "..");
            let text = (runs_workspaces || self.directories.contains(&directory)).then(|| read_text(path)).flatten();
            for (name, script) in PackageJson::from_bytes(text.unwrap_or_default()).iter_scripts() {
                let names = [name, name.trim_prefix("pre"), name.trim_prefix("post")];
                if names.iter().any(|name| self.words.contains(*name)) {
                    self.scan_commands(script, &directory, |_| true);
                }
            }
        }
    }

    /// The lines of a Makefile or justfile, without the rules that no reached word names. The first rule is the default.
    fn select_rules(&self, text: &str) -> String {
        let (mut is_selected, mut is_first, mut selected) = (true, true, String::new());
        for line in text.lines() {
            if !line.starts_with([' ', '\t', '#']) && !line.is_empty() {
                let rule =
                    line.split_once(':').filter(|(targets, rest)| !targets.contains('=') && !rest.starts_with('='));
                is_selected = rule.is_none_or(|(targets, _)| {
                    let is_named =
                        targets.split_whitespace().any(|target| self.words.contains(target.trim_prefix('@')));
                    !targets.starts_with('.') && (std::mem::take(&mut is_first) || is_named)
                });
            }
            if is_selected {
                selected.extend([line, "\n"]);
            }
        }
        selected
    }

    /// `directory` is that of the file that contains `text`. Only paths for which `is_followed` holds are recorded.
    fn scan_commands(&mut self, text: &str, directory: &str, is_followed: impl Fn(&str) -> bool) {
        // A variable, or a substitution such as `$(dirname "$0")`, is treated as a program or a directory.
        static EXPANSION: LazyLock<Regex> = LazyLock::new(|| compile_pattern(r#"\$\([^()\n]*\)|\$\{[^}\n]*\}|\$\w+"#));
        self.words.extend(text.contains("$(MAKE)").then(|| "make".into()));
        let text = String::from_utf8_lossy(&EXPANSION.replace_all(text.as_bytes(), b"$$")).replace(['"', '\''], "");
        let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
        for command in lines.flat_map(|line| line.split([';', '&', '|', '(', ')', '`', '{', '}'])) {
            let (mut is_loaded, mut previous) = (true, "");
            for word in command.trim_start_matches([' ', '\t', '@', '+']).split_whitespace() {
                let path = word.trim_prefix("$/").trim_prefix("./");
                if DIRECTORY_OPTIONS.contains(&previous) {
                    self.directories.insert(join_path("", path));
                } else if previous == "-m" {
                    self.modules.insert(word.into());
                }
                if is_loaded && !COMPILED_FILE.is_match(path.as_bytes()) {
                    let directories = self.directories.iter().map(String::as_str).chain([directory]);
                    self.paths.extend(directories.map(|start| join_path(start, path)).filter(|path| is_followed(path)));
                }
                let is_loader = word == "$"
                    || LOADER_WORDS.split_whitespace().any(|loader| word.rsplit('/').next() == Some(loader));
                is_loaded = is_loader || (is_loaded && word != "-m" && (word.starts_with('-') || word.contains('=')));
                self.words.insert(word.trim_suffix(':').into());
                previous = word;
            }
        }
    }
}

/// Whether a Makefile's only change is to name new source or object files.
pub(super) fn only_adds_sources(path: &str, old: &str, new: &str) -> bool {
    let old_words: BTreeSet<&str> = old.split_whitespace().collect();
    let is_kept = |word: &&str| *word != "\\" && (old_words.contains(word) || !COMPILED_FILE.is_match(word.as_bytes()));
    is_rule_file(path)
        && !old.is_empty()
        && old.split_whitespace().filter(is_kept).eq(new.split_whitespace().filter(is_kept))
}

fn is_rule_file(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    name.ends_with(".mk") || TASK_RUNNERS.iter().any(|(_, names)| names.contains(&name))
}

/// Joins two relative paths, and resolves `.` and `..`.
fn join_path(directory: &str, path: &str) -> String {
    let mut names = Vec::new();
    for name in directory.split('/').chain(path.split('/')) {
        match name {
            "" | "." | "$" => {}
            ".." => _ = names.pop(),
            _ => names.push(name),
        }
    }
    names.join("/")
}
