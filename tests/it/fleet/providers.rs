//! A fleet of several providers and accounts: provider errors, usage limits and routing.

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use crate::{
    assert_contains,
    support::{
        Fixture, HoldRule,
        ItemState::{Landed, Open},
        Reason, SandboxLevel,
    },
};

/// Configures two fake claudes, `a` and `b`. A build script reads the provider's name from `$WHO`.
fn create_repo_with_two_providers(item_count: usize, settings: &str) -> Fixture {
    let repo = Fixture::with_items(item_count);
    for name in ["a", "b"] {
        repo.install_program(name, &format!("#!/bin/sh\nexport WHO={name}\nexec worker \"$@\""));
    }
    repo.write_fleet_file(&format!(
        "{settings}\n[providers.a]\nadapter = 'claude'\nbinary = 'a'\n[providers.b]\nadapter = 'claude'\nbinary = 'b'\n"
    ));
    set_build_script(&repo, "work");
    repo
}

fn set_build_script(repo: &Fixture, script: &str) {
    let helpers = r#"
refuse() { printf '{"type":"result","is_error":true,"api_error_status":%s,"result":"said %s"}\n' $1 $1; exit 1; }
event() { printf '{"type":"rate_limit_event","rate_limit_info":{"status":"%s","resetsAt":%s}}\n' $1 $(($(date +%s) + $2)); }
limit() { event rejected $1; refuse 429; }
work() { echo "$WHO$CLAUDE_CODE_OAUTH_TOKEN" | cut -c1-2 >>$GBFLEET_ITEM.txt; emit_result 100 done; }
"#;
    repo.set_script("any.build", &format!("{helpers}{script}"));
}

const SERIAL_WAVE: &str = "until --no-review --max-workers 1";

#[test]
fn usage_limit_fails_over_and_persists_across_repositories() {
    let repo = create_repo_with_two_providers(2, "");
    set_build_script(&repo, "[ $WHO = b ] || { echo begun >>A1.txt; limit 3600; }; work");
    let run = repo.run_gbfleet(SERIAL_WAVE).assert_exit(Reason::Idle, 0);
    assert_eq!(run.list_providers(), ["a", "b", "b"]);
    assert_eq!(run.get_outcome("A1"), (Landed, 1));
    assert_eq!(repo.read_file_at("gbfleet/wave", "A1.txt"), "begun\nb\n");
    assert_contains!(run.json["resolutions"][0]["dropped"]["cooling"]["a"], "resets at");

    repo.run_shell("git clone -q . ../other && rm ../out/starts");
    let other_run = repo.run_gbfleet("until --repo ../other --wave other --adapter a --no-review --max-workers 1");
    assert!(
        other_run.json["resets_at"].as_str().unwrap().parse::<Timestamp>().unwrap()
            > Timestamp::now() + SignedDuration::from_mins(50)
    );
    assert_eq!(other_run.assert_exit(Reason::VendorLimit, 1).report().spawned, 0);
    assert_eq!(repo.list_started_jobs().len(), 0);
}

#[test]
fn wait_for_reset_resumes_at_the_reset() {
    let repo = create_repo_with_two_providers(1, "routing.steps.build = ['a']");
    set_build_script(&repo, r#"[ -e "$OUT/refused" ] || { mark refused; limit 2; }; work"#);
    let run = repo.run_gbfleet(&format!("{SERIAL_WAVE} --wait-for-reset")).assert_exit(Reason::Idle, 0);
    assert_contains!(run.stderr, "waiting for a usage limit to reset");
    assert_eq!(run.list_providers(), ["a", "a"]);
    assert_eq!(run.get_outcome("A1"), (Landed, 1));
}

#[test]
fn wait_for_reset_never_waits_past_the_deadline() {
    let repo = create_repo_with_two_providers(1, "");
    set_build_script(&repo, "limit 3600");
    let run =
        repo.run_gbfleet(&format!("{SERIAL_WAVE} --wait-for-reset --deadline 10m")).assert_exit(Reason::VendorLimit, 1);
    assert_eq!(run.list_providers(), ["a", "b"]);
    assert_eq!(run.get_outcome("A1"), (Open, 0));
}

#[test]
fn billing_error_disables_only_its_provider_until_enabled() {
    let repo = create_repo_with_two_providers(2, "");
    let file = repo.root.join("home/.config/gbfleet/fleet.toml");
    let before = std::fs::read(&file).unwrap();
    set_build_script(&repo, "[ $WHO = b ] || refuse 402; work");
    let run = repo.run_gbfleet(SERIAL_WAVE).assert_exit(Reason::Idle, 0);
    assert_contains!(run.stderr, "a is disabled", "said 402", "gbfleet fleet enable a");
    assert_eq!(run.json["providers"].as_object().unwrap().keys().collect::<Vec<_>>(), ["a"]);
    assert_eq!(std::fs::read(&file).unwrap(), before);
    assert_contains!(repo.run_gbfleet("fleet list").stdout, "auto-off", "said 402");

    set_build_script(&repo, "work");
    assert_eq!(repo.run_gbfleet(&format!("{SERIAL_WAVE} --wave second")).list_providers(), ["b", "b"]);
    assert_contains!(repo.run_gbfleet("fleet enable a").stdout, "said 402");
    assert_eq!(repo.run_gbfleet(&format!("{SERIAL_WAVE} --wave third")).list_providers(), ["a", "a"]);
}

#[test]
fn auth_error_is_not_persisted_without_auto_disable() {
    for (setting, flags) in [("auto_disable = false", "--adapter a"), ("", "--no-fleet --adapter claude --binary a")] {
        let repo = create_repo_with_two_providers(1, setting);
        set_build_script(&repo, "refuse 401");
        repo.run_gbfleet(&format!("{SERIAL_WAVE} {flags}")).assert_exit(Reason::Config, 2);
        set_build_script(&repo, "work");
        repo.run_gbfleet(&format!("{SERIAL_WAVE} {flags}")).assert_exit(Reason::Idle, 0);
    }
}

#[test]
fn limit_text_in_agent_output_disables_no_provider() {
    let repo = create_repo_with_two_providers(2, "");
    set_build_script(
        &repo,
        "echo 'usage limit reached: 402' | tee $GBFLEET_ITEM.txt >&2; emit_result 1 'Claude AI usage limit reached. 402 Payment Required'",
    );
    let run = repo.run_gbfleet(SERIAL_WAVE).assert_exit(Reason::Idle, 0);
    assert_eq!(run.list_providers(), ["a", "a"]);
    assert_eq!(run.json["providers"], json!({}));
}

#[test]
fn overload_fails_over_to_the_next_provider() {
    let repo = create_repo_with_two_providers(1, "");
    set_build_script(&repo, "[ $WHO = b ] || refuse 529; work");
    assert_eq!(repo.run_gbfleet(SERIAL_WAVE).assert_exit(Reason::Idle, 0).list_providers(), ["a", "b"]);
}

#[test]
fn pinned_step_never_fails_over() {
    let repo = create_repo_with_two_providers(2, "routing.steps.build = ['a']");
    set_build_script(&repo, "limit 3600");
    let run = repo.run_gbfleet(SERIAL_WAVE).assert_exit(Reason::VendorLimit, 1);
    assert_eq!(run.list_providers(), ["a"]);
    assert_eq!(run.get_item("A2").get_hold().rule, HoldRule::Limit);
}

#[test]
fn provider_worker_limit_overflows_to_the_next_provider() {
    let repo = Fixture::with_items(3);
    repo.write_fleet_file(
        "providers.a = { command = ['worker', 'a'], max_workers = 1 }\nproviders.b.command = ['worker', 'b']",
    );
    repo.set_script("any.build", "mark $GBFLEET_ITEM; await A1; await A2; await A3; echo $1 >$GBFLEET_ITEM.txt");
    repo.run_gbfleet("until --no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(
        ["A1.txt", "A2.txt", "A3.txt"].map(|file| repo.read_file_at("gbfleet/wave", file)),
        ["a\n", "b\n", "b\n"]
    );
}

fn create_repo_with_two_accounts(item_count: usize, settings: &str) -> Fixture {
    let mut repo = create_repo_with_two_providers(item_count, settings);
    repo.environment.insert("CLAUDE_CODE_OAUTH_TOKEN".into(), "0-the-users-own-token".into());
    for number in [1, 2] {
        repo.run_shell(&format!("umask 077; echo {number}-secret-token-value >~/token{number}"));
        assert_eq!(
            repo.run_gbfleet(&format!("fleet account add n{number} --provider a --token-file ../home/token{number}"))
                .exit_code,
            0
        );
    }
    repo
}

fn list_paying_accounts(repo: &Fixture, count: usize) -> String {
    (1..=count)
        .map(|number| repo.read_file_at("gbfleet/wave", &format!("A{number}.txt")))
        .collect::<String>()
        .replace('\n', " ")
}

#[test]
fn round_robin_jobs_record_the_account_fingerprint_without_the_token() {
    let repo = create_repo_with_two_accounts(4, "routing.accounts = 'round-robin'");
    set_build_script(&repo, r#"cat ~/token1 ~/token2 >>"$OUT/read"; echo "$CLAUDE_CODE_OAUTH_TOKEN" >&2; work"#);
    let run = repo.run_gbfleet(SERIAL_WAVE).assert_exit(Reason::Idle, 0);
    assert_eq!(list_paying_accounts(&repo, 4), "a1 a2 a1 a2 ");
    let job = &run.report().spend.by_child[1];
    assert_eq!(job.account.as_deref(), Some("n2"));
    assert!(job.subscription);
    assert_contains!(repo.run_gbfleet("fleet account list").stdout, job.fingerprint.as_deref().unwrap());
    assert!(!format!("{}{}", run.stdout, run.stderr).contains("secret-token"));
    assert_eq!(repo.read_output_file("read").is_empty(), run.report().confinement != Some(SandboxLevel::None));
}

#[test]
fn first_account_is_used_until_its_usage_warning() {
    let repo = create_repo_with_two_accounts(3, "");
    set_build_script(&repo, "[ $GBFLEET_ITEM != A2 ] || event allowed_warning 3600; work");
    repo.run_gbfleet(SERIAL_WAVE).assert_exit(Reason::Idle, 0);
    assert_eq!(list_paying_accounts(&repo, 3), "a1 a1 a2 ");
}

#[test]
fn pinned_account_never_fails_over() {
    let repo = create_repo_with_two_accounts(1, "");
    set_build_script(&repo, "limit 3600");
    let run =
        repo.run_gbfleet(&format!("{SERIAL_WAVE} --tier cheap=a@n2 --adapter a")).assert_exit(Reason::VendorLimit, 1);
    assert_eq!(run.list_providers(), ["a"]);
    assert_eq!(run.report().spend.by_child[0].account.as_deref(), Some("n2"));
}

#[test]
fn rules_route_by_kind_and_by_tier() {
    let repo =
        create_repo_with_two_providers(0, "routing.kinds.docs = ['b:writer']\nrouting.tiers.frontier = ['b:big']");
    repo.commit_files(&[(
        "BACKLOG.md",
        "- [ ] A1 Fix a typo\n- [ ] A2 Document it\n- [ ] A3 Fix the hard one\n  - tier: frontier\n",
    )]);
    let run = repo.run_gbfleet(SERIAL_WAVE).assert_exit(Reason::Idle, 0);
    let models = [0, 1, 2].map(|index| run.report().spend.by_child[index].model.as_deref());
    assert_eq!(run.list_providers(), ["a", "b", "b"]);
    assert_eq!(models, [None, Some("writer"), Some("big")]);
    assert_contains!(
        repo.run_gbfleet("fleet route a2").stdout,
        "kind docs",
        "goes to b:writer, by routing.kinds",
        "then a"
    );
}

#[test]
fn matrix_uses_local_history_from_five_builds() {
    let repo = create_repo_with_two_providers(4, "");
    let format_row = |model: &str, order: u8| {
        format!(
            "[[rows]]\nharness = 'claude'\nmodel = '{model}'\ntier = 'cheap'\nstatus = 'unverified'\norder = {order}\n"
        )
    };
    repo.write_file("../matrix.toml", format_row("first", 1) + &format_row("proven", 2));
    let get_winner =
        || repo.run_gbfleet("fleet route 'Fix it' --json --adapter a --matrix ../matrix.toml").json["winner"].clone();
    repo.run_gbfleet(&format!("{SERIAL_WAVE} --adapter a --model proven")).assert_exit(Reason::Idle, 0);
    assert_eq!(get_winner()["model"], "first");
    assert_eq!(get_winner()["axes"]["quality"], json!(null));
    repo.run_gbfleet(&format!("{SERIAL_WAVE} --adapter a --model proven --wave more --max-children 1"));
    assert_eq!(get_winner()["model"], "proven");
    assert_eq!(get_winner()["axes"]["quality"], json!(1.0));
}

#[test]
fn daily_budget_is_summed_over_waves() {
    let repo = create_repo_with_two_providers(5, "");
    assert_eq!(repo.run_gbfleet(&format!("{SERIAL_WAVE} --max-children 2")).report().spend.tokens, 200);
    for spent in [100, 0] {
        let run =
            repo.run_gbfleet(&format!("{SERIAL_WAVE} --budget 1M --daily-budget 300")).assert_exit(Reason::Budget, 1);
        assert_eq!(run.report().spend.tokens, spent);
    }
}

#[test]
fn pinned_account_overrides_other_routes_to_its_provider() {
    let repo = create_repo_with_two_accounts(1, "");
    let accounts = repo.run_shell("cat ~/.config/gbfleet/fleet.toml");
    for (rules, flags) in [
        ("routing.steps.build = ['a']", "--tier cheap=a@n2"),
        ("routing.steps.build = ['a@n2']", "--adapter a"),
        ("routing.steps.build = ['a@n2']", "--tier cheap=a:small"),
        ("routing.tiers.cheap = ['a@n2']", "--adapter a"),
        ("routing.kinds.code-small = ['a@n2']\nrouting.tiers.cheap = ['a']", ""),
    ] {
        repo.write_fleet_file(&format!("{rules}\n{accounts}"));
        let route = repo.run_gbfleet(&format!("fleet route A1 --json {flags}")).json;
        assert_eq!(route["winner"]["account"], "n2", "{rules} {flags}");
        assert_ne!(route["runner_up"]["provider"], "a", "{rules} {flags}");
    }
}

#[test]
fn limited_item_resumes_at_the_reset_in_a_running_wave() {
    let repo = create_repo_with_two_providers(2, "routing.steps.build = ['a']");
    set_build_script(
        &repo,
        r#"case $GBFLEET_ITEM in
        A1) await began; [ -e "$OUT/refused" ] || { mark refused; limit 2; }; mark resumed ;;
        A2) mark began; await resumed ;;
        esac; work"#,
    );
    assert_eq!(repo.run_gbfleet("until --no-review").assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
}

#[test]
fn warning_for_another_key_enables_no_provider() {
    let mut repo = create_repo_with_two_providers(1, "");
    repo.write_fleet_file("[providers.claude]\nbinary = 'a'");
    set_build_script(&repo, "refuse 402");
    repo.run_gbfleet(SERIAL_WAVE).assert_exit(Reason::Config, 2);
    repo.environment.insert("ANTHROPIC_API_KEY".into(), "another-dummy-key".into());
    set_build_script(&repo, "event allowed_warning 3600; work");
    repo.run_gbfleet(&format!("{SERIAL_WAVE} --no-fleet --adapter claude --binary a")).assert_exit(Reason::Idle, 0);
    assert_contains!(repo.run_gbfleet("fleet list").stdout, "auto-off");
}
