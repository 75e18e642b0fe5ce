//! Secrets in logs and reports, and the token files of a fleet that a wave does not use.

use crate::{
    assert_contains,
    support::{Fixture, ItemState::Landed, Reason, Verdict, create_repo_with_token},
};

/// Runs a build that prints with `script`. Returns each form of `logs`, read without the wave's variables.
fn read_logs(mut repo: Fixture, name: &str, script: &str) -> [String; 3] {
    repo.set_script("A1.build", &format!("{script}; touch A1.txt"));
    repo.run_wave(&format!("--no-review --pass-env {name}")).assert_exit(Reason::Idle, 0);
    repo.environment.remove(name);
    ["logs A1", "logs A1 --raw", "logs A1 --follow"].map(|command| repo.run_gbfleet(command).stdout)
}

fn create_repo_with_variable(name: &str, value: &str) -> Fixture {
    let mut repo = Fixture::with_items(1);
    repo.environment.insert(name.into(), value.into());
    repo
}

#[test]
fn logs_mask_a_short_password() {
    let repo = create_repo_with_variable("DB_PASSWORD", "tig3r");
    for log in read_logs(repo, "DB_PASSWORD", r#"echo "out $DB_PASSWORD."; echo "err $DB_PASSWORD." >&2"#) {
        assert_contains!(log, "out [secret].", "stderr: err [secret].");
    }
}

#[test]
fn logs_mask_base64_that_wraps_across_lines() {
    let script = r#"printf '%042d%s' 0 "$SERVICE_TOKEN" | base64 | fold -w 76"#;
    for log in read_logs(create_repo_with_token(1), "SERVICE_TOKEN", script) {
        assert_contains!(log, &format!("\n{}[secret]\n", "MDAw".repeat(14)));
    }
}

#[test]
fn logs_mask_utf16() {
    let script = r#"printf '<'; printf %s "$SERVICE_TOKEN" | iconv -t UTF-16LE; echo"#;
    for log in read_logs(create_repo_with_token(1), "SERVICE_TOKEN", script) {
        assert_contains!(log, "<[secret]");
    }
}

#[test]
fn logs_mask_a_secret_behind_json_escapes() {
    let repo = create_repo_with_variable("SHOP_TOKEN", "left&right/9");
    for log in read_logs(repo, "SHOP_TOKEN", r#"printf '%s\n' '{"text": "left\u0026right\/9"}'"#) {
        assert_contains!(log, r#"{"text":"[secret]"}"#);
    }
}

#[test]
fn secret_that_equals_an_enum_variant_or_a_field_name_unmasks_nothing() {
    for schema_word in ["approved", "attempts", "undeclared"] {
        let mut repo = Fixture::with_backlog("- [ ] A1 Use Zq9secretVALUE\n  - touches: other.txt\n");
        repo.environment.insert("MY_TOKEN".into(), "Zq9secretVALUE".into());
        repo.environment.insert("DB_PASSWORD".into(), schema_word.into());
        let run = repo.run_wave("--pass-env DB_PASSWORD").assert_exit(Reason::Idle, 0);
        assert_eq!(run.get_outcome("A1"), (Landed, 1));
        assert_eq!(run.get_item("A1").title, "Use [secret]");
        assert_eq!(run.get_item("A1").verdict, Some(Verdict::Approved));
        assert_eq!(run.json["undeclared"]["gb/wave-A1"][0], "A1.txt");
        assert!(!(run.stdout + &run.stderr).contains("Zq9secretVALUE"), "{schema_word}");
    }
}

#[test]
fn secret_in_a_report_key_is_masked() {
    let mut repo = Fixture::with_backlog("- [ ] A1 Item\n  - touches: other.txt\n");
    repo.environment.insert("MY_TOKEN".into(), "Zq9secretVALUE".into());
    let run = repo.run_wave("--no-review --wave Zq9secretVALUE");
    assert_eq!(run.json["undeclared"]["gb/[secret]-A1"][0], "A1.txt", "{}", run.stdout);
    assert!(!run.stdout.contains("Zq9secretVALUE"));
}

#[test]
fn malformed_fleet_file_is_rejected_even_with_no_fleet() {
    for text in ["accounts.team.token_file = '~/token'\n[providers", "accounts.team.tokenfile = '~/token'"] {
        let repo = Fixture::with_items(1);
        repo.write_fleet_file(text);
        let run = repo.run_wave("--no-review --no-fleet").assert_exit(Reason::Config, 2);
        assert_contains!(run.get_detail(), "fleet.toml:", "hide its token files");
        assert_eq!(repo.list_started_jobs(), Vec::<String>::new());
    }
}

#[test]
fn token_of_an_unused_fleet_does_not_land() {
    let repo = Fixture::with_items(1);
    repo.run_shell("umask 077; echo dummy-team-token >~/token");
    repo.write_fleet_file("accounts.team.token_file = '~/token'\n[providers.claude]");
    repo.set_script("A1.build", "cat ~/token >A1.txt");
    let run = repo.run_wave("--no-review --no-fleet --no-sandbox").assert_exit(Reason::Stuck, 1);
    assert_contains!(run.get_detail(), "A1.txt holds the token in");
}
