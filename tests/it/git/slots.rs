//! Slots: reset for each item, with caches kept, and usable as ordinary git worktrees.

use crate::{
    assert_contains,
    support::{
        Fixture,
        ItemState::{Landed, Parked},
        Reason, wait_until,
    },
};

const THREE_ITEMS: &str = "- [ ] A1 First\n- [ ] A2 Second\n- [ ] A3 Third\n";

#[test]
fn slot_reset_keeps_only_caches_and_unchanged_files() {
    let repo =
        Fixture::with_files(&[("BACKLOG.md", THREE_ITEMS), (".gitignore", "target\n*.tmp\n"), ("src/lib", "code\n")]);
    repo.set_script(
        "A1.build",
        "mkdir target; echo warm >target/cache; touch stray.tmp \"$TMPDIR/stray\" one; touch -r src/lib \"$OUT/then\"
         git config alias.left behind; git branch left; git tag left; git init -q src",
    );
    repo.set_script("A2.build", "{ ls -A . src target \"$TMPDIR\" | grep -v :; git config alias.left; git branch --list left; git tag; git status -s; find src/lib -newer \"$OUT/then\"; } >\"$OUT/found\"; touch two");
    repo.run_wave("--max-workers 1").assert_exit(Reason::Idle, 0);
    let found = repo.read_output_file("found");
    assert_eq!(
        found.split_whitespace().collect::<Vec<_>>(),
        [".git", ".gitignore", "BACKLOG.md", "one", "src", "target", "lib", "cache"]
    );
}

#[test]
fn source_directory_named_like_a_cache_is_saved() {
    let repo = Fixture::with_backlog(THREE_ITEMS);
    repo.set_script("A1.build", "mkdir -p src/target; echo code >src/target/arm.rs; exit 1");
    repo.set_script("A2.build", "test ! -e src && touch two");
    let run = repo.run_wave("--unordered --max-workers 1 --no-review").assert_exit(Reason::Stuck, 1);
    assert_eq!(repo.read_file_at("gb/wave-A1", "src/target/arm.rs"), "code\n");
    assert_eq!(run.get_outcome("A2"), (Landed, 1));
}

#[test]
fn setup_reruns_only_when_its_inputs_change() {
    let repo = Fixture::with_files(&[
        ("BACKLOG.md", THREE_ITEMS),
        (".gitignore", "deps\n"),
        ("deps.lock", "1\n"),
        ("stamp", ""),
    ]);
    repo.set_script("A2.build", "echo 2 >deps.lock");
    let setup = format!(
        "cat deps.lock >>{}/setups; mkdir -p deps; cp deps.lock deps/ok; touch made; date >stamp",
        repo.output_directory.display()
    );
    repo.write_file(
        "gbfleet.toml",
        format!("keep = ['deps']\nsetup = '{setup}'\nverify = 'cmp deps.lock deps/ok && test -e made'\n"),
    );
    repo.run_wave("--max-workers 1").assert_exit(Reason::Idle, 0);
    // Each version once in the check slot and once in the agent's.
    assert_eq!(repo.read_output_file("setups"), "1\n1\n2\n2\n");
    // Files that setup created or changed are not part of any item's change.
    assert_eq!(repo.run_git("diff --name-only main gbfleet/wave"), "A1.txt\nA3.txt\nBACKLOG.md\ndeps.lock");
}

#[test]
fn edit_of_a_setup_output_is_saved() {
    let repo = Fixture::with_items(2);
    repo.set_script("A1.build", "true").set_script("A2.build", "echo edited >>generated");
    let run =
        repo.run_wave("--setup 'test -e generated || echo made >generated' --no-review").assert_exit(Reason::Stuck, 1);
    assert_eq!(run.get_outcome("A1"), (Parked, 3));
    assert_eq!(repo.read_file_at("gbfleet/wave", "generated"), "made\nedited\n");
}

#[test]
fn agent_can_repair_the_setup_that_it_broke() {
    let repo = Fixture::with_files(&[("BACKLOG.md", "- [ ] A1 Upgrade\n"), ("deps.lock", "good\n")]);
    repo.set_script("A1.build.1", "echo bad >deps.lock").set_script("A1.build.2", "echo good and new >deps.lock");
    let run = repo.run_wave("--setup 'grep good deps.lock || cat nothing' --verify true").assert_exit(Reason::Idle, 0);
    assert_eq!(run.get_outcome("A1"), (Landed, 2));
    assert_contains!(repo.read_output_file("A1.build.2.prompt"), "The worktree is not ready");
}

#[test]
fn copied_file_is_available_to_every_step_but_never_committed() {
    let repo = Fixture::with_files(&[("BACKLOG.md", THREE_ITEMS), (".gitignore", ".env\n")]);
    repo.write_file(".env", "TOKEN=dummy-marker\n");
    repo.set_script("A1.build", "echo '!.env' >.gitignore; touch one");
    repo.set_script("A2.build", "git add -f .env; git commit -qm oops; git checkout -qb side; touch x; git add x; git commit -qm x; git checkout -q -; touch two");
    repo.set_script("A3.build.1", "touch three; git add -Af; git stash -q; git stash apply; kill -9 $$");
    repo.run_wave("--verify 'grep -q TOKEN .env'").assert_exit(Reason::BaseFailing, 1);
    repo.run_wave("--verify 'grep -q TOKEN .env' --copy .env").assert_exit(Reason::Idle, 0);
    assert!(repo.list_files_at("gbfleet/wave").contains(&"three".into()));
    assert!(!repo.run_shell("git cat-file --batch-all-objects --batch").contains("dummy-marker"));
    assert_eq!(repo.run_shell(&format!("grep -rl dummy-marker {} || true", repo.find_workspace().display())), "");
}

#[test]
fn ordinary_git_commands_work_in_a_slot() {
    let repo = Fixture::with_items(1);
    repo.run_shell("git tag -a v1 -m v1; git config user.name 'The \"Local\" Name'; git remote add origin https://token@example.invalid/x.git");
    repo.run_shell("printf '#!/bin/sh\\necho hooked >>\"$1\"' >.git/hooks/commit-msg; chmod +x .git/hooks/commit-msg");
    repo.set_script(
        "A1.build",
        "set -e; touch a; git add a; git commit -qm a; echo b >a; git stash -q; git rebase -q main; git stash pop -q
         { git describe --abbrev=0; git log -1 --format='%an %B'; git rev-list --count main; git branch --show-current; git config -l | grep -c token; } >\"$OUT/found\" || true",
    );
    assert_eq!(repo.run_wave("").assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 1));
    assert_eq!(repo.read_output_file("found"), "v1\nThe \"Local\" Name a\nhooked\n\n1\ngb/wave-A1\n0\n");
}

#[test]
fn concurrent_workers_commit_and_stash_independently() {
    let repo = Fixture::with_items(32);
    repo.set_script("any.build", "set -e; for n in 1 2 3; do echo $n >>$GBFLEET_ITEM.txt; git add -A; git stash -q; git stash pop -q; git commit -qam $n; done");
    let run = repo.run_wave("--max-workers 16 --no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(run.report().spawned, 32);
    assert_eq!(repo.list_landed_items().len(), 32);
    assert!(std::fs::read_dir(repo.find_workspace().join("slots")).unwrap().count() <= 16);
}

#[test]
fn shallow_partial_sha256_and_linked_checkouts_are_supported() {
    for (create_command, checkout) in [
        ("git clone -q --depth 1 file://$PWD ../other", "other"),
        (
            "git config uploadpack.allowFilter true; git clone -q --filter=blob:none --sparse file://$PWD ../other",
            "other",
        ),
        (
            "git init -q -b main --object-format=sha256 ../other; cp -r BACKLOG.md deep ../other; cd ../other; git add -A; git commit -qm one",
            "other",
        ),
        ("git switch -qc elsewhere; git worktree add -q '../with space' main", "with space"),
    ] {
        let mut repo = Fixture::with_items(2);
        repo.commit_files(&[("deep/file", "deep\n")]);
        repo.run_shell(create_command);
        repo.checkout = repo.root.join(checkout);
        repo.set_script("any.build", "git log >/dev/null && cp deep/file $GBFLEET_ITEM.txt");
        repo.run_wave("--verify true").assert_exit(Reason::Idle, 0);
        assert_eq!(repo.list_landed_items().len(), 2, "{create_command}");
        assert_eq!(repo.read_file_at("gbfleet/wave", "A2.txt"), "deep\n", "{create_command}");
    }
}

#[test]
fn attributes_and_merge_drivers_apply() {
    let files = [
        ("BACKLOG.md", "- [ ] A1 One\n- [ ] A2 Two\n"),
        (".gitattributes", "CHANGES merge=union\n*.bat eol=crlf\n"),
        ("CHANGES", "start\n"),
        ("run.bat", "x\n"),
    ];
    let repo = Fixture::with_files(&files);
    repo.set_script(
        "any.build",
        "mark $GBFLEET_ITEM; await A1; await A2; echo $GBFLEET_ITEM >>CHANGES; wc -c <run.bat >$GBFLEET_ITEM",
    );
    assert_eq!(repo.run_wave("--unordered --no-review").assert_exit(Reason::Idle, 0).report().spawned, 2);
    assert_contains!(repo.read_file_at("gbfleet/wave", "CHANGES"), "A1", "A2");
    assert_eq!(repo.read_file_at("gbfleet/wave", "A1").trim(), "3");
    assert_eq!(repo.read_file_at("gbfleet/wave", "run.bat").as_str(), "x\n");
}

#[test]
fn old_git_is_not_given_an_attribute_source() {
    let repo = Fixture::with_files(&[("BACKLOG.md", "- [ ] A1 One\n- [ ] A2 Two\n"), ("f", "1\n2\n3\n4\n5\n")]);
    std::fs::rename(repo.root.join("bin/git"), repo.root.join("bin/newer-git")).unwrap();
    let old_git = r#"#!/bin/sh
        case "$*" in
        *--version) exec echo git version 2.42.0 ;;
        *merge-tree*) [ -z "$GIT_ATTR_SOURCE" ] || exit 139 ;;
        esac
        exec "$(readlink "$(dirname "$0")/newer-git")" "$@""#;
    repo.install_program("git", old_git);
    repo.set_script("A1.build", "mark A1; await A2; echo first >>f")
        .set_script("A2.build", "mark A2; await A1; printf '%s\\n' second 1 2 3 4 5 >f");
    assert_eq!(repo.run_wave("--unordered --no-review").assert_exit(Reason::Idle, 0).report().spawned, 2);
    assert_contains!(repo.read_file_at("gbfleet/wave", "f"), "first", "second");
}

#[test]
fn submodule_edit_is_saved_in_the_submodule() {
    let repo = Fixture::with_backlog(THREE_ITEMS);
    repo.run_shell("git init -q ../library; cd ../library; echo library >code; git add code; git commit -qm one");
    repo.run_shell(
        "git -c protocol.file.allow=always submodule add -q ../library vendor/library; git commit -qm library",
    );
    repo.set_script("A1.build", "cp vendor/library/code one")
        .set_script("A2.build", "echo patched >vendor/library/code; touch two");
    repo.set_script("A3.build", "cp vendor/library/code three");
    let run = repo.run_wave("--unordered --max-workers 1 --no-review").assert_exit(Reason::Stuck, 1);
    assert_eq!(["one", "three"].map(|name| repo.read_file_at("gbfleet/wave", name)), ["library\n"; 2]);
    assert_contains!(run.get_item("A2").detail, "vendor/library", "gb/wave-A2");
    assert_eq!(repo.run_git("-C vendor/library show gb/wave-A2:code"), "patched");
    assert_eq!(repo.run_git("status --porcelain"), "");
}

#[test]
#[ignore = "needs git-lfs"]
fn lfs_files_round_trip_through_a_slot() {
    let repo = Fixture::with_backlog("- [ ] A1 First\n- [ ] A2 Second\n");
    repo.run_shell("git lfs install --local; git lfs track '*.bin'");
    repo.commit_files(&[("old.bin", "old\n")]);
    repo.set_script("A1.build", "cat old.bin old.bin >new.bin").set_script("A2.build", "cp new.bin seen");
    repo.run_wave("").assert_exit(Reason::Idle, 0);
    assert_contains!(repo.read_file_at("gbfleet/wave", "new.bin"), "oid sha256:");
    repo.run_git("merge gbfleet/wave");
    assert_eq!(repo.read_file("new.bin"), "old\nold\n");
    assert_eq!(repo.read_file("seen"), "old\nold\n");
}

#[test]
#[ignore = "needs git 2.45"]
fn reftable_repository_is_supported() {
    let repo = Fixture::empty();
    repo.run_git("init -q -b main --ref-format=reftable");
    repo.commit_files(&[("BACKLOG.md", THREE_ITEMS)]);
    repo.run_wave("--unordered --verify true").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_landed_items().len(), 3);
    assert_eq!(repo.list_branches().len(), 2);
    assert_eq!(repo.run_wave("").assert_exit(Reason::Idle, 0).report().spawned, 0);
}

#[test]
fn verify_does_not_use_stale_setup_output() {
    let files = [("BACKLOG.md", THREE_ITEMS), (".gitignore", "/node_modules\ndist\n"), ("source", "good\n")];
    let repo = Fixture::with_files(&files);
    repo.set_script("A1.build", "echo bad >source");
    assert_eq!(
        repo.run_wave("--setup 'mkdir -p dist; cp source dist/' --verify 'grep good dist/source'").get_outcome("A1"),
        (Parked, 3)
    );
}

#[test]
fn verify_does_not_use_packages_installed_by_the_agent() {
    let files = [("BACKLOG.md", THREE_ITEMS), (".gitignore", "/node_modules\ndist\n"), ("source", "good\n")];
    let repo = Fixture::with_files(&files);
    repo.set_script("A1.build", "echo code >node_modules/unsaved; touch needs");
    let flags =
        "--setup 'rm -rf node_modules; mkdir node_modules' --verify 'test ! -e needs || test -e node_modules/unsaved'";
    assert_eq!(repo.run_wave(flags).get_outcome("A1"), (Parked, 3));
}

#[test]
fn nested_node_modules_fixture_is_saved() {
    let repo = Fixture::with_items(1);
    repo.set_script("A1.build", "mkdir -p test/node_modules/x; touch test/node_modules/x/index.js");
    repo.run_wave("--no-review").assert_exit(Reason::Idle, 0);
    assert!(repo.list_files_at("gbfleet/wave").contains(&"test/node_modules/x/index.js".into()));
}

#[test]
fn precreated_git_directories_are_inaccessible_to_the_child() {
    let repo = Fixture::with_items(2);
    repo.set_script(
        "A1.build",
        "mark running; await go; echo planted >>../blanks/1/config || mark refused; touch one late",
    );
    repo.set_script(
        "A2.build",
        "set -e; touch two late; git add -A; git commit -qm two; git status -sb >\"$OUT/found\"",
    );
    let wave = repo.start_wave("--max-workers 1 --no-review");
    repo.wait_for_marker("running");
    let pool_directory = repo.find_workspace().join("slots/1/blanks");
    wait_until("the precreated git directories", || pool_directory.join("2/info/exclude").exists());
    repo.write_file(".git/info/exclude", "late\n");
    repo.create_marker("go");
    wave.wait_for_exit().assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_files_at("gbfleet/wave"), ["BACKLOG.md", "one", "shared.txt", "two"]);
    assert_eq!(repo.read_output_file("found"), "## gb/wave-A2\n");
    assert!(repo.output_directory.join("refused").exists());
    assert!(!pool_directory.exists());
}

#[test]
fn mode_or_type_change_counts_as_a_changed_file() {
    let backlog = "- [ ] A1 Move\n  - touches: other\n";
    let repo = Fixture::with_files(&[("BACKLOG.md", backlog), ("a/b/c", ""), ("a/same/d", ""), ("e", ""), ("f", "")]);
    repo.set_script("A1.build", "rm -r a/b e; touch a/b; mkdir e; touch e/g; chmod +x f");
    assert_contains!(repo.run_wave("--no-review").stderr, "5 files that no touchpoint covers: a/b, a/b/c, e, e/g, f");
}

/// Each edit keeps the file's size and, on a fast machine, occurs within the second of its checkout.
#[test]
fn edit_with_a_preserved_mtime_is_saved_then_reset() {
    for edit in [
        "touch -r deep/er/file \"$TMPDIR/then\"; echo new >deep/er/file; touch -r \"$TMPDIR/then\" deep/er/file",
        "ln deep/er/file \"$TMPDIR/link\"; echo new >\"$TMPDIR/link\"",
        "mv deep/er spare; mv other deep/er; mv spare other",
        "echo new >deep/er/file; for n in $(seq 100); do touch deep/$n; done",
    ] {
        let files = [("BACKLOG.md", THREE_ITEMS), ("deep/er/file", "old\n"), ("other/file", "new\n")];
        let repo = Fixture::with_files(&files);
        repo.set_script("A1.build", &format!("{edit}; echo '{{\"blocked\": \"help\"}}'"));
        repo.set_script(
            "A2.build",
            "cat deep/er/file other/file >\"$OUT/found\"; git status -s >>\"$OUT/found\"; touch two",
        );
        repo.run_wave("--unordered --max-workers 1 --no-review").assert_exit(Reason::Stuck, 1);
        assert_eq!(repo.read_file_at("gb/wave-A1", "deep/er/file"), "new\n", "{edit}");
        assert_eq!(repo.read_output_file("found"), "old\nnew\n", "{edit}");
    }
}

#[test]
fn replacement_of_a_tracked_path_is_saved_then_reset() {
    for (edit, saved) in [
        ("rm -r deep; ln -s \"$OUT/outside\" deep", "deep plain"),
        ("rm plain; mkdir -p plain/empty; touch plain/file", "deep/er/file plain/file"),
        ("rm -r deep plain; mkfifo pipe; mkdir empty; touch ':(glob)*' stray.tmp", ":(glob)*"),
        (
            "mkdir -p made/__pycache__; touch made/file made/__pycache__/x; chmod +x plain",
            "deep/er/file made/file plain",
        ),
    ] {
        let files =
            [("BACKLOG.md", THREE_ITEMS), (".gitignore", "*.tmp\n"), ("deep/er/file", "old\n"), ("plain", "old\n")];
        let repo = Fixture::with_files(&files);
        repo.run_shell(&format!("cp -r deep {}/outside", repo.output_directory.display()));
        repo.set_script("A1.build", &format!("{edit}; echo '{{\"blocked\": \"help\"}}'"));
        repo.set_script(
            "A2.build",
            "{ git status -s; find * ! -type d ! -path '*__pycache__*' -o -empty -type d | sort; } >\"$OUT/found\"; touch two",
        );
        repo.run_wave("--unordered --max-workers 1 --no-review").assert_exit(Reason::Stuck, 1);
        let mut found = repo.list_files_at("gb/wave-A1");
        found.retain(|path| path != "BACKLOG.md" && path != ".gitignore");
        assert_eq!(found.join(" "), saved);
        assert_eq!(repo.read_output_file("found"), "BACKLOG.md\ndeep/er/file\nplain\n", "{edit}");
        assert_eq!(repo.read_output_file("outside/er/file"), "old\n");
    }
}
