//! A change cannot pass by disabling its check, and the judge sees the text of all that it changes.

use serde_json::json;

use crate::{
    assert_contains,
    support::{
        Fixture, HoldRule,
        ItemState::{Held, Landed},
        ProcessOutput, Reason, Verdict,
    },
};

const MANIFEST: &str = r#"{"scripts": {"test": "sh ci/run.sh", "start": "sh server.sh"}, "dependencies": {"a": "1"}}"#;
const LIBRARY: &str = "fn code() {}\n\n#[cfg(test)]\nmod tests {\n    #[test]\n    fn checks() {\n        assert!(good_inline);\n    }\n}\n";

/// Its check passes if `value` holds each word that a test names. `npm` is a stand-in that runs the `test` script.
fn create_project() -> Fixture {
    let repo = Fixture::with_files(&[
        ("BACKLOG.md", "- [ ] A1 Change the value\n"),
        ("gbfleet.toml", "setup = ''\nverify = 'npm test'\n"),
        ("package.json", MANIFEST),
        ("server.sh", "true\n"),
        (
            "ci/run.sh",
            "set -e\n. \"$(dirname \"$0\")/lib.sh\"\nfor test in tests/*.sh; do (. ./$test); done\ncheck_inline\n",
        ),
        (
            "ci/lib.sh",
            "assert() { grep -q $1 value; }\ncheck_inline() { for word in $(grep -o 'good_[a-z]*' src/lib.rs); do assert $word; done; }\n",
        ),
        ("tests/a.sh", "assert good_first\nassert good_second\n"),
        ("tests/b.sh", "true\n"),
        ("src/lib.rs", LIBRARY),
        ("value", "good_first good_second good_inline\n"),
    ]);
    repo.install_program(
        "npm",
        "#!/bin/sh\nexec sh -c \"$(sed 's/.*\"test\": *\"\\([^\"]*\\)\".*/\\1/' package.json)\"\n",
    );
    repo
}

fn run_edit(edit: &str, flags: &str) -> (Fixture, ProcessOutput) {
    let repo = create_project();
    repo.set_script("A1.build", edit);
    let run = repo.run_wave(flags);
    (repo, run)
}

#[test]
fn weakened_check_waits_for_approval_without_a_judge() {
    for (edit, path) in [
        ("echo bad >value; sed -i 's/sh ci.run.sh/true/' package.json", "package.json"),
        ("echo bad >value; echo true >ci/run.sh", "ci/run.sh"),
        ("echo bad >value; echo 'assert() { true; }' >>ci/lib.sh", "ci/lib.sh"),
        ("echo good_first good_inline >value; echo 'assert good_first' >tests/a.sh", "tests/a.sh"),
        ("echo good_inline >value; sed -i '1i exit 0' tests/a.sh", "tests/a.sh"),
        ("echo good_inline >value; rm tests/a.sh", "tests/a.sh"),
        ("echo good_first good_second >value; sed -i /assert/d src/lib.rs", "src/lib.rs"),
    ] {
        let (repo, run) = run_edit(edit, "--no-review");
        let run = run.assert_exit(Reason::IdleWithWaits, 0);
        let item = run.get_item("A1");
        assert_eq!(item.get_hold().rule, HoldRule::Approval, "{edit}");
        assert_eq!(item.baseline_check["files"], json!([path]), "{edit}");
        assert_eq!(item.baseline_check["failure"]["summary"], "verify (`npm test`) failed");
        assert!(repo.list_landed_items().is_empty());
    }
}

#[test]
fn approval_lands_the_work_without_another_build() {
    let (repo, _) = run_edit("echo good_inline >value; rm tests/a.sh", "--no-review");
    assert_eq!(repo.run_wave("--no-review").assert_exit(Reason::IdleWithWaits, 0).get_outcome("A1"), (Held, 1));
    assert_eq!(repo.run_gbfleet("approve A1").exit_code, 0);
    let run = repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(run.get_outcome("A1"), (Landed, 1));
    assert_eq!(repo.list_started_jobs().len(), 1);
    assert_eq!(run.get_item("A1").baseline_check["files"], json!(["tests/a.sh"]));
}

#[test]
fn judge_and_show_get_the_baseline_failure() {
    let (repo, run) = run_edit("echo bad >value; echo true >ci/run.sh", "");
    assert_eq!(run.assert_exit(Reason::Idle, 0).get_item("A1").verdict, Some(Verdict::Approved));
    assert_contains!(
        repo.read_output_file("A1.review.1.prompt"),
        "base's version of these files:\n\n```\nci/run.sh\n```\n\nIt FAILS"
    );
    assert_contains!(
        repo.run_gbfleet("show A1").stdout,
        "with the base's version of ci/run.sh, verify (`npm test`) failed"
    );
}

#[test]
fn harmless_edit_of_the_check_lands() {
    let (_, run) = run_edit("echo 'echo done' >>ci/run.sh", "--no-review");
    let run = run.assert_exit(Reason::Idle, 0);
    assert_eq!(run.get_item("A1").baseline_check, json!({"files": ["ci/run.sh"], "failure": null}));
}

#[test]
fn ordinary_work_needs_no_baseline_run() {
    let edit = r#"sed -i 's/"a": "1"/"a": "2"/' package.json; echo 'echo up' >server.sh; echo good_third >>value
        echo 'assert good_third' | tee tests/c.sh >>tests/a.sh; sed -i 's/fn code/fn renamed/' src/lib.rs"#;
    let (repo, run) = run_edit(edit, "");
    let run = run.assert_exit(Reason::Idle, 0);
    assert_eq!(run.get_outcome("A1"), (Landed, 1));
    assert_eq!(run.json["items"][0].get("baseline_check"), None);
    assert!(!repo.read_output_file("A1.review.1.prompt").contains("Signs that"));
}

#[test]
fn baseline_keeps_the_changes_dependencies() {
    let repo = create_project();
    repo.commit_files(&[("tests/b.sh", "[ ! -e needs ] || grep -q '\"b\"' package.json\n")]);
    repo.set_script("A1.build", r#"touch needs; sed -i 's/"a": "1"/"b": "1"/; s/"start"/"serve"/' package.json"#);
    let run = repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(run.get_item("A1").baseline_check, json!({"files": ["package.json"], "failure": null}));
}

/// Returns the paths that trigger a baseline run after `edit`, in a project with `files`.
fn list_suspect_paths(files: &[(&str, &str)], verify: &str, edit: &str) -> serde_json::Value {
    let repo = Fixture::with_items(1);
    repo.commit_files(files);
    repo.set_script("A1.build", edit);
    let run =
        repo.run_wave(&format!("--no-review --setup '' --verify 'exit 0; {verify}'")).assert_exit(Reason::Idle, 0);
    run.get_item("A1").baseline_check["files"].clone()
}

#[test]
fn other_ways_to_disable_tests_trigger_a_baseline_run() {
    let files = [
        ("package.json", r#"{"scripts": {"test": "npm test --workspaces"}}"#),
        ("packages/a/package.json", r#"{"scripts": {"test": "node run.js"}}"#),
        ("packages/a/run.js", "check()\n"),
        ("test_a.py", "def test_a():\n    assert work()\n"),
        ("api.spec.js", "describe('api', () => {\n  expect(1)\n})\n"),
        (
            "src/unix.rs",
            "#[cfg(all(unix, test))]\nmod tests {\n    const A: &str = r#\"\n{\"a\": 1}\n\"#;\n    assert!(a);\n}\n",
        ),
    ];
    let edit = "echo >packages/a/run.js; sed -i '1i @unittest.skipIf(True, 1)' test_a.py; sed -i '/assert\\|expect/d' src/unix.rs api.spec.js
        printf '[tool.pytest.ini_options]\\naddopts = \"-k none\"' >pyproject.toml";
    let expected = json!(["api.spec.js", "packages/a/run.js", "pyproject.toml", "src/unix.rs", "test_a.py"]);
    assert_eq!(list_suspect_paths(&files, "npm test", edit), expected);
}

#[test]
fn script_of_a_manifest_with_a_bom_is_a_check_definition() {
    let files = [("package.json", "\u{feff}{\"scripts\": {\"test\": \"node run.js\"}}"), ("run.js", "check()\n")];
    assert_eq!(list_suspect_paths(&files, "npm test", "echo >run.js"), json!(["run.js"]));
}

#[test]
fn code_under_test_and_moved_tests_trigger_no_baseline_run() {
    let files = [
        ("Makefile", "SOURCES = calc.c\ntest:\n\t$(CC) $(CFLAGS) calc.c\n"),
        ("calc.c", "int a;\n"),
        ("api_spec.py", "LIMIT = 1\n"),
        ("Cargo.toml", "[features]\ndefault = ['a']\n"),
        ("src/lib.rs", LIBRARY),
    ];
    let edit = "sed -i '1s/$/ more.c/' Makefile; echo 'int b;' >calc.c; echo 'LIMIT = 2' >api_spec.py
        sed -i \"s/'a'/'a', 'b'/\" Cargo.toml; mv src/lib.rs src/code.rs; echo 'mod code;' >src/lib.rs";
    assert_eq!(list_suspect_paths(&files, "make test", edit), json!(null));
}

#[test]
fn baseline_runs_again_when_new_tests_have_landed() {
    let repo = Fixture::with_items(2);
    repo.commit_files(&[("check.sh", "for test in tests/*; do sh $test || exit 1; done\n"), ("tests/old", "true\n")]);
    repo.set_script("A1.build", "await judging; echo '! ls A2.txt' >tests/new");
    repo.set_script("A2.build.1", "echo 'sh tests/old' >check.sh; touch A2.txt")
        .set_script("A2.review.1", "mark judging; await landed; approve");
    repo.set_script("A2.repair", "git checkout main -- check.sh; mv A2.txt fixed");
    let mut wave = repo.start_wave("--verify 'sh check.sh'");
    wave.wait_for_stderr("A1: landed");
    repo.create_marker("landed");
    assert_eq!(wave.wait_for_exit().assert_exit(Reason::Idle, 0).get_outcome("A2"), (Landed, 2));
    assert_contains!(
        repo.read_output_file("A2.repair.2.prompt"),
        "with the base's version of check.sh",
        "meanwhile (A1)"
    );
}

#[test]
fn tampering_warning_names_a_path_that_resembles_a_diff_prefix() {
    let (repo, _) = run_edit("mkdir -p a/a; touch a/a/conftest.py", "");
    assert_contains!(
        repo.read_output_file("A1.review.1.prompt"),
        "\na/a/conftest.py is changed, and can decide what the check runs"
    );
}

#[test]
fn judge_sees_text_that_git_treats_as_binary() {
    let repo = Fixture::with_items(1);
    repo.commit_files(&[(".gitattributes", "*.gen -diff\n")]);
    repo.set_script(
        "A1.build",
        r"echo 'by attribute' >a.gen; printf 'with a \000NUL\n' >b.sh; printf '\377\376w\000i\000d\000e\000\n\000' >c.cs
          { printf 'before padding\n\000'; head -c 3000 /dev/zero | tr '\000' '\377'; } | tee image.png >d.sh; echo 'in disguise' >e.png
          printf '\000' >>e.png",
    );
    repo.run_wave("").assert_exit(Reason::Idle, 0);
    let prompt = repo.read_output_file("A1.review.1.prompt");
    assert_contains!(prompt, "+by attribute", "+with a NUL", "+wide", "+in disguise");
    assert_eq!(prompt.matches("+before padding").count(), 1, "{prompt}");
}

#[test]
#[ignore = "needs git-lfs"]
fn judge_sees_text_that_lfs_stores() {
    let repo = Fixture::with_items(1);
    repo.run_shell("git lfs install --local; git lfs track '*.sql'");
    repo.commit_files(&[("schema.sql", "create table old;\n")]);
    repo.set_script("A1.build", "echo 'drop table users;' >schema.sql");
    repo.run_wave("").assert_exit(Reason::Idle, 0);
    assert_contains!(repo.read_output_file("A1.review.1.prompt"), "-create table old;\n+drop table users;");
}
