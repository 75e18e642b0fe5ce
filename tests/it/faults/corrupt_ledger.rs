//! A corrupt ledger is named with its path, and the recovery that the message gives loses no work.

use std::{fs, path::Path};

use crate::{
    assert_contains,
    support::{ClusterFixture, Database, Fixture, Reason, wait_until},
};

const PAGE_SIZE: usize = 4096;

fn truncate_database(bytes: &mut Vec<u8>) {
    bytes.truncate(bytes.len() / 2 + 100);
}

fn replace_with_garbage(bytes: &mut Vec<u8>) {
    *bytes = b"not a database\n".repeat(500);
}

fn overwrite_middle_page(bytes: &mut Vec<u8>) {
    let offset = bytes.len() / PAGE_SIZE / 2 * PAGE_SIZE;
    bytes.splice(offset..offset + PAGE_SIZE, [0xa5; PAGE_SIZE]);
}

fn corrupt_file(path: &Path, corrupt: fn(&mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = fs::read(path).unwrap();
    corrupt(&mut bytes);
    fs::write(path, &bytes).unwrap();
    bytes
}

/// Runs the shell command that `message` quotes first.
fn run_recovery_command(repo: &Fixture, message: &str) {
    repo.run_shell(message.split('`').nth(1).unwrap());
}

#[test]
fn every_command_names_a_corrupt_ledger_and_leaves_it_unchanged() {
    for corrupt in [truncate_database, replace_with_garbage, overwrite_middle_page] {
        let repo = Fixture::with_items(2);
        repo.run_wave("--no-review --max-children 1").assert_exit(Reason::Cap, 1);
        let path = repo.checkout.join(".git/gbfleet/ledger.db");
        let (expected_bytes, expected_cause) = (corrupt_file(&path, corrupt), format!("{} is corrupt", path.display()));
        assert_contains!(repo.run_wave("").expect_config_error(), &expected_cause, "mv ");
        let commands = [
            "status",
            "show A1",
            "logs A1",
            "diff A1",
            "report",
            "stats",
            "wait",
            "gc",
            "say A2 hello",
            "until --dry-run -- worker",
        ];
        for command in commands {
            let run = repo.run_gbfleet(command);
            assert_eq!(run.exit_code, 2, "{command}: {}", run.stderr);
            assert_contains!(run.stderr, &expected_cause, "mv ");
        }
        assert!(fs::read(&path).unwrap() == expected_bytes);
    }
}

#[test]
fn recovery_keeps_landed_work_item_branches_and_edits_in_slots() {
    let repo = Fixture::with_items(3);
    repo.set_script("A2.build", r#"echo saved >saved.txt; echo '{"blocked": "which?"}'"#);
    repo.set_script("A3.build", r#"echo unsaved >unsaved.txt; echo $$ >"$OUT/agent"; mark began; hang"#);
    let mut wave = repo.start_wave("--no-review");
    wave.wait_for_stderr("A1: landed");
    wave.wait_for_stderr("which?");
    repo.wait_for_marker("began");
    wave.kill_and_wait();
    // The killed wave's write-ahead log would supply every page.
    repo.run_shell(": >.git/gbfleet/ledger.db-wal");
    corrupt_file(&repo.checkout.join(".git/gbfleet/ledger.db"), replace_with_garbage);
    run_recovery_command(&repo, repo.run_wave("--no-review").assert_exit(Reason::Config, 2).get_detail());

    repo.set_script("A2.build", "cp saved.txt A2.txt").set_script("A3.build", "cp unsaved.txt A3.txt");
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    let contents = ["A1.txt", "A2.txt", "A3.txt"].map(|path| repo.read_file_at("gbfleet/wave", path));
    assert_eq!(contents, ["A1\n", "saved\n", "unsaved\n"]);
    assert_eq!(repo.read_output_file("starts").matches("A1.build").count(), 1);
    wait_until("the old agent's exit", || !repo.is_process_alive("agent"));
}

#[test]
fn corrupt_shared_ledger_is_named_and_recoverable() {
    let cluster = ClusterFixture::new(Database::Sqlite, Fixture::with_items(2));
    cluster.run_wave_on("ann", "--no-review --max-children 1").assert_exit(Reason::Cap, 1);
    let path = cluster.root.join("shared.db");
    corrupt_file(&path, truncate_database);
    let run = cluster.run_wave_on("bob", "--no-review").assert_exit(Reason::Config, 2);
    assert_contains!(run.get_detail(), &format!("{} is corrupt", path.display()));
    run_recovery_command(&cluster, run.get_detail());
    cluster.run_wave_on("bob", "--no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(cluster.list_remote_landings(), ["A1", "A2"]);
}
