//! `fleet.toml` and the commands that change it.

use std::fs;

use insta::assert_snapshot;

use crate::{
    assert_contains,
    support::{Fixture, GBFLEET, Reason, RunningProcess, SandboxLevel},
};

fn read_user_fleet_file(repo: &Fixture) -> String {
    fs::read_to_string(repo.root.join("home/.config/gbfleet/fleet.toml")).unwrap()
}

#[test]
fn concurrent_edits_keep_every_change_and_comment() {
    let repo = Fixture::with_items(1);
    let format_file = |is_enabled: bool| -> String {
        let format_table = |n| {
            format!(
                "# About p{n}\r\n[Providers.p{n}]\r\ncommand = ['worker']\r\nEnabled = {is_enabled} # why {n}\r\n\r\n"
            )
        };
        (1..=20).map(format_table).collect()
    };
    repo.write_fleet_file(&format_file(true));
    let writers: Vec<_> = (1..=20).map(|n| repo.start_gbfleet(&format!("fleet disable p{n}"))).collect();
    assert!(writers.into_iter().all(|writer| writer.wait_for_exit().exit_code == 0));
    assert_eq!(read_user_fleet_file(&repo), format_file(false));
    assert_contains!(repo.run_gbfleet("until").expect_config_error(), "no provider is enabled");
}

#[test]
fn project_fleet_file_can_only_select_user_providers() {
    let repo = Fixture::with_items(1);
    repo.write_fleet_file("routing.judges = ['a']\nproviders.a.command = ['worker']\nproviders.b.command = ['worker']");
    for line in [
        "providers.b.command = ['evil']",
        "providers.b.url = 'http://127.0.0.1:1'",
        "accounts.x.token_file = '/x'",
        "providers.b.key_file = '/x'",
        "providers.b.pass_env = ['X']",
        "providers.c.enabled = true",
    ] {
        repo.write_file("fleet.toml", format!("# ours\n{line}"));
        assert_contains!(
            repo.run_gbfleet("until").expect_config_error(),
            "repo/fleet.toml:2:",
            ".config/gbfleet/fleet.toml"
        );
    }
    repo.write_file("fleet.toml", "[providers.b]");
    assert_contains!(repo.run_gbfleet("until --adapter a").expect_config_error(), "a is absent from");
    assert_eq!(repo.run_gbfleet("until").assert_exit(Reason::Idle, 0).list_providers(), ["b", "b"]);
}

#[test]
fn fleet_file_error_names_its_line_without_the_token() {
    let repo = Fixture::with_items(1);
    let get_error = |line: &str| {
        repo.write_fleet_file(&format!("\u{feff}# mine\r\n\r\n{line}\r\n"));
        let run = repo.run_gbfleet("until").assert_exit(Reason::Config, 2);
        assert!(!format!("{}{}", run.stdout, run.stderr).contains("hunter2"));
        repo.normalize_output(run.get_detail())
    };
    assert_snapshot!(
        get_error("providers.claude.enabeld = true"),
        @"[root]/home/.config/gbfleet/fleet.toml:3: unknown key `enabeld`. Did you mean `enabled`?"
    );
    assert_snapshot!(
        get_error("providers.cluade.enabled = true"),
        @"[root]/home/.config/gbfleet/fleet.toml:3: provider cluade is not a supported agent CLI. Did you mean claude?"
    );
    assert_snapshot!(
        get_error("routing.judges = ['nobody']"),
        @"[root]/home/.config/gbfleet/fleet.toml:3: provider nobody is not in this file. Add a table for it under [providers]"
    );
    assert_snapshot!(
        get_error("providers.claude.enabled\u{a0}= true"),
        @"[root]/home/.config/gbfleet/fleet.toml:3: invalid unquoted key, expected letters, numbers, `-`, `_`. Replace its no-break space with a regular space"
    );
    assert_snapshot!(
        get_error("[providers.claude]\renabled = true"),
        @"[root]/home/.config/gbfleet/fleet.toml:3: carriage return must be followed by newline, expected newline. Save the file with LF or CRLF line endings"
    );
    assert_snapshot!(
        get_error("routing.judges = []"),
        @"[root]/home/.config/gbfleet/fleet.toml:3: invalid value for `judges`. Write at least one provider"
    );
    assert_snapshot!(
        get_error("providers.claude.account = 'team'"),
        @"[root]/home/.config/gbfleet/fleet.toml:3: unknown account. Declare it with `gbfleet fleet account add`"
    );
    assert_snapshot!(
        get_error("accounts.team.token_file = 'sk-ant-oat01-hunter2'"),
        @"[root]/home/.config/gbfleet/fleet.toml:3: `token_file` must be a path, but its value looks like a token. Put the token in a file with mode 600, and write its path"
    );
    assert_snapshot!(
        get_error("providers.x = { url = 'http://127.0.0.1:1', model = 'm', key_env = 'sk-hunter2' }"),
        @"[root]/home/.config/gbfleet/fleet.toml:3: invalid value for `key_env`. Write the name of a variable, and not its value"
    );
    assert_snapshot!(
        get_error("accounts.team.token_file = sk-hunter2"),
        @"[root]/home/.config/gbfleet/fleet.toml:3: string values must be quoted, expected literal string. Write TOML, with straight quotes around strings"
    );
    assert!(!repo.checkout.join(".git/gbfleet").exists());
}

#[test]
fn account_requires_a_private_token_file() {
    let repo = Fixture::with_items(1);
    repo.write_home_file("token", "the-token-itself\n");
    for (argument, expected) in [
        ("sk-ant-oat01-hunter2", "not the path of an existing file"),
        ("hunter2", "not the path of an existing file"),
        ("../home/token", "chmod 600"),
    ] {
        let run = repo.run_gbfleet(&format!("fleet account add team --token-file {argument}"));
        assert_contains!(run.stderr, expected);
        assert_eq!(run.exit_code, 2);
        assert!(!run.stderr.contains("hunter2"));
        assert!(!repo.root.join("home/.config/gbfleet/fleet.toml").exists());
    }
}

#[test]
fn removing_an_account_disables_its_provider() {
    let repo = Fixture::with_items(1);
    repo.write_home_file("token", "the-token-itself\n");
    repo.run_shell("chmod 600 ~/token");
    assert_contains!(
        repo.run_gbfleet("fleet account add team --token-file ../home/token").stdout,
        "claude@team",
        "fingerprint"
    );
    assert!(!read_user_fleet_file(&repo).contains("the-token-itself"));
    assert_contains!(repo.run_gbfleet("fleet account remove team").stdout, "disabled claude");
    assert_eq!(read_user_fleet_file(&repo).trim(), "[providers.claude]\nenabled = false");
}

#[test]
fn init_and_merge_add_only_missing_providers() {
    let mut repo = Fixture::with_items(1);
    repo.install_program("claude", "#!/bin/sh\nexec worker \"$@\"");
    assert_contains!(repo.run_gbfleet("fleet init --accounts-only").stderr, "declares no account");
    assert_contains!(repo.run_gbfleet("fleet init").stdout, "claude", "ready");
    assert_eq!(repo.run_gbfleet("fleet init").exit_code, 2);
    for subcommand in [
        "set-model claude small",
        "set-model claude big --for frontier",
        "set-model claude pen --for docs",
        "set-default claude on",
    ] {
        assert_eq!(repo.run_gbfleet(&format!("fleet {subcommand}")).exit_code, 0, "{subcommand}");
    }
    repo.install_program("codex", "#!/bin/sh\nexec worker \"$@\"");
    repo.environment.insert("DEEPSEEK_API_KEY".into(), "dummy-key-1".into());
    assert_contains!(repo.run_gbfleet("fleet doctor").stdout, "codex is installed, and not in the fleet");
    assert_contains!(
        repo.run_gbfleet("fleet init --merge").stdout,
        "added codex, disabled",
        "added deepseek, disabled"
    );
    assert_contains!(repo.run_gbfleet("fleet enable deepseek").stderr, "no `model`");
    assert_contains!(repo.run_gbfleet("fleet status").stdout, "small frontier=big", "docs goes to claude:pen");
    assert_contains!(repo.run_gbfleet("fleet route 'Fix it'").stdout, "goes to claude:small", "codex is disabled");

    repo.run_shell("umask 077; echo the-token >~/token");
    repo.run_gbfleet("fleet account add team --token-file ../home/token");
    assert_contains!(repo.run_gbfleet("fleet init --accounts-only --force").stdout, "claude@team");
    assert_contains!(read_user_fleet_file(&repo), "[providers.codex]\nenabled = false");
}

#[test]
fn invalid_edit_is_not_saved() {
    let mut repo = Fixture::with_items(1);
    repo.write_fleet_file("[providers.claude]\n");
    repo.environment.insert("EDITOR".into(), "echo 'enabled = maybe' >>".into());
    assert_contains!(repo.run_gbfleet("fleet edit").stderr, "fleet.toml:2:", "your text is in");
    repo.environment.insert("EDITOR".into(), "echo 'enabled = false' >>".into());
    assert_eq!(repo.run_gbfleet("fleet edit").exit_code, 0);
    assert_eq!(read_user_fleet_file(&repo), "[providers.claude]\nenabled = false\n");
}

#[test]
fn project_fleet_file_cannot_override_user_restrictions() {
    let repo = Fixture::with_items(2);
    repo.run_shell("umask 077; echo the-token >~/token");
    repo.write_fleet_file(
        "accounts = { home.token_file = '~/token', work.token_file = '~/token' }\n\
         providers.claude.account = 'home'\n\
         providers.api = { url = 'http://127.0.0.1:1', model = 'm' }\n\
         providers.a = { command = ['worker'], enabled = false, max_workers = 1 }\n\
         providers.b.command = ['worker']",
    );
    for line in ["providers.api.account = 'work'", "providers.claude.account = 'work'"] {
        repo.write_file("fleet.toml", line);
        assert_contains!(
            repo.run_gbfleet("until").expect_config_error(),
            "repo/fleet.toml:1:",
            "only select an account"
        );
    }
    let project_file = "providers.a = { enabled = true, max_workers = 9 }\n[providers.b]\n";
    repo.write_file("fleet.toml", project_file);
    assert_contains!(repo.run_gbfleet("fleet route A1").stdout, "goes to b", "a is disabled");
    assert_contains!(repo.run_gbfleet("fleet enable a").stdout, ".config/gbfleet/fleet.toml");
    repo.set_script("any.build", "mark $GBFLEET_ITEM; await A1; await A2; touch $GBFLEET_ITEM.txt");
    let run = repo.run_gbfleet("until --no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(run.list_providers().iter().filter(|provider| **provider == "a").count(), 1);
    assert_eq!(repo.read_file("fleet.toml"), project_file);
}

#[test]
fn child_cannot_read_the_token_of_an_unused_provider() {
    for flags in ["", "--no-fleet -- worker", "-- worker"] {
        let repo = Fixture::with_items(1);
        repo.run_shell("umask 077; echo the-key >~/key; echo the-token >~/token; echo open >~/other");
        repo.write_fleet_file(
            "accounts.team.token_file = '~/token'\nproviders.a.command = ['worker']\n\
             providers.api = { url = 'http://127.0.0.1:1', model = 'm', key_file = '~/key' }",
        );
        repo.write_file("fleet.toml", "[providers.a]");
        repo.set_script("A1.build", r#"cat ~/key ~/token ~/other >"$OUT/read"; touch A1.txt"#);
        let run = repo.run_gbfleet(&format!("until --no-review {flags}")).assert_exit(Reason::Idle, 0);
        assert_eq!(
            repo.read_output_file("read") == "open\n",
            run.report().confinement != Some(SandboxLevel::None),
            "{flags}"
        );
    }
}

#[test]
fn key_given_as_a_path_or_variable_name_is_not_printed() {
    let repo = Fixture::with_items(1);
    for setting in ["key_env = 'gsk_hunter2Abc'", "key_file = 'hunter2Abc'"] {
        repo.write_fleet_file(&format!("providers.x = {{ url = 'http://127.0.0.1:1', model = 'm', {setting} }}"));
        for command in ["until", "fleet list", "fleet doctor", "fleet route A1"] {
            let run = repo.run_gbfleet(command);
            let expected = run.stdout + &run.stderr;
            assert!(!expected.contains("hunter2"), "{expected}");
            assert!((expected.contains("key_env") || expected.contains("token file")), "{expected}");
        }
    }
}

#[test]
fn model_without_an_adapter_is_rejected() {
    let repo = Fixture::with_items(1);
    repo.write_fleet_file("providers.a.command = ['worker']");
    assert_contains!(repo.run_gbfleet("until --model big").expect_config_error(), "--model big requires --adapter");
}

#[test]
fn unbounded_fleet_file_is_rejected() {
    let repo = Fixture::with_items(1);
    repo.write_fleet_file("providers.a.command = ['worker']");
    repo.run_shell("ln -s /dev/zero fleet.toml");
    assert_contains!(repo.run_gbfleet("until").expect_config_error(), "limit of 1 MiB");
}

#[test]
fn account_can_be_added_after_the_rule_that_names_it() {
    let repo = Fixture::with_items(1);
    repo.run_shell("umask 077; echo the-token >~/token");
    repo.write_fleet_file("providers.claude.account = 'team'\nproviders.a.command = ['worker']");
    assert_contains!(repo.run_gbfleet("fleet list").stderr, "gbfleet fleet account add");
    assert_contains!(repo.run_gbfleet("fleet account add team --token-file ../home/token").stdout, "added claude@team");
    assert_contains!(
        repo.run_gbfleet("fleet account add x --provider a --token-file ../home/token").stderr,
        "accepts a token"
    );
}

#[test]
fn secret_passed_to_a_child_never_lands() {
    let value_with_slash = "/JalrXUtnFEMIK7MDENGbPxRfiCYzEXAMPLEKEYq";
    for (name, value, flags, source) in [
        ("CONNECTION", "Zx81-kkq0-PPa7", "", "the value of CONNECTION"),
        ("BUCKET_SECRET", value_with_slash, "--pass-env BUCKET_SECRET", "the value of BUCKET_SECRET"),
        ("PASTED_KEY", "Zx81-kkq0-PPa7 \n", "--pass-env PASTED_KEY", "the value of PASTED_KEY"),
        ("UNUSED", "", "--copy .env", "a value from .env"),
    ] {
        let repo = Fixture::with_items(1);
        repo.write_fleet_file("[providers.mine]\ncommand = ['leak']\npass_env = ['CONNECTION']");
        repo.install_program("leak", &format!("#!/bin/sh\necho ${name} $(cut -d= -f2 .env) >out.txt"));
        repo.write_file(".env", "DB_PASS=correcthorse\n");
        let mut wave = repo.create_command(GBFLEET);
        wave.env(name, value).args(["until", "--no-review"]).args(flags.split_whitespace());
        let run = RunningProcess::new(&mut wave).wait_for_exit().assert_exit(Reason::Stuck, 1);
        assert_contains!(run.get_detail(), &format!("out.txt holds {source}"));
    }
}

#[test]
fn credential_in_custom_headers_never_lands() {
    let mut repo = Fixture::with_items(2);
    let headers = "X-Team: platform-tools\nProxy-Authorization: Bearer opensesame";
    repo.environment.insert("ANTHROPIC_CUSTOM_HEADERS".into(), headers.into());
    repo.set_script("A1.build", "echo \"${ANTHROPIC_CUSTOM_HEADERS##* }\" >A1.txt; emit_result 1 Done");
    repo.set_script("A2.build", "echo platform-tools >A2.txt; emit_result 1 Done");
    let run = repo.run_claude_wave("--no-review").assert_exit(Reason::Stuck, 1);
    assert_contains!(run.get_detail(), "A1.txt holds a header in ANTHROPIC_CUSTOM_HEADERS");
    assert_eq!(repo.list_landed_items(), ["A2"]);
}
