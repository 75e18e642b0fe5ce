//! Edits outside a slot's ordinary files are saved or named, and only the work lands.

use serde_json::json;

use crate::{
    assert_contains,
    support::{
        Fixture,
        ItemState::{Landed, Parked},
        Reason,
    },
};

const ONE_ITEM: &str = "- [ ] A1 Work\n";
const GIT: &str = "git -c protocol.file.allow=always";

fn list_landed_paths(repo: &Fixture) -> String {
    repo.run_git("diff --name-only main gbfleet/wave -- . :!BACKLOG.md").replace('\n', " ")
}

/// A repository beside the fixture's, whose `code` file has had two versions.
fn create_library(repo: &Fixture) -> String {
    repo.run_shell(
        "git init -q -b main ../library; cd ../library; echo '*.o' >.gitignore
             for version in 1 2; do echo $version >code; git add -A; git commit -qm $version; done",
    );
    repo.root.join("library").display().to_string()
}

/// A clone whose submodule `vendor/library` is at its first version, and is not initialised.
fn create_repo_with_submodule(backlog: &str) -> Fixture {
    let mut repo = Fixture::with_backlog(backlog);
    let library = create_library(&repo);
    repo.run_shell(&format!(
        "{GIT} submodule add -q {library} vendor/library; git -C vendor/library checkout -q HEAD~; git commit -qam library
         git clone -q . ../clone"
    ));
    repo.checkout = repo.root.join("clone");
    repo
}

#[test]
fn added_submodule_lands_as_a_gitlink() {
    let repo = Fixture::with_backlog(ONE_ITEM);
    let library = create_library(&repo);
    repo.set_script(
        "A1.build",
        &format!("{GIT} submodule add -q {library} 'third party/lib'; touch 'third party/lib/built.o'"),
    );
    let run = repo.run_wave("").assert_exit(Reason::Idle, 0);
    assert_eq!(list_landed_paths(&repo), ".gitmodules third party/lib");
    assert_eq!(repo.run_git("rev-parse 'gbfleet/wave:third party/lib'"), repo.run_git("-C ../library rev-parse HEAD"));
    assert_eq!(run.get_item("A1").ignored_files["excluded"], json!(["third party/lib/built.o"]));
}

#[test]
fn unpublished_commit_in_an_added_submodule_is_saved_and_parked() {
    let repo = Fixture::with_backlog(ONE_ITEM);
    let library = create_library(&repo);
    repo.set_script(
        "A1.build",
        &format!("{GIT} submodule add -q {library} lib; cd lib; echo patched >code; git commit -qam patch"),
    );
    let run = repo.run_wave("").assert_exit(Reason::Stuck, 1);
    assert_contains!(run.get_item("A1").detail, "lib (saved in a further parent of gb/wave-A1)");
    assert_eq!(repo.read_file_at("gb/wave-A1^2", "lib/code"), "patched\n");
    assert!(!repo.list_files_at("gb/wave-A1").contains(&"lib".into()));
}

#[test]
fn uninitialised_submodule_can_move_to_a_published_commit() {
    let repo = create_repo_with_submodule(ONE_ITEM);
    repo.set_script(
        "A1.build",
        &format!("{GIT} submodule -q update --init; git -C vendor/library checkout -q origin/main"),
    );
    repo.run_wave("").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.run_git("rev-parse gbfleet/wave:vendor/library"), repo.run_git("-C ../library rev-parse HEAD"));
}

#[test]
fn file_in_an_uninitialised_submodule_is_saved_and_hidden_from_the_next_item() {
    let repo = create_repo_with_submodule("- [ ] A1 First\n- [ ] A2 Second\n");
    repo.set_script("A1.build", "echo written >vendor/library/new; touch one");
    repo.set_script("A2.build", "ls -A vendor/library >listing");
    let run = repo.run_wave("--unordered --max-workers 1").assert_exit(Reason::Stuck, 1);
    assert_eq!(run.get_outcome("A1"), (Parked, 0));
    assert_eq!(repo.read_file_at("gb/wave-A1^2", "vendor/library/new"), "written\n");
    assert_eq!(repo.read_file_at("gbfleet/wave", "listing"), "");
}

#[test]
fn submodule_that_setup_checks_out_is_not_an_edit() {
    let repo = create_repo_with_submodule("- [ ] A1 First\n- [ ] A2 Second\n- [ ] A3 Third\n");
    repo.set_script("A1.build", "cp vendor/library/code one; touch vendor/library/code.o");
    repo.set_script("A2.build", "echo patched >vendor/library/code")
        .set_script("A3.build", "cp vendor/library/code three");
    let flags = format!("--setup '{GIT} submodule -q update --init' --verify 'grep 1 vendor/library/code'");
    let run = repo.run_wave(&format!("--unordered --max-workers 1 {flags}")).assert_exit(Reason::Stuck, 1);
    assert_eq!(["one", "three"].map(|name| repo.read_file_at("gbfleet/wave", name)), ["1\n"; 2], "{}", run.stderr);
    assert_eq!(repo.read_file_at("gb/wave-A2^2", "vendor/library/code"), "patched\n");
}

#[test]
fn commits_unreachable_from_head_are_saved() {
    for git_commands in [
        "git switch -q --detach; echo stray >file; git add file; git commit -qm stray; git switch -q -",
        "git switch -qc side; echo stray >file; git add file; git commit -qm stray; git switch -q -; git branch -qD side",
        "echo stray >file; git add file; git commit -qm stray; git reset -q --hard HEAD~",
        "git worktree add -q --detach .tree; (cd .tree; echo stray >file; git add file; git commit -qm stray); rm -r .tree",
        "git worktree add -q -b side .agents/one; echo stray >.agents/one/file",
        "git worktree add -q --detach \"$TMPDIR/side\"; echo stray >\"$TMPDIR/side/file\"",
    ] {
        let repo = Fixture::with_backlog(ONE_ITEM);
        repo.set_script("A1.build", &format!("set -e; {git_commands}; touch work"));
        let run = repo.run_wave("").assert_exit(Reason::Idle, 0);
        assert_eq!(list_landed_paths(&repo), "work", "{git_commands}");
        assert_eq!(run.get_item("A1").branch.as_deref(), Some("gb/wave-A1"), "{git_commands}");
        assert_eq!(repo.read_file_at("gb/wave-A1^2", "file"), "stray\n");
    }
}

#[test]
fn other_branch_of_a_nested_repository_is_saved() {
    let repo = Fixture::with_backlog(ONE_ITEM);
    repo.set_script(
        "A1.build",
        "set -e; git init -q -b main tool; cd tool; touch code; git add code; git commit -qm code
         git switch -qc side; echo stray >file; git add file; git commit -qm side; git switch -q main",
    );
    repo.run_wave("").assert_exit(Reason::Idle, 0);
    assert_eq!(list_landed_paths(&repo), "tool/code");
    assert_eq!(repo.read_file_at("gb/wave-A1^2", "tool/file"), "stray\n");
}

#[test]
fn salvage_does_not_follow_a_link_above_a_submodule() {
    let repo = create_repo_with_submodule(ONE_ITEM);
    repo.run_shell(&format!("{GIT} submodule -q update --init; git init -q ../outside/library/nested"));
    repo.set_script("A1.build", &format!("rm -rf vendor; ln -s {}/outside vendor", repo.root.display()));
    repo.run_wave("").assert_exit(Reason::Idle, 0);
    assert!(repo.root.join("outside/library/nested/.git/HEAD").exists());
}

#[test]
fn merged_worktree_and_amended_draft_leave_no_branch() {
    let repo = Fixture::with_backlog(ONE_ITEM);
    repo.set_script(
        "A1.build",
        "set -e; git worktree add -q -b side .agents/one; (cd .agents/one; echo draft >file; git add file; git commit -qm draft)
         git merge -q side; echo final >>file; git commit -qa --amend -m final; git -C .agents/one reset -q --hard HEAD~",
    );
    repo.run_wave("").assert_exit(Reason::Idle, 0);
    assert_eq!(list_landed_paths(&repo), "file");
    assert_eq!(repo.list_branches(), ["gbfleet/wave", "main"]);
}

#[test]
fn retry_prompt_names_the_stray_work() {
    let repo = Fixture::with_backlog(ONE_ITEM);
    repo.set_script("A1.build.1", "git worktree add -q --detach .tree; echo stray >.tree/file");
    repo.set_script("A1.build.2", "git checkout -q $(git log --format=%H --grep='^Set aside') -- file");
    assert_eq!(repo.run_wave("").assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 2));
    assert_contains!(repo.read_output_file("A1.build.2.prompt"), "git log --grep='^Set aside'");
    assert_eq!(repo.read_file_at("gbfleet/wave", "file"), "stray\n");
}

#[test]
fn ignored_file_is_saved_outside_the_branches_and_named() {
    let repo = Fixture::with_backlog(ONE_ITEM);
    repo.write_file(".git/info/exclude", "*.local\ndist/\ntarget/\n");
    repo.set_script(
        "A1.build",
        "mkdir -p new dist target; echo mine >new/a.local; head -c 5000000 /dev/zero >dist/large; touch target/x work",
    );
    let run = repo.run_wave("").assert_exit(Reason::Idle, 0);
    let reference = "refs/gbfleet/ignored/wave-A1";
    let expected =
        json!({"excluded": ["dist/", "new/"], "saved_on": reference, "force_added": [], "caches": ["target/"]});
    assert_eq!(run.get_item("A1").ignored_files, expected);
    assert_eq!(repo.list_files_at(reference), ["BACKLOG.md", "new/a.local", "shared.txt", "work"]);
    assert_eq!(list_landed_paths(&repo), "work");
    assert_contains!(repo.read_output_file("A1.review.1.prompt"), "not part of the change", "dist/\nnew/");
}

#[test]
fn forced_file_in_an_ignored_directory_does_not_land() {
    let repo = Fixture::with_files(&[("BACKLOG.md", ONE_ITEM), (".gitignore", "notes/*\n*.log\n")]);
    repo.set_script(
        "A1.build",
        "mkdir -p notes/deep fixtures; touch notes/deep/plan fixtures/a.log; git add -f notes fixtures",
    );
    let run = repo.run_wave("").assert_exit(Reason::Idle, 0);
    let ignored = &run.get_item("A1").ignored_files;
    assert_eq!(ignored["excluded"], json!(["notes/"]));
    assert_eq!(ignored["force_added"], json!(["fixtures/a.log"]));
    assert_eq!(list_landed_paths(&repo), "fixtures/a.log");
    assert_contains!(repo.read_output_file("A1.review.1.prompt"), "git add --force");
}

#[test]
fn conversion_by_git_is_not_an_edit() {
    for attributes in ["* text=auto\n*.bat text eol=crlf\n", "*.bat text eol=lf\n"] {
        let repo = Fixture::with_files(&[
            ("BACKLOG.md", "- [ ] A1 First\n- [ ] A2 Second\n"),
            ("a.bat", "one\r\ntwo\n"),
            ("b.bat", "one\r\n"),
        ]);
        repo.write_file(".gitattributes", attributes);
        repo.run_shell("git add .gitattributes; git commit -qm attributes");
        repo.set_script("A1.build", "touch a.bat b.bat; git commit -qam nothing || true");
        repo.set_script("A2.build", "touch a.bat; echo edited >>b.bat");
        let run = repo.run_wave("--unordered --no-review").assert_exit(Reason::Stuck, 1);
        assert_eq!(run.get_outcome("A1"), (Parked, 3), "{attributes}");
        assert_eq!(list_landed_paths(&repo), "b.bat", "{attributes}");
    }
}

#[test]
fn special_files_are_named_and_do_not_block_salvage() {
    let repo = Fixture::with_backlog(ONE_ITEM);
    repo.set_script("A1.build", "mkdir d; touch d/work; git add d; git stash -q; git stash apply -q; mkdir -p .git/objects/pack; mkfifo d/.gitattributes .git/objects/pack/pack-0.idx");
    let run = repo.run_wave("").assert_exit(Reason::Idle, 0);
    assert_eq!(list_landed_paths(&repo), "d/work");
    assert_eq!(run.get_item("A1").ignored_files["excluded"], json!(["d/.gitattributes"]));
}
