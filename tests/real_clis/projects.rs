//! Two open-source projects, each with a backlog and the edits that do it.

use std::path::Path;

use crate::{cli_setup::get_prepared_path, fixture::Fixture};

pub struct Project {
    /// Its directory under `target/real-clis`, which `.ci/prepare` fills.
    directory: &'static str,
    /// The content of `.gitignore`, which registries omit.
    gitignore: &'static str,
    install_toolchain: fn(&mut Fixture),
    pub setup: &'static str,
    pub verify: &'static str,
    pub items: [Item; 6],
}

pub struct Item {
    pub id: &'static str,
    pub title: &'static str,
    pub after: &'static [&'static str],
    /// Text to add to the end of each file.
    pub code: &'static [(&'static str, &'static str)],
    /// A new file.
    pub test: (&'static str, &'static str),
    pub defect: Option<Defect>,
}

/// A defect in the first attempt, in the first file of the item's code.
pub struct Defect {
    pub correct_text: &'static str,
    pub incorrect_text: &'static str,
    /// What the project's tests then print.
    pub symptom: &'static str,
}

impl Project {
    pub fn get_item(&self, id: &str) -> &Item {
        self.items.iter().find(|item| item.id == id).unwrap()
    }

    pub fn create_repo(&self) -> Fixture {
        let mut fixture = Fixture::empty();
        copy_directory(&fixture, &get_prepared_path(self.directory), &fixture.checkout);
        fixture.run_git("init -q -b main");
        fixture.commit_files(&[(".gitignore", self.gitignore), ("BACKLOG.md", &self.format_backlog())]);
        (self.install_toolchain)(&mut fixture);
        fixture
    }

    fn format_backlog(&self) -> String {
        let format_entry = |item: &Item| {
            let paths: Vec<&str> = item.code.iter().chain([&item.test]).map(|(path, _)| *path).collect();
            let after = (!item.after.is_empty()).then(|| format!("  - after: {}\n", item.after.join(", ")));
            format!(
                "- [ ] {} {}\n  - touches: {}\n{}",
                item.id,
                item.title,
                paths.join(", "),
                after.unwrap_or_default()
            )
        };
        self.items.iter().map(format_entry).collect()
    }
}

fn copy_directory(fixture: &Fixture, source: &Path, destination: &Path) {
    assert!(fixture.create_command("cp").arg("-R").arg(source.join(".")).arg(destination).status().unwrap().success());
}

pub static STRSIM: Project = Project {
    directory: "strsim",
    gitignore: "/target\n/Cargo.lock\n",
    install_toolchain: |fixture| {
        ["cargo", "rustc", "rustdoc"].into_iter().for_each(|program| fixture.link_host_program(program));
        // Where rustup is in use, it has set these for the tests.
        for (name, value) in std::env::vars().filter(|(name, _)| matches!(&**name, "RUSTUP_HOME" | "RUSTUP_TOOLCHAIN"))
        {
            fixture.set_variable(&name, &value);
        }
        fixture.set_variable("CARGO_NET_OFFLINE", "true");
    },
    setup: "cargo generate-lockfile",
    verify: "cargo test",
    items: [
        Item {
            id: "S1",
            title: "Fold case and outer space",
            after: &[],
            code: &[
                ("src/loose.rs", "pub fn fold(text: &str) -> String { text.trim().to_lowercase() }"),
                ("src/lib.rs", "pub mod loose;"),
            ],
            test: ("tests/fold.rs", r#"#[test] fn folds() { assert_eq!(strsim::loose::fold(" Ab "), "ab"); }"#),
            defect: None,
        },
        Item {
            id: "S2",
            title: "Rank words by their distance",
            after: &[],
            code: &[
                (
                    "src/search.rs",
                    "pub fn rank<'a>(word: &str, all: &[&'a str]) -> Vec<(usize, &'a str)> {
    let mut ranked: Vec<_> = all.iter().map(|other| (crate::levenshtein(word, other), *other)).collect();
    ranked.sort();
    ranked
}",
                ),
                ("src/lib.rs", "pub mod search;"),
            ],
            test: (
                "tests/rank.rs",
                r#"#[test] fn ranks() { assert_eq!(strsim::search::rank("a", &["xy", "a"]), [(0, "a"), (2, "xy")]); }"#,
            ),
            defect: None,
        },
        Item {
            id: "S3",
            title: "Measure distance loosely",
            after: &["S1"],
            code: &[(
                "src/loose.rs",
                "pub fn distance(a: &str, b: &str) -> usize { crate::levenshtein(&fold(a), &fold(b)) }",
            )],
            test: (
                "tests/loose.rs",
                r#"#[test] fn measures() { assert_eq!(strsim::loose::distance("AB", "ac"), 1); }"#,
            ),
            defect: None,
        },
        Item {
            id: "S4",
            title: "Find the words within a distance",
            after: &["S2"],
            code: &[(
                "src/search.rs",
                "pub fn within<'a>(most: usize, word: &str, all: &[&'a str]) -> Vec<&'a str> {
    rank(word, all).into_iter().filter(|found| found.0 <= most).map(|found| found.1).collect()
}",
            )],
            test: (
                "tests/within.rs",
                r#"#[test] fn keeps_the_bound() { assert_eq!(strsim::search::within(1, "a", &["xy", "b"]), ["b"]); }"#,
            ),
            defect: Some(Defect {
                correct_text: "<= most",
                incorrect_text: "< most",
                symptom: "keeps_the_bound ... FAILED",
            }),
        },
        Item {
            id: "S5",
            title: "Suggest a word for a typo",
            after: &["S3", "S4"],
            code: &[
                (
                    "src/typo.rs",
                    "pub fn suggest<'a>(word: &str, all: &[&'a str]) -> Option<&'a str> {
    let near = crate::search::within(2, &crate::loose::fold(word), all);
    near.into_iter().min_by_key(|other| crate::loose::distance(word, other))
}",
                ),
                ("src/lib.rs", "pub mod typo;"),
            ],
            test: (
                "tests/suggest.rs",
                r#"#[test] fn suggests() { assert_eq!(strsim::typo::suggest("AD", &["mv", "add"]), Some("add")); }"#,
            ),
            defect: None,
        },
        Item {
            id: "S6",
            title: "Word the suggestion",
            after: &["S5"],
            code: &[(
                "src/typo.rs",
                r#"pub fn hint(word: &str, all: &[&str]) -> Option<String> {
    suggest(word, all).map(|meant| format!("Try {}", meant))
}"#,
            )],
            test: (
                "tests/hint.rs",
                r#"#[test] fn hints() { assert_eq!(strsim::typo::hint("ad", &["add"]).unwrap(), "Try add"); }"#,
            ),
            defect: None,
        },
    ],
};

/// A file with one `tape` test, that two values are alike.
macro_rules! tape {
    ($name:literal, $module:literal, $actual:literal, $expected:literal) => {
        (
            concat!("test/", $name, ".js"),
            concat!(
                concat!("var ", $module, " = require('../", $module, "');\n"),
                concat!("require('tape')('", $name, "', function (t) {\n"),
                concat!("  t.deepEqual(", $actual, ", ", $expected, ", '", $name, " is right');\n  t.end();\n});"),
            ),
        )
    };
}

pub static DEEP_IS: Project = Project {
    directory: "deep-is",
    gitignore: "node_modules\n",
    install_toolchain: |fixture| {
        fixture.link_host_program("npm");
        copy_directory(fixture, &get_prepared_path("home"), &fixture.root.join("home"));
        fixture.set_variable("npm_config_offline", "true");
    },
    setup: "npm install --no-package-lock",
    verify: "npm test",
    items: [
        Item {
            id: "D1",
            title: "Find a value in a list",
            after: &[],
            code: &[("lists.js", "exports.indexOf = (list, value) => list.findIndex(x => require('./')(x, value));")],
            test: tape!("indexOf", "lists", "lists.indexOf([[1], [NaN]], [NaN])", "1"),
            defect: None,
        },
        Item {
            id: "D2",
            title: "Name the keys that differ",
            after: &[],
            code: &[(
                "objects.js",
                "exports.changed = (a, b) =>
  Object.keys({ ...a, ...b }).filter(key => !require('./')(a[key], b[key]));",
            )],
            test: tape!("changed", "objects", "objects.changed({ a: [1], b: 2 }, { a: [1], b: 3 })", "['b']"),
            defect: None,
        },
        Item {
            id: "D3",
            title: "Say whether a list holds a value",
            after: &["D1"],
            code: &[("lists.js", "exports.includes = (list, value) => exports.indexOf(list, value) >= 0;")],
            test: tape!("includes", "lists", "lists.includes([{ a: 1 }], { a: 1 })", "true"),
            defect: Some(Defect { correct_text: ">= 0", incorrect_text: "> 0", symptom: "operator: deepEqual" }),
        },
        Item {
            id: "D4",
            title: "Give the changed values",
            after: &["D2"],
            code: &[("objects.js", "exports.news = (a, b) => exports.changed(a, b).map(key => b[key]);")],
            test: tape!("news", "objects", "objects.news({ a: 1, b: 2 }, { a: 1, b: 3 })", "[3]"),
            defect: None,
        },
        Item {
            id: "D5",
            title: "Give the values that an object never held",
            after: &["D3", "D4"],
            code: &[(
                "history.js",
                "exports.unseen = (a, b) =>
  require('./objects').news(a, b).filter(value => !require('./lists').includes(Object.values(a), value));",
            )],
            test: tape!("unseen", "history", "history.unseen({ a: 1, b: 2 }, { a: 2, b: 3 })", "[3]"),
            defect: None,
        },
        Item {
            id: "D6",
            title: "Say whether values only moved",
            after: &["D5"],
            code: &[("history.js", "exports.onlyMoved = (a, b) => exports.unseen(a, b).length === 0;")],
            test: tape!("onlyMoved", "history", "history.onlyMoved({ a: 1, b: 2 }, { a: 2, b: 1 })", "true"),
            defect: None,
        },
    ],
};
