//! `gbfleet service`, with a fake service manager.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf};

use insta::assert_snapshot;
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::{
    assert_contains,
    support::{Fixture, GBFLEET, ProcessOutput, Reason, RunningProcess, SandboxLevel, read_directory_tree},
};

const UNIT_PATH: &str = "../home/.config/systemd/user/gbfleet-drain.service";
const PLIST_PATH: &str = "../home/Library/LaunchAgents/gbfleet.drain.plist";
const ENVIRONMENT_PATH: &str = "../home/.config/gbfleet/services/drain.json";
const SYSTEMCTL: &str = r#"[ "$2" != show ] || cat "$OUT/shown" 2>/dev/null || echo SubState=running"#;
const LAUNCHCTL: &str = r#"case "$1 $2" in
bootstrap*) [ ! -e "$OUT/loaded" ] && touch "$OUT/loaded" ;;
bootout*) rm "$OUT/loaded" ;;
print*gbfleet*) [ -e "$OUT/loaded" ] && printf '\tstate = not running\n\tlast exit code = 1\n' ;;
esac"#;
const SPECIAL_CHARACTERS: &str = "true \"$HOME\" ${X} 100%h \\n <a>&amp; ;\nExecStartPre=/bin/false";

/// Installs the fake manager `program`, which records each call in `$OUT/calls` and fails while `$OUT/down` exists.
fn create_repo_with_manager(program: &str, script: &str) -> Fixture {
    let mut repo = Fixture::with_items(1);
    let record_call = r#"echo "$*" >>"$OUT/calls"; [ ! -e "$OUT/down" ] || { echo no bus >&2; exit 1; }"#;
    repo.install_program(
        program,
        &format!("#!/bin/sh\nOUT='{}'\n{record_call}\n{script}\n", repo.output_directory.display()),
    );
    let keys = [("ANTHROPIC_API_KEY", "the-workers-key-1"), ("AWS_SECRET_ACCESS_KEY", "an-unrelated-key-2")];
    repo.environment.extend(keys.map(|(name, value)| (name.into(), value.into())));
    repo
}

fn install_service(repo: &Fixture, flags: &str, arguments: &str) -> ProcessOutput {
    repo.run_gbfleet(&format!("service install {flags} -- --repo . {} {arguments}", repo.format_writable_flag()))
}

fn install_with_special_characters(repo: &Fixture) -> ProcessOutput {
    install_service(
        repo,
        "--every 15m",
        &format!("--setup {} -- worker ';' ''", shlex::try_quote(SPECIAL_CHARACTERS).unwrap()),
    )
}

/// Starts the unit's command as a manager does: in another directory, with a cleared environment.
fn start_unit(repo: &Fixture) -> RunningProcess {
    let unit = repo.read_file(UNIT_PATH);
    let arguments = shlex::split(unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap()).unwrap();
    let mut command = repo.create_command(arguments[0].strip_prefix(':').unwrap());
    RunningProcess::new(
        command.args(&arguments[1..]).env_clear().env("ANTHROPIC_AUTH_TOKEN", "the-managers").current_dir("/"),
    )
}

fn read_saved_environment(repo: &Fixture) -> Value {
    serde_json::from_str::<Value>(&repo.read_file(ENVIRONMENT_PATH)).unwrap()["variables"].take()
}

#[test]
fn unit_runs_a_wave_with_only_the_required_environment() {
    let repo = create_repo_with_manager("systemctl", SYSTEMCTL);
    repo.set_script("A1.build", r#"env >"$OUT/env"; touch A1.txt; emit_result 5 Done"#);
    let run = install_service(&repo, "", "--adapter claude --binary worker --no-review");
    assert_eq!(run.exit_code, 0, "{}", run.stderr);
    assert_contains!(run.stderr, "--daily-budget");
    assert_contains!(run.stdout, "drain: running a wave", "ANTHROPIC_API_KEY");
    assert_contains!(
        repo.read_output_file("calls"),
        "daemon-reload\n--user enable gbfleet-drain.service\n--user restart gbfleet-drain"
    );
    assert_contains!(repo.read_file(UNIT_PATH), "RestartSec=300\n");
    assert!(
        ![repo.read_file(UNIT_PATH), repo.read_output_file("calls"), run.stdout, run.stderr]
            .concat()
            .contains("the-workers-key")
    );
    assert!(!repo.read_file(ENVIRONMENT_PATH).contains("an-unrelated-key"));
    assert_eq!(repo.checkout.join(ENVIRONMENT_PATH).metadata().unwrap().permissions().mode() & 0o777, 0o600);

    start_unit(&repo).wait_for_exit().assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_landed_items(), ["A1"]);
    assert_contains!(repo.read_output_file("env"), "ANTHROPIC_API_KEY=the-workers-key-1");
    assert!(!repo.read_output_file("env").contains("the-managers"));
}

#[test]
fn stopped_unit_saves_work_that_cannot_contain_its_keys() {
    let repo = create_repo_with_manager("systemctl", SYSTEMCTL);
    let keys = repo.checkout.join(ENVIRONMENT_PATH);
    repo.set_script("A1.build", &format!("cat '{}' >A1.txt; mark edited; hang", keys.display()));
    install_service(&repo, "", "-- worker");
    let wave = start_unit(&repo);
    repo.wait_for_marker("edited");
    wave.send_signal(Signal::SIGTERM);
    let run = wave.wait_for_exit().assert_exit(Reason::Interrupted, 143);
    assert_eq!(
        repo.read_file_at("gb/wave-A1", "A1.txt").is_empty(),
        run.report().confinement != Some(SandboxLevel::None)
    );
}

#[test]
fn world_readable_environment_file_is_rejected() {
    let repo = create_repo_with_manager("systemctl", SYSTEMCTL);
    let keys = repo.checkout.join(ENVIRONMENT_PATH);
    install_service(&repo, "", "-- worker");
    fs::set_permissions(&keys, fs::Permissions::from_mode(0o644)).unwrap();
    assert_contains!(start_unit(&repo).wait_for_exit().stderr, "others can read it", "chmod 600");
}

#[test]
fn variables_named_by_settings_or_flags_are_saved() {
    let mut repo = create_repo_with_manager("systemctl", SYSTEMCTL);
    let variable_names = ["OF_FLEET", "OF_OPENCODE", "PASSED", "KEPT", "GH_TOKEN", "KUBECONFIG", "GBFLEET_NOTIFY"];
    repo.environment.extend(variable_names.map(|name| (name.into(), format!("value-of-{name}"))));
    let settings = r#"{"model": "own/m", "provider": {"own": {"options": {"apiKey": "{env:OF_OPENCODE}"}}}}"#;
    repo.write_home_file(".config/opencode/opencode.json", settings);
    repo.install_program("opencode", "#!/bin/sh\n");
    repo.write_fleet_file("[providers.opencode]\n[providers.own]\ncommand = ['worker']\npass_env = ['OF_FLEET']\n");
    assert_eq!(install_service(&repo, "--keep-env KEPT", "--pass-env PASSED").exit_code, 0);
    assert_eq!(
        variable_names.map(|name| read_saved_environment(&repo)[name].is_string()),
        [true, true, true, true, false, true, true]
    );

    repo.run_shell("git init -q --bare ../origin.git; git remote add origin ../origin.git");
    assert_eq!(install_service(&repo, "", "--push").exit_code, 0);
    assert_eq!(read_saved_environment(&repo)["GH_TOKEN"], "value-of-GH_TOKEN");
    assert_eq!(read_saved_environment(&repo)["KEPT"], Value::Null);
}

#[test]
fn invalid_wave_arguments_are_rejected_before_any_write() {
    let repo = create_repo_with_manager("systemctl", SYSTEMCTL);
    let before = read_directory_tree(&repo.root);
    let get_error = |arguments: &str| {
        let run = repo.run_gbfleet(&format!("service install {arguments}"));
        assert_eq!(run.exit_code, 2, "{arguments}");
        assert!(!run.stderr.contains("the-workers-key"));
        repo.normalize_output(&run.stderr)
    };
    assert_snapshot!(get_error("-- --budget 1M"), @r"
    error: a service requires an explicit repository
      help: Add --repo DIR or --all after `--`
    ");
    assert_snapshot!(get_error("-- --repo . --bugdet 1M"), @r"
    error: unexpected argument '--bugdet' found tip: a similar argument exists: '--budget' tip: to pass '--bugdet' as a value, use '-- --bugdet'
      help: See `gbfleet until --help`
    ");
    assert_snapshot!(get_error("-- --repo ../home -- worker"), @r"
    error: ../home is not in a git repository
      help: Run `git init` and commit there, or name a repository with --repo
    ");
    assert_snapshot!(get_error("-- --repo . --prd NONE -- worker"), @r#"
    error: --prd "NONE" matches no heading with items in BACKLOG.md
      help: No item is under any heading, so omit --prd
    "#);
    assert_snapshot!(get_error("-- --repo . --budget 1M -- worker"), @r"
    error: a budget cannot be enforced, because the exec worker reports no token usage
      help: Limit the wave with --max-children or --deadline instead, exclude that provider, or make the command print its usage and pass --reports-usage
    ");
    assert_snapshot!(get_error("-- --repo . --push -- worker"), @r"
    error: --push needs a remote called origin, or a single remote
      help: Add one with `git remote add origin URL`
    ");
    assert_snapshot!(get_error("-- --repo . -- missing"), @r"
    error: missing is not an executable file, and not on PATH
      help: Check its path and its permissions
    ");
    assert_snapshot!(get_error("-- --repo . --dry-run -- worker"), @"error: --dry-run cannot be used in a service");
    assert_snapshot!(get_error("-- --repo . -- worker --key=the-workers-key-1"), @r"
    error: an argument contains a credential, which the unit would expose to other users
      help: Export it, and pass the variable's name to --pass-env or --keep-env
    ");
    assert_snapshot!(get_error("-- --repo . -- worker \u{1}"), @r#"
    error: "\u{1}" contains a control character
      help: Remove it
    "#);
    assert_snapshot!(get_error("-- --repo . --detach -- worker"), @"error: --detach cannot be used in a service");
    assert_snapshot!(get_error("-- --repo . --notify https://hooks.invalid/x -- worker"), @r"
    error: the unit would expose the URL of --notify to other users
      help: Export it as GBFLEET_NOTIFY instead
    ");
    assert_snapshot!(get_error("-- --all -- worker"), @r"
    error: no ships are configured
      help: `gbfleet ship add NAME DIR` adds one
    ");
    assert_snapshot!(get_error("--keep-env UNSET -- --repo . -- worker"), @r"
    error: --keep-env names a variable that is not set
      help: Export the variable, and pass only its name
    ");
    assert_snapshot!(get_error("--name ../x -- --repo . -- worker"), @r"
    error: invalid value '../x' for '--name <NAME>': expected up to 40 letters, digits, dashes and underscores

    For more information, try '--help'.
    ");
    assert!(read_directory_tree(&repo.root) == before);
}

#[test]
fn install_dry_run_writes_nothing() {
    let repo = create_repo_with_manager("systemctl", SYSTEMCTL);
    let before = read_directory_tree(&repo.root);
    let dry_run = install_service(&repo, "--dry-run", "-- worker");
    assert_contains!(dry_run.stdout, "ExecStart=");
    assert_eq!(dry_run.exit_code, 0);
    assert!(read_directory_tree(&repo.root) == before);
}

#[test]
fn foreign_unit_file_is_not_modified() {
    let repo = create_repo_with_manager("systemctl", SYSTEMCTL);
    repo.write_file(UNIT_PATH, "[Service]\n");
    for run in [install_service(&repo, "", "-- worker"), repo.run_gbfleet("service uninstall")] {
        assert_eq!(run.exit_code, 2);
        assert_contains!(run.stderr, "was not written by");
    }
    assert_eq!(repo.read_file(UNIT_PATH), "[Service]\n");
    assert_eq!(repo.read_output_file("calls"), "");
}

#[test]
fn status_reports_the_manager_state() {
    let repo = create_repo_with_manager("systemctl", SYSTEMCTL);
    assert_contains!(repo.run_gbfleet("service status").stdout, "no service is installed");
    install_service(&repo, "", "-- worker");
    install_service(&repo, "--name other", "-- worker");
    let read_status = |properties: &str| {
        fs::write(repo.output_directory.join("shown"), properties).unwrap();
        let run = repo.run_gbfleet("service status");
        assert_contains!(run.stdout, "other: ", "journalctl");
        format!("{} {}", run.exit_code, run.stdout.lines().next().unwrap())
    };
    let paused = read_status("ExecMainCode=1\nExecMainStatus=2\nSubState=auto-restart\n");
    assert_eq!(paused, "0 drain: waiting for its next wave; the last wave ended with exit 2");
    assert_eq!(read_status("ExecMainCode=0\nExecMainStatus=0\nSubState=dead\n"), "1 drain: not running");
    assert_eq!(install_service(&repo, "", "-- worker").exit_code, 1);

    repo.create_marker("down");
    assert_contains!(read_status(""), "1 drain: unknown", "no bus");
}

#[test]
fn uninstall_removes_the_environment_file_even_if_the_manager_fails() {
    let repo = create_repo_with_manager("systemctl", SYSTEMCTL);
    install_service(&repo, "", "-- worker");
    install_service(&repo, "--name other", "-- worker");
    repo.create_marker("down");
    assert_eq!(repo.run_gbfleet("service uninstall").exit_code, 1);
    assert_eq!([ENVIRONMENT_PATH, UNIT_PATH].map(|file| repo.checkout.join(file).exists()), [false, true]);
    fs::remove_file(repo.output_directory.join("down")).unwrap();
    assert_eq!(repo.run_gbfleet("service uninstall").exit_code, 0);
    assert!(!repo.checkout.join(UNIT_PATH).exists());
    assert_contains!(
        repo.read_output_file("calls"),
        "--user disable --now gbfleet-drain.service\n--user daemon-reload\n"
    );
    assert_contains!(repo.run_gbfleet("service uninstall").stderr, "there is no service drain");
    assert_contains!(repo.run_gbfleet("service status --name other").stdout, "other: ");
}

#[test]
fn launchd_agent_is_loaded_replaced_and_unloaded() {
    let repo = create_repo_with_manager("launchctl", LAUNCHCTL);
    for _ in 0..2 {
        let run = install_with_special_characters(&repo);
        assert_eq!(run.exit_code, 0, "{}", run.stderr);
        assert_contains!(run.stdout, "waiting for its next wave; the last wave ended with exit 1");
    }
    assert_contains!(
        repo.read_file(PLIST_PATH),
        "&lt;a&gt;&amp;amp;",
        "<key>StartInterval</key><integer>900</integer>"
    );
    assert_eq!(repo.run_gbfleet("service uninstall").exit_code, 0);
    let paths =
        [repo.checkout.join(ENVIRONMENT_PATH), repo.checkout.join(PLIST_PATH), repo.output_directory.join("loaded")];
    assert_eq!(Vec::from_iter(paths.into_iter().filter(|file| file.exists())), Vec::<PathBuf>::new());
}

#[test]
#[ignore = "needs python3"]
fn plist_arguments_round_trip() {
    let repo = create_repo_with_manager("launchctl", LAUNCHCTL);
    install_with_special_characters(&repo);
    let script = "import json, plistlib, sys; print(json.dumps(plistlib.load(sys.stdin.buffer)['ProgramArguments']))";
    let arguments: Vec<String> =
        serde_json::from_str(&repo.run_shell(&format!("python3 -c \"{script}\" <{PLIST_PATH}"))).unwrap();
    assert_eq!(arguments[0], GBFLEET);
    assert_eq!(arguments[arguments.len() - 5..], [SPECIAL_CHARACTERS, "--", "worker", ";", ""].map(String::from)[..]);
}

#[test]
#[ignore = "needs systemd-analyze"]
fn systemd_parses_each_unit_argument_literally() {
    let mut repo = create_repo_with_manager("systemctl", SYSTEMCTL);
    install_with_special_characters(&repo);
    repo.environment.insert("XDG_RUNTIME_DIR".into(), repo.output_directory.display().to_string());
    let examples = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/unattended");
    repo.run_shell(&format!("mkdir -p ~/.cargo/bin; ln -s '{GBFLEET}' ~/.cargo/bin; cp '{examples}'/nightly-wave.* ."));
    assert_eq!(
        repo.run_shell(&format!(
            "systemd-analyze --user verify {UNIT_PATH} nightly-wave.service nightly-wave.timer 2>&1"
        )),
        ""
    );
    let dump = repo.run_shell(&format!("SYSTEMD_LOG_LEVEL=debug systemd-analyze --user verify {UNIT_PATH} 2>&1"));
    let expected = r#"--setup "true \"\$HOME\" \${X} 100%h \\n <a>&amp; ;\nExecStartPre=/bin/false" -- worker ";" """#;
    assert_contains!(dump.lines().find(|line| line.contains("Command Line:")), expected);
}
