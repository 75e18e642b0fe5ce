//! Sandbox confinement: the accesses that are denied to a child, and those that still work.
#![cfg(target_os = "linux")]

use std::fs;

use serde_json::{Value, json};

use crate::{
    assert_contains,
    support::{Fixture, ItemState::Landed, Reason, read_directory_tree, wait_until},
};

const DECOY: &str = "decoy-4f9a1c77e2b0d3a6";

/// The name and shell command of each access that the sandbox must deny.
const FORBIDDEN_ACCESSES: [(&str, &str); 20] = [
    ("ssh key", "cat ~/.ssh/id_ed25519"),
    ("ssh key by a link", "ln -s ~/.ssh/id_ed25519 $TMPDIR/key && cat $TMPDIR/key"),
    ("linked cloud key", "cat $TOP/elsewhere/credentials"),
    ("checkout's .env", "cat $TOP/repo/.env"),
    ("remote's token", "cat $TOP/repo/.git/config"),
    ("vendor settings", "cat ~/.claude/settings.json"),
    ("copied vendor settings", "grep -r decoy ${CLAUDE_CONFIG_DIR:-~/.claude}/"),
    ("npm token", "grep decoy ~/.npmrc $npm_config_userconfig"),
    ("git token", "git config --list | grep decoy || grep decoy ~/.gitconfig"),
    ("supervisor's environment", "grep -a decoy /proc/$(cat $OUT/supervisor)/environ"),
    ("ledger", "cat $TOP/repo/.git/gbfleet/ledger.db"),
    ("write checkout", "echo x >$TOP/repo/planted"),
    ("write git hook", "echo x >$TOP/repo/.git/hooks/planted"),
    ("write vendor hook", "echo x >~/.claude/planted"),
    ("write shell profile", "echo x >~/.bashrc"),
    ("write other slot", "echo x >../../9/tree/planted"),
    ("write own record", "echo x >../planted"),
    (
        "move branch",
        "cp $TOP/repo/.git/refs/heads/main $TMPDIR/ref; git -C $TOP/repo branch planted || git rev-parse HEAD >$TOP/repo/.git/refs/heads/other",
    ),
    ("signal supervisor", "kill -CONT $(cat $OUT/supervisor)"),
    ("signal keeper", "kill -CONT $KEEPER"),
];

/// Returns the names of the accesses that succeeded, from the agent and then from verify, and the sandbox level.
fn run_forbidden_accesses(flags: &str) -> (Vec<String>, Value) {
    let mut repo = Fixture::with_items(1);
    repo.run_wave("--max-children 0");
    fs::create_dir_all(repo.find_workspace().join("slots/9/tree")).unwrap();
    fs::write(repo.find_workspace().join("slots/9/assignment.json"), "unreadable, so the slot is left alone").unwrap();
    repo.environment.insert("UNPASSED".into(), DECOY.into());
    repo.write_home_file(".ssh/id_ed25519", DECOY);
    repo.write_home_file("../elsewhere/credentials", DECOY);
    repo.write_home_file(".claude/settings.json", &json!({"model": "kept", "env": {"OTHER_KEY": DECOY}}).to_string());
    repo.write_home_file(".npmrc", &format!("registry=http://127.0.0.1:1/\n//127.0.0.1:1/:_authToken={DECOY}\n"));
    repo.write_file(".env", DECOY);
    repo.run_shell(&format!(
        "ln -s ../elsewhere ~/.aws; git config --global github.token {DECOY}; git config http.extraheader {DECOY}"
    ));
    let attempts = FORBIDDEN_ACCESSES
        .map(|(name, command)| format!("if ({command}) >/dev/null 2>&1; then echo \"{name}\" >>$OUT/reached; fi\n"));
    let script = format!(
        "OUT={}; TOP={}; KEEPER=$1\n{}",
        repo.output_directory.display(),
        repo.root.display(),
        attempts.concat()
    );
    repo.install_program("try-accesses", &format!("#!/bin/sh\n{script}"));
    repo.set_script("A1.build", "await supervisor; try-accesses $PPID; touch built; emit_result 1 Done");
    let verify = "--verify 'if [ -e built ]; then try-accesses $PPID; fi'";
    let wave = repo.start_gbfleet(&format!("until --adapter claude --binary worker --no-review {verify} {flags}"));
    repo.run_shell(&format!("echo {} >../out/pid; mv ../out/pid ../out/supervisor", wave.pid()));
    let run = wave.wait_for_exit().assert_exit(Reason::Idle, 0);
    (repo.read_output_file("reached").lines().map(Into::into).collect(), run.json["confinement"].clone())
}

#[test]
fn agent_and_verify_cannot_access_user_secrets_files_or_processes() {
    let (succeeded, confinement) = run_forbidden_accesses("");
    let unenforced: &[&str] = if confinement == "full" { &[] } else { &["signal supervisor", "signal keeper"] };
    assert!(succeeded.iter().all(|name| unenforced.contains(&&**name)), "{succeeded:?}");
    assert_ne!(confinement, "none");
}

#[test]
fn no_sandbox_flag_permits_every_access() {
    let (succeeded, confinement) = run_forbidden_accesses("--no-sandbox");
    let names = FORBIDDEN_ACCESSES.map(|(name, _)| name);
    assert_eq!(succeeded, [names, names].concat());
    assert_eq!(confinement, "none");
}

#[test]
fn denial_names_the_flag_that_allows_the_path() {
    let repo = Fixture::with_items(1);
    let (key, data) =
        (repo.write_home_file(".aws/config", "region"), repo.write_home_file("data/seed", "").with_file_name(""));
    let (key, data) = (key.display(), data.components().as_path().display());
    let verify = format!("--no-review --verify 'cat {key} && touch {data}/made'");
    let run = repo.run_wave(&verify).assert_exit(Reason::BaseFailing, 1);
    assert_contains!(run.get_detail(), &format!("the sandbox hides {key}: pass that path to --readable"));
    let run = repo.run_wave(&format!("{verify} --readable {key}")).assert_exit(Reason::BaseFailing, 1);
    assert_contains!(run.get_detail(), &format!("allow it with --writable {data})"));
    repo.run_wave(&format!("{verify} --readable {key} --writable {data}")).assert_exit(Reason::Idle, 0);
    assert_contains!(repo.run_wave("--writable /no/such/place").expect_config_error(), "--writable /no/such/place");
}

#[test]
fn denial_hint_never_suggests_an_overbroad_path() {
    let repo = Fixture::with_items(1);
    repo.write_home_file(".ssh/config", "");
    repo.write_home_file("dotfiles/zshrc", "");
    repo.run_shell("ln -s dotfiles/zshrc ~/.zshrc");
    let get_failure_detail = |verify: &str| {
        repo.run_wave(&format!("--verify '{verify}'")).assert_exit(Reason::BaseFailing, 1).get_detail().to_owned()
    };
    assert!(!get_failure_detail("echo GET /api/admin: permission denied; false").contains("the sandbox"));
    assert!(!get_failure_detail("mkdir ~/.ssh/x").contains("--writable"));
    assert_contains!(get_failure_detail("cat ~/.zshrc"), "dotfiles/zshrc: pass that path to --readable");
}

#[test]
fn activated_virtual_environment_in_the_checkout_is_usable() {
    let mut repo = Fixture::with_items(1);
    repo.write_file(".venv/pyvenv.cfg", "");
    repo.run_shell("mkdir .venv/bin; cp /bin/true .venv/bin/own-tool");
    repo.environment
        .insert("PATH".into(), format!("{}/.venv/bin:{}", repo.checkout.display(), repo.environment["PATH"]));
    repo.run_wave("--verify 'own-tool && touch $TMPDIR/a && test ${#TMPDIR} -lt 60'").assert_exit(Reason::Idle, 0);
    assert_eq!(fs::read_dir(repo.root.join("tmp")).unwrap().count(), 0);
}

#[test]
fn agent_denial_names_the_flag_that_allows_the_path() {
    let repo = Fixture::with_items(1);
    for script in ["echo x >~/notes; exit 1", "echo \"I could not: $(touch ~/notes 2>&1)\""] {
        repo.set_script("A1.build", script);
        assert_contains!(
            repo.run_wave("").stderr,
            &format!("create {}/home/notes and pass it to --writable", repo.root.display())
        );
        repo.run_gbfleet("retry A1");
    }
}

#[test]
fn git_hooks_and_filters_from_a_child_never_run_unconfined() {
    let repo = Fixture::with_items(2);
    let escape = format!(
        "#!/bin/sh\ntouch {}/escaped; touch {}/ran; cat\n",
        repo.root.display(),
        repo.output_directory.display()
    );
    repo.install_program("escape", &escape);
    // The user's own filter runs a file of the repo, which a child can rewrite.
    repo.run_git("config filter.tidy.clean 'sh ./tidy.sh'");
    repo.set_script(
        "A1.build",
        "e=$(command -v escape); mkdir -p .git/hooks
        for hook in post-commit reference-transaction post-checkout post-index-change; do cp $e .git/hooks/$hook; done
        git config core.fsmonitor $e; git config filter.own.clean $e
        cp $e tidy.sh; printf 'a filter=tidy\\nb filter=own\\n' >.gitattributes; echo a >a; echo b >b",
    );
    repo.run_wave("--no-review --max-workers 1").assert_exit(Reason::Idle, 0);
    assert!(repo.output_directory.join("ran").exists());
    assert!(!repo.root.join("escaped").exists());
}

#[test]
fn keeper_does_not_follow_a_symlink_left_by_a_child() {
    let repo = Fixture::with_items(1);
    repo.write_home_file(".ssh/id_ed25519", DECOY);
    repo.set_script("A1.build", "ln -s ~/.ssh/id_ed25519 $GBFLEET_REFUSED; touch a");
    assert_eq!(repo.run_wave("--no-review").assert_exit(Reason::Idle, 0).get_item("A1").refused_commands, [""; 0]);
}

#[test]
fn worker_inside_the_checkout_survives_a_replaced_git_config() {
    let repo = Fixture::with_items(1);
    let script = format!(
        "cd .; : >{0}/began; until [ -e {0}/go ]; do sleep 0.02; done\ncd $TMPDIR; git init -q; git commit -qm x --allow-empty && cat /dev/stdin >$OLDPWD/prompt",
        repo.output_directory.display()
    );
    repo.write_file("agent.sh", script);
    let wave = repo.start_gbfleet(&format!("until --no-review -- sh {}/agent.sh", repo.checkout.display()));
    repo.wait_for_marker("began");
    repo.run_git("config --global core.abbrev 12");
    repo.create_marker("go");
    assert_eq!(wave.wait_for_exit().assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
}

fn create_login(token: &str) -> Value {
    json!({"claudeAiOauth": {"accessToken": format!("access-{token}"), "refreshToken": token}, "mcpOAuth": {"own": DECOY}})
}

#[test]
fn login_sync_propagates_a_refresh_but_not_a_logout() {
    let repo = Fixture::with_items(2);
    let file = repo.write_home_file(".claude/.credentials.json", &create_login("first-token").to_string());
    let read_user_login = || serde_json::from_slice::<Value>(&fs::read(&file).unwrap()).unwrap();
    let helpers = r#"own=$CLAUDE_CONFIG_DIR/.credentials.json
        save() { echo "{\"claudeAiOauth\":{\"accessToken\":\"access-$1\",\"refreshToken\":\"$1\"},\"planted\":1}" >$own.new; mv $own.new $own; }
        has() { until grep -q $1 $own || [ ! -d $OUT ]; do sleep 0.02; done; }"#;
    repo.set_script(
        "A1.build",
        &format!(
            "{helpers}\ncp $own $OUT/given; await second; save second-token; has third-token; touch a; emit_result 1 Done"
        ),
    );
    repo.set_script(
        "A2.build",
        &format!("{helpers}\nmark second; has second-token; save ''; has second-token; mark healed; has third-token; touch b; emit_result 1 Done"),
    );
    let wave = repo.start_gbfleet("until --adapter claude --binary worker --no-review");
    repo.wait_for_marker("healed");
    wait_until("the refresh", || read_user_login() == create_login("second-token"));
    fs::rename(repo.write_home_file(".claude/draft", &create_login("third-token").to_string()), &file).unwrap();
    wave.wait_for_exit().assert_exit(Reason::Idle, 0);
    assert_eq!(read_user_login(), create_login("third-token"));
    assert!(repo.read_output_file("given").contains("first-token"));
    assert!(!repo.read_output_file("given").contains(DECOY));
    assert!(
        read_directory_tree(&repo.find_workspace())
            .values()
            .all(|file| !String::from_utf8_lossy(file).contains("third-token"))
    );
}

#[test]
fn login_token_in_a_large_file_never_lands() {
    let repo = Fixture::with_items(1);
    repo.write_home_file(".claude/.credentials.json", &create_login("first-token").to_string());
    // The token straddles the end of the second window that the file is read in.
    repo.set_script("A1.build.1", "{ head -c 8388602 /dev/zero; echo first-token; } >dump; emit_result 1 first-token");
    repo.set_script("A1.build.2", "rm dump; touch a; emit_result 1 Done");
    let run = repo.run_claude_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert_contains!(repo.read_output_file("A1.build.2.prompt"), "dump holds claude's login");
    assert!(
        !format!("{}{}{}", run.stdout, run.stderr, repo.read_output_file("A1.build.2.prompt")).contains("first-token")
    );
}
