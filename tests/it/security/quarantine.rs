//! Work that holds a secret is saved, but on no branch.

use crate::{
    assert_contains,
    support::{
        Fixture,
        ItemState::{Landed, Proposed},
        Reason, SERVICE_TOKEN, add_empty_origin, create_repo_with_forge, create_repo_with_token,
    },
};

const QUARANTINE: &str = "refs/gbfleet/quarantine/gb/wave-A1";
const FLAGS: &str = "--no-review --pass-env SERVICE_TOKEN";
const LEAK: &str = r#"echo "$SERVICE_TOKEN" >leak; echo first >kept"#;
const STASH_LEAK: &str = r#"echo "$SERVICE_TOKEN" >shared.txt; git stash -q; echo done >A1.txt"#;

fn create_repo_with_origin() -> Fixture {
    let repo = create_repo_with_token(1);
    add_empty_origin(&repo);
    repo
}

#[track_caller]
fn assert_push_all_publishes_no_token(repo: &Fixture) {
    repo.run_git("push -q --force --all origin");
    assert!(!repo.run_shell("git -C ../origin.git cat-file --batch-all-objects --batch").contains(SERVICE_TOKEN));
}

fn list_quarantine_refs(repo: &Fixture) -> Vec<String> {
    repo.run_git("for-each-ref --format='%(refname)' refs/gbfleet/quarantine").lines().map(Into::into).collect()
}

/// Leaves A1 parked, with `LEAK` as its work.
fn create_repo_with_quarantined_work() -> Fixture {
    let repo = create_repo_with_origin();
    repo.set_script("A1.build", LEAK).run_wave(FLAGS).assert_exit(Reason::Stuck, 1);
    assert_eq!(repo.run_gbfleet("retry A1").exit_code, 0);
    repo
}

#[test]
fn work_with_a_secret_is_saved_outside_the_branches() {
    let repo = create_repo_with_origin();
    let run = repo.set_script("A1.build", LEAK).run_wave(&format!("{FLAGS} --push")).assert_exit(Reason::Stuck, 1);
    assert_eq!(run.get_item("A1").branch.as_deref(), Some(QUARANTINE));
    assert_contains!(repo.run_gbfleet("show A1").stdout, QUARANTINE);
    assert_eq!(repo.read_file_at(QUARANTINE, "leak"), format!("{SERVICE_TOKEN}\n"));
    assert_push_all_publishes_no_token(&repo);
}

#[test]
fn secret_in_a_later_attempt_moves_the_earlier_work_too() {
    let repo = create_repo_with_origin();
    repo.set_script("A1.build.1", "echo early >early; exit 1")
        .set_script("A1.build", LEAK)
        .run_wave(FLAGS)
        .assert_exit(Reason::Stuck, 1);
    assert_eq!(repo.read_file_at(QUARANTINE, "early"), "early\n");
    assert_eq!(repo.list_branches(), ["main"]);
}

#[test]
fn next_wave_starts_from_quarantined_work() {
    let repo = create_repo_with_quarantined_work();
    repo.set_script("A1.build", "rm leak").run_wave(FLAGS).assert_exit(Reason::Idle, 0);
    assert_eq!(repo.read_file_at("gbfleet/wave", "kept"), "first\n");
    assert_push_all_publishes_no_token(&repo);
}

#[test]
fn next_wave_without_the_variable_still_refuses_the_secret() {
    let mut repo = create_repo_with_quarantined_work();
    repo.environment.remove("SERVICE_TOKEN");
    let run =
        repo.set_script("A1.build", "echo more >>kept").run_wave("--no-review --push").assert_exit(Reason::Stuck, 1);
    assert_contains!(run.get_detail(), "leak holds a secret of an earlier wave");
    assert_push_all_publishes_no_token(&repo);
}

#[test]
fn branch_has_no_history_with_a_secret_that_was_removed() {
    let repo = create_repo_with_origin();
    repo.set_script("A1.build.1", LEAK).set_script("A1.build", "rm -f leak; exit 1");
    let run = repo.run_wave(FLAGS).assert_exit(Reason::Stuck, 1);
    assert_eq!(run.get_item("A1").branch.as_deref(), Some("gb/wave-A1"));
    assert_eq!(repo.read_file_at("gb/wave-A1", "kept"), "first\n");
    let [history] = &list_quarantine_refs(&repo)[..] else { panic!("expected one history ref") };
    assert_eq!(repo.read_file_at(history, "leak"), format!("{SERVICE_TOKEN}\n"));
    assert_push_all_publishes_no_token(&repo);
}

#[test]
fn branch_with_a_newly_known_secret_is_quarantined_by_its_next_save() {
    let repo = create_repo_with_origin();
    repo.set_script("A1.build", "echo Zq9-unknown-value >leak; exit 1")
        .run_wave("--no-review")
        .assert_exit(Reason::Stuck, 1);
    assert_eq!(repo.list_branches(), ["gb/wave-A1", "main"]);
    repo.write_file(".env", "TOKEN=Zq9-unknown-value\n");
    repo.run_gbfleet("retry A1");
    repo.run_wave("--no-review --copy .env").assert_exit(Reason::Stuck, 1);
    assert_eq!(list_quarantine_refs(&repo), [QUARANTINE]);
    assert_eq!(repo.list_branches(), ["main"]);
}

#[test]
fn secret_in_a_stash_is_quarantined_while_the_change_lands() {
    let repo = create_repo_with_origin();
    let run = repo.set_script("A1.build", STASH_LEAK).run_wave(&format!("{FLAGS} --push")).assert_exit(Reason::Idle, 0);
    assert_eq!(run.get_outcome("A1"), (Landed, 1));
    assert_eq!(run.get_item("A1").branch.as_deref(), Some(QUARANTINE));
    repo.run_gbfleet("gc");
    assert_eq!(repo.read_file_at(&format!("{QUARANTINE}^2"), "shared.txt"), format!("{SERVICE_TOKEN}\n"));
    assert_push_all_publishes_no_token(&repo);
}

#[test]
fn pull_request_leaves_a_stash_with_a_secret_on_a_history_ref() {
    let (mut repo, _forge) = create_repo_with_forge("- [ ] A1 Item\n");
    repo.environment.insert("SERVICE_TOKEN".into(), SERVICE_TOKEN.into());
    let run = repo.set_script("A1.build", STASH_LEAK).run_wave(&format!("{FLAGS} --land pr"));
    assert_eq!(run.get_outcome("A1"), (Proposed, 1));
    assert_eq!(repo.run_git("-C ../origin.git show gb/wave-A1:A1.txt"), "done");
    let [history] = &list_quarantine_refs(&repo)[..] else { panic!("expected one history ref") };
    assert_eq!(repo.read_file_at(&format!("{history}^2"), "shared.txt"), format!("{SERVICE_TOKEN}\n"));
    assert!(!repo.run_git("log --branches --patch -m").contains(SERVICE_TOKEN));
}

#[test]
fn secret_in_a_submodule_is_quarantined_in_its_repository() {
    let repo = create_repo_with_token(1);
    repo.run_shell(
        "git init -q ../library; git -C ../library commit -q --allow-empty -m start
             git -c protocol.file.allow=always submodule add -q ../library library; git commit -qm library",
    );
    repo.set_script("A1.build", r#"echo "$SERVICE_TOKEN" >library/leak"#).run_wave(FLAGS).assert_exit(Reason::Stuck, 1);
    assert_eq!(repo.run_git(&format!("-C library show {QUARANTINE}:leak")), SERVICE_TOKEN);
    assert_eq!(repo.run_git("-C library branch --list 'gb/*'"), "");
}

#[test]
fn gc_keeps_quarantined_work_until_it_has_landed() {
    let repo = create_repo_with_quarantined_work();
    assert_contains!(repo.run_gbfleet("gc").stdout, &format!("kept: {QUARANTINE}"));
    repo.set_script("A1.build", "rm -f leak; exit 1").run_wave(FLAGS).assert_exit(Reason::Stuck, 1);
    repo.run_gbfleet("gc");
    assert_eq!(list_quarantine_refs(&repo).len(), 1);
    repo.run_gbfleet("retry A1");
    repo.set_script("A1.build", "echo more >>kept").run_wave(FLAGS).assert_exit(Reason::Idle, 0);
    assert_contains!(repo.run_gbfleet("gc").stdout, "removed the branch refs/gbfleet/quarantine/history/gb/wave-A1-");
    assert_eq!(list_quarantine_refs(&repo), Vec::<String>::new());
}
