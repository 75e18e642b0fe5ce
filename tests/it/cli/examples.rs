//! The examples for cron, a systemd timer and GitHub Actions, each run by its own command line.

use std::{fs, os::unix::fs::symlink};

use serde_json::Value;

use crate::support::{Fixture, GBFLEET};

const FAKE_CLAUDE: &str = r#"#!/bin/sh
case "$1" in --version) echo 9.9.9; exit ;; auth) exit ;; esac
cat >/dev/null
[ "$GBFLEET_STEP" = review ] || touch "$GBFLEET_ITEM.txt"
printf '%s\n' '{"type":"result","subtype":"success","is_error":false,"usage":{"input_tokens":7},"result":"{\"verdict\": \"approve\"}"}'
"#;

/// A home with gbfleet, claude and the project where the examples expect them.
fn create_example_home() -> (Fixture, String) {
    let mut repo = Fixture::with_items(1);
    let home = repo.root.join("home");
    fs::create_dir_all(home.join(".cargo/bin")).unwrap();
    symlink(GBFLEET, home.join(".cargo/bin/gbfleet")).unwrap();
    for program in [repo.install_program("claude", FAKE_CLAUDE), repo.root.join("bin/git")] {
        symlink(&program, home.join(".cargo/bin").join(program.file_name().unwrap())).unwrap();
    }
    symlink(&repo.checkout, home.join("project")).unwrap();
    repo.environment.insert("PATH".into(), "/usr/bin:/bin".into());
    (repo, home.display().to_string())
}

fn find_line_suffix<'a>(example: &'a str, prefix: &str) -> &'a str {
    example.lines().find_map(|line| line.trim_start().strip_prefix(prefix)).unwrap()
}

fn assert_landed(repo: &Fixture, report: &str) {
    let report: Value = serde_json::from_str(report).unwrap();
    assert_eq!(report["reason"], "idle", "{report}");
    assert_eq!(report["spend"]["tokens"], 14, "{report}");
    assert_eq!(repo.list_landed_items(), ["A1"]);
}

#[test]
fn crontab_example_lands_an_item() {
    let (example, (mut repo, home)) = (include_str!("../../../examples/unattended/crontab"), create_example_home());
    repo.environment.insert("PATH".into(), find_line_suffix(example, "PATH=").replace("/home/you", &home));
    let command = find_line_suffix(example, "0 1 * * * ");
    assert!(!command.contains('%'), "cron would end the command there");
    repo.run_shell(&format!("cd; {command}"));
    assert_landed(&repo, &repo.read_file("../home/gbfleet-reports.jsonl"));
}

#[test]
fn systemd_timer_example_lands_an_item() {
    let (mut repo, home) = create_example_home();
    let example = include_str!("../../../examples/unattended/nightly-wave.service").replace("%h", &home);
    repo.environment.insert("PATH".into(), find_line_suffix(&example, "Environment=PATH=").into());
    assert_landed(&repo, &repo.run_shell(&format!("cd; {}", find_line_suffix(&example, "ExecStart="))));
}

#[test]
fn github_actions_example_pushes_the_wave_branch() {
    let (example, (mut repo, home)) =
        (include_str!("../../../examples/unattended/github-actions.yml"), create_example_home());
    repo.run_shell("git init -q --bare ../origin.git; git remote add origin ../origin.git; git push -q origin main");
    // A runner has no git identity.
    repo.write_home_file(".gitconfig", "");
    let identity =
        ["GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL"].map(|name| (name, find_line_suffix(example, name)[2..].to_owned()));
    let temp_directory = repo.output_directory.display().to_string();
    let runner_variables =
        [("CI", "true".into()), ("RUNNER_TEMP", temp_directory), ("PATH", format!("{home}/.cargo/bin:/usr/bin:/bin"))];
    repo.environment.extend(identity.into_iter().chain(runner_variables).map(|(name, value)| (name.into(), value)));
    repo.run_shell(&format!("gbfleet {}", find_line_suffix(example, "run: exec gbfleet ")));
    assert_landed(&repo, &repo.read_output_file("report.json"));
    assert_eq!(repo.run_git("-C ../origin.git rev-parse gbfleet/wave"), repo.run_git("rev-parse gbfleet/wave"));
}
