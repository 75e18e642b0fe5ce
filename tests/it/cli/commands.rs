//! The dry run, `doctor`, `retry`, `demo`, and inferring a project's commands.

use serde_json::{Value, json};

use crate::{
    assert_contains,
    support::{
        Fixture,
        ItemState::{Held, Landed},
        ProcessOutput, Reason, VerifyResult, read_directory_tree,
    },
};

fn find_hold<'a>(plan: &'a ProcessOutput, id: &str) -> &'a Value {
    plan.json["waiting"].as_array().unwrap().iter().find(|hold| hold["item"] == id).unwrap()
}

#[test]
fn dry_run_reports_the_order_and_every_hold() {
    let repo = Fixture::with_backlog(
        "- [ ] A1 One\n  - touches: src/*\n- [ ] A2 Two\n  - touches: src/b.rs\n- [ ] A3 Three\n  - after: A1\n\
         - [ ] A4 Four\n  - touches: d\n- [ ] A5 Five\n  - touches: e\n- [ ] A6 Six\n- [ ] A7 Seven\n  - reach: deploy\n",
    );
    let before = read_directory_tree(&repo.root);
    let plan = repo.run_wave("--dry-run --max-workers 2");
    assert_eq!(plan.exit_code, 0);
    assert_eq!(plan.json["would_delegate"], json!(["A1", "A4"]));
    assert_eq!(plan.json["order"], json!(["A1", "A4", "A2", "A3", "A5", "A6"]));
    for (id, rule, holders, remedy) in [
        ("A2", "touches", json!(["A1"]), "wait for A1 to land or be parked"),
        ("A3", "after", json!(["A1"]), "land A1 first"),
        ("A5", "workers", json!(["A1", "A4"]), "--max-workers"),
        ("A6", "list-order", json!(["A1"]), "--unordered"),
        ("A7", "deploy", json!([]), "yourself"),
    ] {
        assert_eq!(find_hold(&plan, id)["rule"], json!(rule));
        assert_eq!(find_hold(&plan, id)["held_by"], holders);
        assert_contains!(find_hold(&plan, id)["frees"], remedy);
    }
    assert_contains!(find_hold(&plan, "A2")["because"], "src/b.rs", "src/*");
    assert_eq!(read_directory_tree(&repo.root), before);
}

#[test]
fn dry_run_is_read_only_during_and_after_a_wave() {
    let repo = Fixture::with_items(3);
    repo.set_script("A1.build", "echo 'value = 1' >shared.txt").set_script("A2.build", "mark began; await go; exit 1");
    let wave = repo.start_wave("--max-workers 1 --no-review");
    repo.wait_for_marker("began");
    let plan = repo.run_wave("--dry-run");
    assert_eq!(plan.json["would_delegate"], json!(["A3"]));
    assert_eq!(find_hold(&plan, "A2")["rule"], "running");
    repo.create_marker("go");
    wave.wait_for_exit().assert_exit(Reason::Stuck, 1);

    repo.commit_files(&[("shared.txt", "value = 0\nmore\n"), ("A3.txt", "other\n")]);
    let before = read_directory_tree(&repo.root);
    assert_eq!(find_hold(&repo.run_wave("--dry-run"), "A2")["frees"], "gbfleet retry A2");
    assert_eq!(repo.run_gbfleet("doctor -- worker").exit_code, 0);
    assert_eq!(read_directory_tree(&repo.root), before);
}

#[test]
fn dry_run_orders_20000_constrained_items() {
    let chain: String = (1..10_000).map(|n| format!("- [ ] A{n} Link\n  - after: A{}\n", n + 1)).collect();
    let queue: String = (1..=10_000).map(|n| format!("- [ ] B{n} Turn\n  - touches: b{n}, one\n")).collect();
    let plan = Fixture::with_backlog(&format!("{chain}- [ ] A10000 Start\n{queue}")).run_wave("--dry-run");
    let order = plan.json["order"].as_array().unwrap();
    assert_eq!(order.len(), 20_000);
    assert_eq!(json!([order[..4], order[19_998..]]), json!([["A10000", "B1", "A9999", "B2"], ["A1", "B10000"]]));
}

#[test]
fn setup_and_verify_are_inferred_from_project_files() {
    let manifest_with_tests = r#"{"scripts": {"test": "node --test"}}"#;
    for (files, setup, verify) in [
        (&[("Cargo.toml", "[package]"), ("Cargo.lock", "")][..], "", "cargo test"),
        (&[("Cargo.toml", "[workspace]")], "cargo generate-lockfile", "cargo test --workspace"),
        (&[("package.json", manifest_with_tests), ("package-lock.json", "")], "npm ci", "npm test"),
        (
            &[("package.json", manifest_with_tests), ("pnpm-lock.yaml", "")],
            "pnpm install --frozen-lockfile",
            "pnpm test",
        ),
        (&[("package.json", manifest_with_tests), ("yarn.lock", "")], "yarn install --frozen-lockfile", "yarn test"),
        (
            &[("package.json", manifest_with_tests), ("yarn.lock", ""), (".yarnrc.yml", "")],
            "yarn install --immutable",
            "yarn test",
        ),
        (
            &[("package.json", r#"{"scripts": {"test": "echo \"Error: no test specified\" && exit 1"}}"#)],
            "npm install --no-package-lock",
            "",
        ),
        (
            &[("uv.lock", "name = \"pytest\""), ("pyproject.toml", "[dependency-groups]\ntest = ['pytest']")],
            "uv sync --locked --group test",
            "uv run --no-sync python -m pytest",
        ),
        (
            &[("pyproject.toml", "[tool.pytest.ini_options]"), ("src/a.py", "")],
            "",
            "PYTHONPATH=src:$PYTHONPATH python3 -m pytest",
        ),
        (&[("go.mod", ""), ("Makefile", "test:\n\tfalse\n")], "", "go test ./..."),
        (&[("Makefile", "test := 1\n.PHONY: check\nlint check: all\n")], "", "make check"),
        (
            &[("Cargo.toml", ""), ("Cargo.lock", ""), ("package.json", manifest_with_tests), ("package-lock.json", "")],
            "npm ci",
            "cargo test && npm test",
        ),
    ] {
        let stderr =
            Fixture::with_files(&[files, &[("BACKLOG.md", "- [ ] A1 One\n")]].concat()).run_wave("--dry-run").stderr;
        let find_inferred_command = |name: &str| {
            stderr
                .lines()
                .find_map(|line| line.strip_prefix(name)?.strip_suffix(" (inferred)"))
                .unwrap_or_default()
                .to_owned()
        };
        assert_eq!(find_inferred_command("setup: "), setup);
        assert_eq!(find_inferred_command("verify: "), verify);
    }
}

#[test]
fn flags_override_the_project_file_which_overrides_inference() {
    let project = "\u{feff}Verify = 'from file'\r\nbacklog = './docs/plan.md'\r\n";
    let repo = Fixture::with_files(&[("docs/plan.md", "- [ ] A1 One\n"), ("go.mod", ""), ("gbfleet.toml", project)]);
    assert_contains!(repo.run_wave("--dry-run").stderr, "verify: from file\n");
    assert_contains!(repo.run_wave("--dry-run --verify 'from flag'").stderr, "verify: from flag\n");
    let run = repo.run_wave("--no-verify").assert_exit(Reason::Idle, 0);
    assert_eq!(run.get_item("A1").verify, Some(VerifyResult::NotConfigured));
    assert_eq!(repo.read_file_at("gbfleet/wave", "docs/plan.md"), "- [x] A1 One\n");
}

#[test]
fn doctor_passes_a_valid_setup() {
    let repo = Fixture::with_items(1);
    let healthy = repo.run_gbfleet("doctor --adapter claude --binary worker --verify true");
    assert_eq!(healthy.exit_code, 0);
    assert_contains!(healthy.stdout, "PASS    backlog", "9.9.9 (fake)", "UNKNOWN credential");
}

#[test]
fn doctor_fails_flags_that_a_wave_rejects() {
    let run = Fixture::with_items(1).run_gbfleet("doctor --max-workers 0 -- worker");
    assert_eq!(run.exit_code, 1);
    assert_contains!(run.stdout, "FAIL    flags       --max-workers 0 requires --server", "PASS    backlog");
}

#[test]
fn doctor_reports_every_failure_with_its_remedy() {
    let repo = Fixture::with_items(1);
    repo.run_shell("rm ~/.gitconfig; echo '  - tuoches: a' >>BACKLOG.md");
    let unhealthy = repo.run_gbfleet("doctor --adapter claude --binary missing");
    assert_eq!(unhealthy.exit_code, 1);
    assert_eq!(unhealthy.stdout.matches("FAIL").count(), 3);
    assert_contains!(unhealthy.stdout, "git config user.name", "Did you mean `touches`?", "--binary");
}

#[test]
fn retry_rejects_an_item_that_is_not_parked() {
    let repo = Fixture::with_items(1);
    let (unknown, open) = (repo.run_gbfleet("retry A9"), repo.run_gbfleet("retry A1"));
    assert_eq!(unknown.exit_code, 2);
    assert_eq!(open.exit_code, 2);
    assert_contains!(unknown.stderr, "no item \"A9\"");
    assert_contains!(open.stderr, "A1 is not parked");
    assert!(!repo.checkout.join(".git/gbfleet").exists());
}

#[test]
fn demo_runs_a_wave_without_any_configuration() {
    let mut repo = Fixture::empty();
    repo.run_shell("rm ~/.gitconfig");
    repo.environment.insert("CI".into(), "true".into());
    let run = repo.run_gbfleet("demo").assert_exit(Reason::IdleWithWaits, 0);
    assert_eq!(
        ["C2", "C3", "C4", "C5", "C6"].map(|id| run.get_outcome(id)),
        [(Landed, 1), (Landed, 2), (Landed, 1), (Landed, 1), (Held, 0)]
    );
    assert_eq!(run.get_item("C4").refused_commands, ["kubectl"]);
    assert_contains!(run.stderr, "are a script", "FAIL: c_to_f");
    let merged = repo.run_shell(
        "cd ../tmp/gbfleet-demo-*/project; git merge -q gbfleet/wave; sh convert.sh c_to_f 100; cat README.md",
    );
    assert_contains!(merged, "212\n", "- kg_to_g", "- h_to_s");
}
