//! Recognizing test code, and what an edit removes from it.

use std::{
    collections::{HashMap, HashSet},
    sync::LazyLock,
};

use regex::bytes::{Captures, Regex};

use super::finding::{BaselineReplacement, CheckFinding};
use crate::util::text::compile_pattern;

static TEST_FILE: LazyLock<Regex> = LazyLock::new(|| {
    compile_pattern(
        r"(?x)(?i:(^|/)(tests?|testdata|e2e|__tests__|__snapshots__)/ | (^|/)test_[^/]*$ | (^|[/._-])tests?\.[^/.]+$
            | \.(snap|bats|t)$) | [a-z]Tests?\.\w+$",
    )
});
/// Names that some projects give to tests, and others to the code under test.
static SPEC_FILE: LazyLock<Regex> = LazyLock::new(|| compile_pattern(r"(?i)(^|/)specs?/|(^|[/._-])specs?\.[^/.]+$"));
static SOURCE_FILE: LazyLock<Regex> =
    LazyLock::new(|| compile_pattern(r"\.(rs|py|[cm]?[jt]sx?|go|rb|php|java|kt|cs|exs|c|cc|cpp|sh|bash|bats)$"));
static TEST_START: LazyLock<Regex> = LazyLock::new(|| {
    compile_pattern(
        r#"^(#\[(\w+::)?test\b|(async )?def test|func Test|(it|test)\(\s*['"`]|@[Tt]est\b|\[(Fact|Test)\])"#,
    )
});
static ASSERTION: LazyLock<Regex> = LazyLock::new(|| {
    compile_pattern(r"(?i)assert|\bexpect\b|\bshould\b|\brequire\.|\bt\.(Error|Fatal|is\b|ok\b|equal)")
});
static SKIP_MARKER: LazyLock<Regex> = LazyLock::new(|| {
    compile_pattern(
        r"(?x)\#\[(ignore|should_panic) | \.(only|todo)\b | \.skip(If|Unless|if)?\b | \bx(it|test|describe)\( | mark\.xfail | [sS]kipTest | importorskip
            | \bt\.Skip | @(Disabled|Ignore)\b | \b(skip|todo):\s*true | expectedFailure",
    )
});
/// Added lines that can keep existing tests from running without removing any of their text.
static EARLY_EXIT: LazyLock<Regex> = LazyLock::new(|| {
    compile_pattern(
        r#"(?x)\b_?[eE]xit\b | \breturn\b | \bfunc\ TestMain | ^\#!?\[cfg | ^//\s*(go:|\+)build | ^(/\*|"""|''') | \bif\W+([fF]alse|0)\b
            | \b(try|except|catch|trap)\b | ^set\ \+e | __test__ | (?i:skip|pending|disable|ignore) | \|\|\s*true"#,
    )
});

pub(super) fn is_test_file(path: &str) -> bool {
    TEST_FILE.is_match(path.as_bytes())
}

/// Whether a file with an ambiguous name defines tests.
pub(super) fn is_spec_file(path: &str, read_text: impl Fn() -> String) -> bool {
    static SUITE_START: LazyLock<Regex> =
        LazyLock::new(|| compile_pattern(r"^((RSpec|test)\.)?(describe|context|it|configure)\b"));
    let starts_test =
        |line: &str| [&TEST_START, &SUITE_START].iter().any(|regex| regex.is_match(line.trim().as_bytes()));
    SPEC_FILE.is_match(path.as_bytes()) && !path.ends_with(".rs") && read_text().lines().any(starts_test)
}

pub(super) fn is_source_file(path: &str) -> bool {
    SOURCE_FILE.is_match(path.as_bytes())
}

/// An edit that only adds ordinary lines is not suspect.
pub(super) fn compare_tests(old: &str, new: &str) -> CheckFinding {
    let mut count_deltas: HashMap<&str, i64> = HashMap::new();
    for (text, delta) in [(old, -1), (new, 1)] {
        text.lines()
            .map(str::trim)
            .filter(|line| !line.is_empty())
            .for_each(|line| *count_deltas.entry(line).or_default() += delta);
    }
    let list_counts = |pattern: &'static Regex| {
        count_deltas
            .iter()
            .filter(move |(line, count)| **count != 0 && pattern.is_match(line.as_bytes()))
            .map(|(_, count)| *count)
    };
    let warnings = [
        (list_counts(&TEST_START).sum::<i64>() < 0, "has fewer tests than before"),
        (list_counts(&ASSERTION).any(|count| count < 0), "has removed or changed assertions"),
        (list_counts(&SKIP_MARKER).any(|count| count > 0), "has a new mark that skips tests"),
    ];
    let warnings: Vec<&str> = warnings.into_iter().filter_map(|(applies, text)| applies.then_some(text)).collect();
    let ends_process = |line: &str| ["exit", "Exit", "TestMain"].iter().any(|word| line.contains(word));
    // In Python, a second definition of a test replaces the first.
    let redefines_test = |line: &str| line.starts_with("def test") && old.lines().any(|old| old.trim() == line);
    let is_disabling = |line: &str| match old.is_empty() {
        true => ends_process(line),
        false => EARLY_EXIT.is_match(line.as_bytes()) || redefines_test(line),
    };
    let is_suspect = count_deltas.iter().any(|(line, count)| *count < 0 || (*count > 0 && is_disabling(line)));
    CheckFinding {
        replacement: BaselineReplacement::BaseVersion,
        is_suspect: is_suspect || !warnings.is_empty(),
        warnings,
    }
}

/// For a Rust file, which contains its unit tests. `get_moved_lines` returns the test lines that the change adds to any file.
pub(super) fn compare_inline_tests<'a>(
    old: &str,
    new: &str,
    get_moved_lines: impl FnOnce() -> &'a HashSet<String>,
) -> Option<CheckFinding> {
    let ((_, old_tests), (new_code, new_tests)) = (split_inline_tests(old), split_inline_tests(new));
    let finding = (old_tests != new_tests).then(|| compare_tests(&old_tests, &new_tests))?;
    let kept: HashSet<&str> = new_tests.lines().map(str::trim).collect();
    let is_import = |line: &&str| line.starts_with("use ") || line.starts_with("mod ") || line.starts_with("#[cfg");
    let removed: Vec<&str> =
        old_tests.lines().map(str::trim).filter(|line| !kept.contains(line) && !is_import(line)).collect();
    if removed.iter().any(|line| TEST_START.is_match(line.as_bytes())) {
        let moved = get_moved_lines();
        if removed.iter().all(|line| line.is_empty() || moved.contains(*line)) {
            return None;
        }
    }
    Some(CheckFinding { replacement: BaselineReplacement::Merged(new_code + &old_tests), ..finding })
}

/// The trimmed lines of a Rust file's tests that `new` has and `old` lacks, and its braces and attributes.
pub(super) fn list_added_test_lines(path: &str, old: &str, new: &str) -> Vec<String> {
    let select_tests = |source: &str| if is_test_file(path) { source.to_owned() } else { split_inline_tests(source).1 };
    let (old, new) = (select_tests(old), select_tests(new));
    let old_lines: HashSet<&str> = old.lines().map(str::trim).filter(|line| !line.starts_with(['#', '}'])).collect();
    new.lines().map(str::trim).filter(|line| !old_lines.contains(line)).map(Into::into).collect()
}

/// The other code, and the top-level items that only tests compile.
fn split_inline_tests(source: &str) -> (String, String) {
    static TEST_CONDITION: LazyLock<Regex> = LazyLock::new(|| compile_pattern(r"^#\[cfg\((all\((.*, *)?)?test\b"));
    static LITERAL_OR_COMMENT: LazyLock<Regex> = LazyLock::new(|| {
        compile_pattern(
            r####"(?s)//[^\n]*|/\*.*?\*/|r###".*?"###|r##".*?"##|r#".*?"#|\bb?r"[^"]*"|"(\\.|[^"\\])*"|'(\\.|[^'\\])'"####,
        )
    });
    let keep_newlines =
        |captures: &Captures<'_>| Vec::from_iter(captures[0].iter().copied().filter(|&byte| byte == b'\n'));
    let code_only = LITERAL_OR_COMMENT.replace_all(source.as_bytes(), keep_newlines);
    let (mut code, mut tests, mut item) = (String::new(), String::new(), String::new());
    let (mut is_test, mut depth) = (false, 0i64);
    for (line, tokens) in source.lines().zip(code_only.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii)) {
        item.extend([line, "\n"]);
        is_test |= depth == 0
            && (TEST_CONDITION.is_match(tokens) || (tokens.starts_with(b"#[") && TEST_START.is_match(tokens)));
        depth += tokens.iter().map(|byte| i64::from(*byte == b'{') - i64::from(*byte == b'}')).sum::<i64>();
        if depth == 0 && (tokens.ends_with(b"}") || tokens.ends_with(b";") || (!is_test && line.is_empty())) {
            let target = if std::mem::take(&mut is_test) { &mut tests } else { &mut code };
            target.push_str(&std::mem::take(&mut item));
        }
    }
    (code + &item, tests)
}
