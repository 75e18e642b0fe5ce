//! Invalid input produces one error with its location and cause, before any file is created.

use insta::assert_snapshot;

use crate::{
    assert_contains,
    support::{Fixture, GBFLEET, Reason, read_directory_tree},
};

/// Runs gbfleet with `arguments`, asserts that it prints one configuration error and creates no file, and returns the
/// normalized error.
#[track_caller]
fn get_error(repo: &Fixture, arguments: &str) -> String {
    let before = read_directory_tree(&repo.root);
    let run = repo.run_gbfleet(arguments).assert_exit(Reason::Config, 2);
    assert_eq!(run.stderr.matches("error:").count(), 1, "{}", run.stderr);
    assert_eq!(read_directory_tree(&repo.root).keys().collect::<Vec<_>>(), before.keys().collect::<Vec<_>>());
    repo.normalize_output(run.get_detail())
}

#[test]
fn backlog_error_names_its_line() {
    let oversized_item = format!("- [ ] A1 Long\n  {}\n", "x".repeat(256 << 10));
    let get_backlog_error = |backlog: &str| get_error(&Fixture::with_backlog(backlog), "until -- worker");
    assert_snapshot!(
        get_backlog_error("- [ ] A1 One\n  - after: A3\n- [ ] A2 Two\n  - after: A1\n- [ ] A3 Three\n  - after: A2\n"),
        @"BACKLOG.md:1: dependency cycle among A1, A2, A3. Remove one of these dependencies"
    );
    assert_snapshot!(
        get_backlog_error("- [ ] A1 One\n  - after: A1\n"),
        @"BACKLOG.md:1: dependency cycle: A1 comes after itself. Remove one of these dependencies"
    );
    assert_snapshot!(
        get_backlog_error("- [ ] AUTH-1 One\n- [ ] A2 Two\n  - after: AUHT-1\n"),
        @r#"BACKLOG.md:2: A2 comes after "AUHT-1", but no item has that id. Did you mean AUTH-1? Add that item, or remove it from `after`; `gbfleet items` lists the ids"#
    );
    assert_snapshot!(
        get_backlog_error("- [ ] A1 One\n\n- [x] a1 Again\n"),
        @"BACKLOG.md:3: the id a1 is already used on line 1. Give each item a unique id; if this word is not an id, put an id before it"
    );
    assert_snapshot!(
        get_backlog_error("- [ ] A1 One\n  - tuoches: a\n"),
        @"BACKLOG.md:2: unknown field `tuoches`. Did you mean `touches`? If it is prose, reword it"
    );
    assert_snapshot!(
        get_backlog_error("- [ ] A1 One\n- [ ] A2 Two\n  - Depends on: A1\n"),
        @"BACKLOG.md:3: unknown field `depends on`. Did you mean `after`? If it is prose, reword it"
    );
    assert_snapshot!(
        get_backlog_error("- [ ] A1 One\n  - reach: production\n"),
        @r#"BACKLOG.md:2: invalid value "production" for `reach`. Write repo or deploy"#
    );
    assert_snapshot!(
        get_backlog_error("- [ ] A1 One\n  - priority: soon\n"),
        @r#"BACKLOG.md:2: invalid value "soon" for `priority`. Write an integer (lower runs first), or high, medium or low"#
    );
    assert_snapshot!(
        get_backlog_error("- [ ] A1 One\n  - touches:\n    - a\n"),
        @"BACKLOG.md:2: `touches` has no value. Write the value on the same line, separating several with commas"
    );
    assert_snapshot!(
        get_backlog_error("- [ ] A1 One\n- reach: deploy\n"),
        @"BACKLOG.md:2: field belongs to no item. Indent it under its item, by two spaces or past the item's number"
    );
    assert_snapshot!(
        get_backlog_error("- [ ] A1 One\n-[ ] A2 Two\n"),
        @"BACKLOG.md:2: line looks like a task, but is not a Markdown list item. Write it as `- [ ] Title`, indented at most four spaces past the item above, or put it in a fenced code block"
    );
    assert_snapshot!(
        get_backlog_error("- [ ] A1 One\n- [] A2 Two\n"),
        @"BACKLOG.md:2: line looks like a task, but is not a Markdown list item. Write it as `- [ ] Title`, indented at most four spaces past the item above, or put it in a fenced code block"
    );
    assert_snapshot!(
        get_backlog_error("- [ ] A1 One\n\n```sh\nmake\n\n- [ ] A2 Two\n"),
        @"BACKLOG.md:3: code fence is never closed, so it hides the tasks below it"
    );
    assert_snapshot!(
        get_backlog_error("- [ ] A1 One\n  - touches: infra/*, reach: deploy\n"),
        @"BACKLOG.md:2: inline field `reach:` is not supported. Put each field on its own indented line"
    );
    assert_snapshot!(
        get_backlog_error("- [ ] A1 Rotate the key (reach: deploy)\n"),
        @"BACKLOG.md:1: inline field `reach:` is not supported. Put each field on its own indented line"
    );
    assert_snapshot!(
        get_backlog_error("## Ops\n- reach: deploy\n- [ ] A1 One\n"),
        @"BACKLOG.md:2: field belongs to no item. Indent it under its item, by two spaces or past the item's number"
    );
    assert_snapshot!(
        get_backlog_error("- [ ] A1 One\n- [ ] A2 Two\n  - depends on: A1 (for the table)\n"),
        @"BACKLOG.md:3: unknown field `depends on`. Did you mean `after`? If it is prose, reword it"
    );
    assert_snapshot!(
        get_backlog_error("- [ ] A1 One\n- [ ] A2 Two\n  - after A1\n"),
        @"BACKLOG.md:3: prerequisite is not written as a field. Write `- after: ID`"
    );
    assert_snapshot!(
        get_backlog_error("- [ ] A1 One\n### [ ] A2 Two\n"),
        @"BACKLOG.md:2: line looks like a task, but is not a Markdown list item. Write it as `- [ ] Title`, indented at most four spaces past the item above, or put it in a fenced code block"
    );
    assert_snapshot!(
        get_backlog_error("# Plans\nNone yet.\n"),
        @"BACKLOG.md contains no item. Write each item as a checkbox line, such as `- [ ] A1 Add the login form`"
    );
    assert_snapshot!(
        get_backlog_error(&oversized_item),
        @"BACKLOG.md:1: item exceeds the limit of 256 KiB. Move its details to a file, and refer to that file"
    );
}

#[test]
fn non_utf8_backlog_is_rejected() {
    let repo = Fixture::with_items(1);
    repo.write_file("BACKLOG.md", b"- [ ] A1 One\n- [ ] A2 Caf\xe9\n");
    assert_snapshot!(get_error(&repo, "until -- worker"), @"BACKLOG.md:2: invalid UTF-8. Save the file as UTF-8");
}

#[test]
fn backlog_over_a_size_limit_is_rejected() {
    let repo = Fixture::with_items(1);
    repo.write_file("BACKLOG.md", "- [ ] a\n".repeat(100_001));
    assert_snapshot!(
        get_error(&repo, "until -- worker"),
        @"BACKLOG.md:100001: the backlog exceeds the limit of 100,000 items. Split it into several backlogs"
    );
    // Parsing any of these whole would take gigabytes.
    for (text, limit) in [
        ("- [ ] x\n".repeat(4_000_000), "100,000 items"),
        (format!("- [ ] x\n{}", "  y\n".repeat(8_000_000)), "256 KiB"),
        (">".repeat(30_000_000), "1,000 nested"),
    ] {
        repo.write_file("BACKLOG.md", text);
        assert_contains!(repo.run_shell(&format!("ulimit -d 200000; '{GBFLEET}' items 2>&1 || true")), limit);
    }
    repo.write_file("tasks.yaml", format!("tasks:\n{}", "  - title: t\n".repeat(100_001)));
    assert_snapshot!(
        get_error(&repo, "until --backlog tasks.yaml -- worker"),
        @"tasks.yaml:100002: the backlog exceeds the limit of 100,000 items. Split it into several backlogs"
    );
    std::fs::remove_file(repo.checkout.join("tasks.yaml")).unwrap();
    std::fs::File::create(repo.checkout.join("BACKLOG.md")).unwrap().set_len((64 << 20) + 1).unwrap();
    assert_snapshot!(
        get_error(&repo, "until -- worker"),
        @"BACKLOG.md exceeds the limit of 64 MiB. Split it into several backlogs"
    );
}

#[test]
fn project_file_error_names_its_line() {
    let get_file_error = |text: &str| {
        let repo = Fixture::with_files(&[("BACKLOG.md", "- [ ] A1 One\n"), ("gbfleet.toml", text)]);
        get_error(&repo, "until -- worker")
    };
    assert_snapshot!(
        get_file_error("# checks\nverfiy = 'true'\n"),
        @"[root]/repo/gbfleet.toml:2: unknown key `verfiy`. Did you mean `verify`?"
    );
    assert_snapshot!(
        get_file_error("pass_env = ['GH_TOKEN']\n"),
        @"[root]/repo/gbfleet.toml:1: unknown key `pass_env`. The keys are backlog, verify, setup, keep"
    );
    assert_snapshot!(
        get_file_error("verify = cargo test\n"),
        @"[root]/repo/gbfleet.toml:1: string values must be quoted, expected literal string. Write TOML, with straight quotes around strings"
    );
    assert_snapshot!(
        get_file_error("verify = ['a', 'b']\n"),
        @"[root]/repo/gbfleet.toml:1: invalid value for `verify`. Write a shell command in quotes"
    );
    assert_snapshot!(
        get_file_error("verify = ''\n"),
        @"[root]/repo/gbfleet.toml:1: invalid value for `verify`. Write a command, or pass --no-verify"
    );
    assert_snapshot!(
        get_file_error("backlog = '../secrets.md'\n"),
        @"[root]/repo/gbfleet.toml:1: invalid value for `backlog`. Write a quoted path inside the repository; --backlog accepts any file"
    );
    assert_snapshot!(
        get_file_error("keep = ['/etc']\n"),
        @r#"[root]/repo/gbfleet.toml:1: invalid value for `keep`. Write a list of directories inside the repository, such as ["target"]"#
    );
}

#[test]
fn unbounded_project_file_is_rejected() {
    for name in ["gbfleet.toml", ".gbagent.toml"] {
        let repo = Fixture::with_items(1);
        repo.run_shell(&format!("ln -s /dev/zero {name}"));
        assert_contains!(get_error(&repo, "until -- worker"), name, "1 MiB");
    }
}

#[test]
fn invalid_flag_is_rejected_with_a_report() {
    let repo = Fixture::with_backlog("## AUTH: Sign-in\n- [ ] A1 One\n");
    let get_flag_error = |flags: &str| get_error(&repo, &format!("until {flags} -- worker"));
    assert_snapshot!(
        get_flag_error("--prd AUHT"),
        @r#"--prd "AUHT" matches no heading with items in BACKLOG.md. Did you mean AUTH?"#
    );
    assert_snapshot!(
        get_flag_error("--prd ''"),
        @r#"--prd "" matches no heading with items in BACKLOG.md. Choose one of AUTH"#
    );
    assert_snapshot!(
        get_flag_error("--budgte 5M"),
        @"unexpected argument '--budgte' found tip: a similar argument exists: '--budget' tip: to pass '--budgte' as a value, use '-- --budgte'. See `gbfleet until --help`"
    );
    assert_snapshot!(
        get_flag_error("--budget lots"),
        @"invalid value 'lots' for '--budget <TOKENS>': expected a token count, such as 500k, 2M or 1500000. See `gbfleet until --help`"
    );
    assert_snapshot!(
        get_flag_error("--budget 2M --hard-budget 1M"),
        @"--hard-budget 1M is less than --budget 2M. Raise --hard-budget, or omit it to get twice --budget"
    );
    assert_snapshot!(
        get_flag_error("--deadline soon"),
        @"invalid value 'soon' for '--deadline <TIME>': expected a duration of up to one year, such as 90, 90s or 2h. See `gbfleet until --help`"
    );
    assert_snapshot!(
        get_flag_error("--max-workers 257"),
        @"invalid value '257' for '--max-workers <N>': expected an integer from 0 to 256. See `gbfleet until --help`"
    );
    assert_snapshot!(
        get_flag_error("--verify ''"),
        @"invalid value '' for '--verify <CMD>': expected a non-empty command; pass --no-verify to skip the check. See `gbfleet until --help`"
    );
    assert_snapshot!(
        get_flag_error("--wave a/../b"),
        @"invalid value 'a/../b' for '--wave <NAME>': expected a valid branch name of up to 64 letters, digits, dashes, underscores and dots. See `gbfleet until --help`"
    );
    assert_snapshot!(
        get_flag_error("--base nowhere"),
        @r#"base branch "nowhere" does not exist or has no commits. Name one with --base"#
    );
    assert_snapshot!(
        get_flag_error("--backlog missing.md"),
        @"./missing.md: No such file or directory (os error 2). Pass an existing file to --backlog"
    );
    assert_snapshot!(
        get_flag_error("--copy .env"),
        @"--copy .env: no such file. Pass an ignored file or directory of the checkout"
    );
    assert_snapshot!(
        get_flag_error("--copy shared.txt"),
        @"--copy shared.txt: git tracks it, or a file in it, so every slot already has it. Pass an ignored file or directory of the checkout"
    );
    assert_snapshot!(
        get_flag_error("--copy ../home/.gitconfig"),
        @"--copy ../home/.gitconfig: it is not inside the checkout. Pass an ignored file or directory of the checkout"
    );
    assert_snapshot!(
        get_flag_error("--pass-env UNSET"),
        @"--pass-env UNSET: that variable is not set. Export it, or omit the flag"
    );
    assert_snapshot!(
        get_flag_error("--pass-env GBFLEET_API_KEY"),
        @"--pass-env GBFLEET_API_KEY: this variable is never passed to children. Omit the flag"
    );
    assert_snapshot!(
        get_flag_error("--deny ../../x"),
        @r#""../../x" is not a valid command name. Pass one name without a path to each --allow or --deny, such as psql"#
    );
    assert_snapshot!(
        get_flag_error("--workspace slots"),
        @"the workspace [root]/repo/slots is inside the checkout. Pass a directory outside it to --workspace"
    );
}

#[test]
fn pass_env_error_does_not_print_the_value() {
    let repo = Fixture::with_items(1);
    assert!(!repo.run_wave("--pass-env KEY=hunter2").assert_exit(Reason::Config, 2).stderr.contains("hunter2"));
}

#[test]
fn each_unmet_repository_precondition_is_rejected() {
    let mut repo = Fixture::empty();
    repo.write_file("BACKLOG.md", "- [ ] A1 One\n");
    assert_snapshot!(
        get_error(&repo, "until -- worker"),
        @". is not in a git repository. Run `git init` and commit there, or name a repository with --repo"
    );
    repo.run_git("init -q -b main");
    assert_snapshot!(
        get_error(&repo, "until -- worker"),
        @"[root]/repo has no commits. Commit the project first: agents start from a commit"
    );
    repo.commit_files(&[("TODO.md", "- [ ] Other\n"), ("PRD.md", "Only prose.\n")]);
    assert_snapshot!(
        get_error(&repo, "until -- worker"),
        @"multiple backlogs found: BACKLOG.md and TODO.md. Choose one with --backlog, or with `backlog` in gbfleet.toml"
    );
    repo.run_shell("git rm -q TODO.md; git commit -qm fewer; git switch -q --detach");
    assert_snapshot!(
        get_error(&repo, "until -- worker"),
        @"no branch is checked out in [root]/repo. Switch to the branch to build on, or name it with --base"
    );
    repo.run_shell("git switch -q main; git clone -q --bare . ../bare");
    assert_snapshot!(
        get_error(&repo, "until --repo ../bare -- worker"),
        @"[root]/bare/ is a bare repository. Clone it, and run in the clone"
    );
    repo.run_git("branch gb");
    assert_snapshot!(
        get_error(&repo, "until -- worker"),
        @"branch gb conflicts with gbfleet's branch prefix gb/. Rename it with `git branch -m gb NEW`"
    );
    repo.run_git("branch -D gb");
    assert_snapshot!(
        get_error(&repo, "until --push -- worker"),
        @"--push needs a remote called origin, or a single remote. Add one with `git remote add origin URL`"
    );
    repo.environment.insert("CI".into(), "true".into());
    assert_snapshot!(
        get_error(&repo, "until -- worker"),
        @"CI is set and this wave pushes nothing, so its work would be lost with the runner. Pass --push or --land pr, or pass --land branch and save that branch yourself"
    );
    repo.run_shell("rm ~/.gitconfig");
    assert_snapshot!(
        get_error(&repo, "until --land branch -- worker"),
        @"git has no identity in [root]/repo, so gbfleet cannot commit. Run `git config user.name NAME` and `git config user.email ADDRESS`"
    );
}

#[test]
fn missing_ambiguous_or_logged_out_cli_is_rejected() {
    let mut repo = Fixture::with_items(1);
    repo.environment.insert("PATH".into(), repo.root.join("bin").display().to_string());
    assert_snapshot!(
        get_error(&repo, "until"),
        @"no agent CLI is on PATH: expected claude or codex or gemini or qwen or opencode. Install one, select another with --adapter or --binary, or put any command after `--`"
    );
    assert_snapshot!(
        get_error(&repo, "until --adapter cluade"),
        @r#"there is no adapter "cluade". Did you mean claude?"#
    );
    assert_snapshot!(
        get_error(&repo, "until --adapter codex"),
        @"codex is not an executable file, and not on PATH. Install it, or pass its path to --binary"
    );
    assert_snapshot!(
        get_error(&repo, "until -- no-such-program"),
        @"no-such-program is not an executable file, and not on PATH. Check its path and its permissions"
    );
    let link_fake_cli =
        |name: &str| std::os::unix::fs::symlink(repo.root.join("fake"), repo.root.join("bin").join(name)).unwrap();
    let fake = Fixture::empty();
    let program = fake.install_program(
        "fake",
        "#!/bin/sh\ncase $1 in auth) echo '{\"loggedIn\": false}' ;; *) echo 'Not logged in' >&2 ;; esac; exit 1\n",
    );
    std::os::unix::fs::symlink(program, repo.root.join("fake")).unwrap();
    link_fake_cli("claude");
    assert_snapshot!(
        get_error(&repo, "until"),
        @"[root]/bin/claude is not logged in. Run `claude auth login`, or set ANTHROPIC_API_KEY"
    );
    link_fake_cli("codex");
    assert_snapshot!(
        get_error(&repo, "until"),
        @"claude and codex are both installed. Choose one with --adapter, or use both with `gbfleet fleet init`"
    );
    assert_snapshot!(
        get_error(&repo, "until --adapter codex"),
        @"[root]/bin/codex is not logged in. Run `codex login`, or set CODEX_API_KEY"
    );
}
