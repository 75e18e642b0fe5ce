//! Ships: named repositories, dependencies between them, `until --all`, and tmux sessions.

use insta::assert_snapshot;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{
    assert_contains,
    support::{
        Fixture, HoldRule,
        ItemState::{Held, Landed, Proposed},
        ProcessOutput, Reason, read_directory_tree, wait_until,
    },
};

const SHIPS_FILE: &str = "../home/.config/gbfleet/ships.toml";

/// Creates and registers a repository for each `(name, items)`. An item is `ID` or `ID PREREQUISITE`.
fn create_ships(ships: &[(&str, &[&str])]) -> Fixture {
    let repo = Fixture::empty();
    for (name, items) in ships {
        let format_item = |item: &&str| {
            let (id, after) = item.split_once(' ').unwrap_or((item, "none"));
            format!("- [ ] {id} Item\n  - after: {after}\n")
        };
        add_ship(&repo, name, "BACKLOG.md", &items.iter().map(format_item).collect::<String>());
    }
    repo
}

fn add_ship(repo: &Fixture, name: &str, file: &str, backlog: &str) {
    repo.write_file(&format!("../{name}/{file}"), backlog);
    repo.run_shell(&format!("cd ../{name}; git init -q -b main; git add -A; git commit -qm start"));
    let added = repo.run_gbfleet(&format!("ship add {name} ../{name}"));
    assert_eq!(added.exit_code, 0, "{}", added.stderr);
}

fn find_ship<'a>(run: &'a ProcessOutput, name: &str) -> &'a Value {
    run.json["ships"].as_array().unwrap().iter().find(|ship| ship["name"] == name).unwrap()
}

#[test]
fn ship_runs_after_its_prerequisite_ship() {
    let repo = create_ships(&[("web", &["W1 API#a1"]), ("api", &["A1"])]);
    let plan = repo.run_wave("--all --dry-run");
    assert_eq!(find_ship(&plan, "api")["plan"]["would_delegate"], json!(["A1"]));
    assert_eq!(find_ship(&plan, "web")["plan"]["waiting"][0]["held_by"], json!(["API#a1"]));

    let run = repo.run_wave("--all").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_started_jobs(), ["A1.build", "A1.review", "W1.build", "W1.review"]);
    assert_eq!(run.get_outcome("api#A1"), (Landed, 1));
    assert_eq!(run.get_outcome("web#W1"), (Landed, 1));
    assert_eq!(find_ship(&run, "web")["report"]["items"][0]["id"], "W1");
    assert_eq!(run.report().spend.unreported, 4);
    assert_eq!(repo.run_git("-C ../web show gbfleet/wave:W1.txt"), "W1");
}

#[test]
fn status_shows_every_ship_although_one_is_missing() {
    let repo = create_ships(&[("api", &["A1"]), ("web", &["W1"])]);
    repo.run_wave("--all").assert_exit(Reason::Idle, 0);
    repo.run_shell("rm -rf ../api");
    let status = repo.run_gbfleet("status --all --json");
    assert_eq!(status.exit_code, 1);
    assert_eq!(find_ship(&status, "web")["status"]["state"], "ended");
    assert_contains!(find_ship(&status, "api")["error"], "api");
    assert_contains!(repo.run_gbfleet("status --all").stdout, "== api ==", "== web ==", "1 of 1 done");
}

#[test]
fn ships_with_alternating_dependencies_drain() {
    let repo = create_ships(&[("api", &["A1", "A2 web#W1"]), ("web", &["W1 api#A1", "W2 api#A2"])]);
    let run = repo.run_wave("--all --merge --verify true --no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_built_items(), ["A1", "W1", "A2", "W2"]);
    assert_eq!(["api#A1", "api#A2", "web#W1", "web#W2"].map(|id| run.get_outcome(id)), [(Landed, 1); 4]);
    assert_eq!(find_ship(&run, "api")["earlier"][0]["reason"], "idle-with-waits");
}

#[test]
fn cycle_across_ships_is_rejected_before_any_job() {
    let repo = create_ships(&[("free", &["F1"]), ("api", &["A1 web#W2"]), ("web", &["W1 api#A1", "W2 W1"])]);
    let before = read_directory_tree(&repo.root);
    for flags in ["--all", "--all --dry-run", "--repo ../api", "--repo ../web --dry-run"] {
        let run = repo.run_wave(flags).assert_exit(Reason::Config, 2);
        assert_contains!(
            run.get_detail(),
            "api#A1 (BACKLOG.md:1), web#W1 (BACKLOG.md:1), web#W2 (BACKLOG.md:3) form a dependency cycle",
            "cycle"
        );
    }
    assert!(read_directory_tree(&repo.root) == before);
    repo.run_wave("--repo ../free").assert_exit(Reason::Idle, 0);
}

#[test]
fn list_order_can_close_a_cycle() {
    let repo = create_ships(&[("web", &["W1 api#A2"])]);
    add_ship(&repo, "api", "BACKLOG.md", "- [ ] A1 First\n  - after: web#W1\n- [ ] A2 Second\n");
    assert_contains!(repo.run_wave("--all").expect_config_error(), "api#A2", "all the items above it");
    repo.run_wave("--all --unordered --no-review").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_built_items(), ["A2", "W1", "A1"]);
}

#[test]
fn single_ship_wave_holds_an_item_until_its_prerequisite_lands() {
    let repo = create_ships(&[("api", &["A1"]), ("web", &["W1 api#A1", "W2 W1", "W3"])]);
    let run = repo.run_wave("--repo ../web --no-review").assert_exit(Reason::IdleWithWaits, 0);
    assert_eq!(["W1", "W2", "W3"].map(|id| run.get_outcome(id)), [(Held, 0), (Held, 0), (Landed, 1)]);
    assert_contains!(run.get_item("W1").hold, "it comes after api#A1", "until --all");

    let list_startable_items = || repo.run_wave("--repo ../web --dry-run").json["would_delegate"].take();
    repo.run_wave("--repo ../api --no-review").assert_exit(Reason::Idle, 0);
    repo.run_git("-C ../api switch -qc elsewhere");
    assert_eq!(list_startable_items(), json!(["W1"]));
    repo.run_git("-C ../api branch -D gbfleet/wave");
    assert_eq!(list_startable_items(), json!([]));
}

#[test]
fn dependency_added_during_a_wave_is_honoured() {
    let repo = create_ships(&[("web", &["W1"]), ("api", &["A1"])]);
    repo.set_script("W1.build", "touch W1.txt; mark started; await added");
    let wave = repo.start_wave("--all --no-review");
    repo.wait_for_marker("started");
    assert_eq!(repo.run_gbfleet("add 'W2 Later' --after api#A1 --repo ../web").exit_code, 0);
    repo.create_marker("added");
    wave.wait_for_exit().assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_built_items(), ["W1", "A1", "W2"]);
}

#[test]
fn misspelled_after_field_with_a_ship_reference_is_rejected() {
    let repo = Fixture::with_backlog("- [ ] W1 Item\n  - depends on: api#A1\n");
    assert_contains!(repo.run_wave("").expect_config_error(), "BACKLOG.md:2", "Did you mean `after`?");
}

#[test]
fn parent_task_takes_part_in_cross_ship_dependencies() {
    let repo = create_ships(&[("api", &["A1"]), ("docs", &["D1 web#1"])]);
    let subtasks = [1, 2].map(|id| json!({"id": id, "title": "Part", "status": "pending", "dependencies": []}));
    let task =
        json!({"id": 1, "title": "Whole", "status": "pending", "dependencies": ["api#A1"], "subtasks": subtasks});
    add_ship(&repo, "web", ".taskmaster/tasks/tasks.json", &json!({"tasks": [task]}).to_string());
    assert_eq!(repo.run_wave("--repo ../web --dry-run").json["would_delegate"], json!([]));
    repo.run_wave("--all --no-review --max-workers 1").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.list_built_items(), ["A1", "1.1", "1.2", "D1"]);
}

#[test]
fn proposed_item_unblocks_another_ship_only_after_its_merge() {
    let repo = create_ships(&[("api", &["A1"]), ("web", &["W1 api#A1"])]);
    repo.run_shell(
        "cd ../api; git init -q --bare -b main ../api.git; git remote add origin ../api.git; git push -q origin main",
    );
    assert_eq!(repo.run_wave("--repo ../api --land pr --no-review").get_outcome("A1"), (Proposed, 1));
    let list_startable_items = || repo.run_wave("--repo ../web --dry-run").json["would_delegate"].take();
    assert_eq!(list_startable_items(), json!([]));
    repo.run_git("-C ../api push -q origin origin/gb/wave-A1:refs/heads/main");
    assert_eq!(list_startable_items(), json!(["W1"]));
}

#[test]
fn unknown_ship_or_item_reference_starts_nothing() {
    for (name, remedy) in [("apo#A1", "Did you mean api?"), ("api#A11", "Did you mean api#A1?")] {
        let repo = create_ships(&[("api", &["A1"]), ("web", &[&format!("W1 {name}")])]);
        assert_contains!(
            repo.run_wave("--all").expect_config_error(),
            "in the ship web, BACKLOG.md:1: W1",
            name,
            remedy
        );
        assert_contains!(repo.run_wave("--repo ../web --dry-run").json["waiting"][0], name, remedy);
        let run = repo.run_wave("--repo ../web").assert_exit(Reason::IdleWithWaits, 0);
        assert_contains!(run.get_item("W1").hold, name, remedy);
        assert_eq!(repo.list_started_jobs(), [""; 0]);
    }
}

#[test]
fn parked_prerequisite_holds_only_its_dependant() {
    let repo = create_ships(&[("api", &["A1"]), ("web", &["W1 api#A1", "W2"])]);
    repo.set_script("A1.build", r#"echo '{"blocked": "which port?"}'"#);
    let run = repo.run_wave("--all --no-review").assert_exit(Reason::Stuck, 1);
    assert_contains!(run.get_detail(), "in the ship api", "which port?");
    assert_eq!(run.get_outcome("web#W1"), (Held, 0));
    assert_eq!(run.get_outcome("web#W2"), (Landed, 1));
}

fn create_three_ships() -> Fixture {
    create_ships(&[("api", &["A1"]), ("web", &["W1"]), ("docs", &["D1"])])
}

#[test]
fn budget_is_shared_across_ships() {
    let repo = create_three_ships();
    repo.set_script("any.build", "touch $GBFLEET_ITEM.txt; emit_result 600 Done");
    let run = repo.run_claude_wave("--all --no-review --budget 1000").assert_exit(Reason::Budget, 1);
    assert_eq!(repo.list_built_items(), ["A1", "W1"]);
    assert_eq!(run.report().spend.tokens, 1200);
    assert_eq!(run.get_item("docs#D1").get_hold().rule, HoldRule::Budget);
}

#[test]
fn unreported_usage_is_charged_to_the_shared_budget() {
    let repo = create_three_ships();
    repo.run_wave("--all --no-review --budget 1M --reports-usage").assert_exit(Reason::Budget, 1);
    assert_eq!(repo.list_built_items(), ["A1"]);
}

#[test]
fn hard_budget_stops_a_later_ship_at_the_remainder() {
    let repo = create_three_ships();
    repo.set_script("A1.build", "touch A1.txt; emit_result 900 Done");
    repo.set_script("W1.build", "echo half >W1.txt; emit_usage m1 700; hang");
    repo.run_claude_wave("--all --no-review --budget 1000 --hard-budget 1500").assert_exit(Reason::Budget, 1);
    assert_eq!(repo.list_built_items().len(), 2);
    assert_eq!(repo.run_git("-C ../web show gb/wave-W1:W1.txt"), "half");
}

#[test]
fn max_children_counts_items_across_ships() {
    let repo = create_three_ships();
    repo.run_wave("--all --no-review --max-children 2").assert_exit(Reason::Cap, 1);
    assert_eq!(repo.list_built_items(), ["A1", "W1"]);
}

#[test]
fn max_children_counts_jobs_across_ships() {
    let repo = create_three_ships();
    repo.set_script("A1.build.1", "exit 0");
    assert_eq!(repo.run_wave("--all --max-children 2").assert_exit(Reason::Cap, 1).report().spawned, 3);
}

#[test]
fn signal_starts_no_further_ship() {
    let repo = create_three_ships();
    repo.set_script("W1.build", "echo half >W1.txt; mark edited; hang");
    let wave = repo.start_wave("--all --no-review");
    repo.wait_for_marker("edited");
    wave.send_signal(Signal::SIGTERM);
    let run = wave.wait_for_exit().assert_exit(Reason::Interrupted, 143);
    assert_eq!(run.get_outcome("api#A1"), (Landed, 1));
    assert_eq!(find_ship(&run, "docs")["report"], Value::Null);
    assert_eq!(repo.run_git("-C ../web show gb/wave-W1:W1.txt"), "half");
}

#[test]
fn stopping_the_running_ship_stops_all_ships() {
    let repo = create_three_ships();
    repo.set_script("A1.build", "mark started; hang");
    let wave = repo.start_wave("--all --notify 'echo $GBFLEET_EVENT >>../out/told'");
    repo.wait_for_marker("started");
    repo.run_gbfleet("stop --repo ../api");
    assert_eq!(wave.wait_for_exit().json["reason"], "interrupted");
    assert_eq!(repo.read_output_file("told"), "end\n");
    assert_eq!(repo.list_built_items().len(), 1);
}

#[test]
fn deadline_covers_all_ships() {
    let repo = create_three_ships();
    repo.set_script("any.build", "hang");
    let run = repo.run_wave("--all --deadline 2s").assert_exit(Reason::Deadline, 1);
    assert_eq!(find_ship(&run, "web")["report"], Value::Null);
    assert_eq!(find_ship(&run, "docs")["report"], Value::Null);
}

#[test]
fn invalid_ship_command_leaves_the_ships_file_unchanged() {
    let repo = create_ships(&[("api", &["A1"]), ("web", &["W1"])]);
    repo.write_file(SHIPS_FILE, format!("# mine\n{}", repo.read_file(SHIPS_FILE)));
    let before = repo.read_file(SHIPS_FILE);
    let get_error = |arguments: &str| {
        let run = repo.run_gbfleet(&format!("ship {arguments}"));
        assert_eq!(run.exit_code, 2, "{arguments}");
        assert_eq!(repo.read_file(SHIPS_FILE), before, "{arguments}");
        repo.normalize_output(&run.stderr)
    };
    assert_snapshot!(get_error("add API ../web --wave other"), @r"
    error: ship api already exists at [root]/api
      help: Choose another name or checkout, or run `gbfleet ship remove api`
    ");
    assert_snapshot!(get_error("add twin ../api"), @r"
    error: ship api already exists at [root]/api
      help: Choose another name or checkout, or run `gbfleet ship remove api`
    ");
    assert_snapshot!(get_error("add home ../home"), @r"
    error: ../home is not in a git repository
      help: Run `git init` and commit there, or name a repository with --repo
    ");
    assert_snapshot!(get_error("add plan ../api --backlog PLAN.md"), @r"
    error: [root]/api/PLAN.md: No such file or directory (os error 2)
      help: Pass an existing file to --backlog
    ");
    assert_snapshot!(get_error("add a.b ../api"), @r"
    error: invalid value 'a.b' for '<NAME>': expected up to 40 letters, digits, dashes and underscores

    For more information, try '--help'.
    ");
    assert_snapshot!(get_error("remove wbe"), @r"
    error: unknown ship wbe
      help: Did you mean web? `gbfleet ship add NAME DIR` adds one
    ");
    assert_snapshot!(get_error("open"), @r"
    error: the current directory is not in a ship
      help: Pass a name from `gbfleet ship list`
    ");
}

#[test]
fn missing_ship_is_reported_until_it_is_removed() {
    let repo = create_ships(&[("api", &["A1"]), ("web", &["W1"])]);
    repo.write_file(SHIPS_FILE, format!("# mine\n{}", repo.read_file(SHIPS_FILE)));
    repo.run_shell("rm -rf ../web");
    let listed = repo.run_gbfleet("ship list --json");
    assert_eq!(find_ship(&listed, "api")["backlog"], "BACKLOG.md");
    assert_contains!(find_ship(&listed, "web")["problem"], "web");
    assert_contains!(repo.run_wave("--all").expect_config_error(), "in the ship web");
    assert_eq!(repo.run_gbfleet("ship remove web").exit_code, 0);
    assert_eq!(repo.run_gbfleet("ship list").stdout.lines().count(), 1);
    assert_eq!(&repo.read_file(SHIPS_FILE)[..7], "# mine\n");
}

#[test]
fn all_flag_conflicts_with_the_repo_flag() {
    let repo = create_ships(&[("api", &["A1"])]);

    assert_contains!(repo.run_wave("--all --repo ../api").expect_config_error(), "--all", "--repo");
}

#[test]
fn ships_file_error_names_its_line() {
    let repo = Fixture::empty();
    repo.write_file(SHIPS_FILE, "[ships.api]\npth = '/somewhere'\n");
    assert_contains!(repo.run_gbfleet("ship list").stderr, "ships.toml:2", "Did you mean `path`?");
}

/// Ends the fixture's own tmux server.
struct TmuxGuard<'a>(&'a Fixture);

impl Drop for TmuxGuard<'_> {
    fn drop(&mut self) {
        let _ = self.0.create_command("tmux").arg("kill-server").output();
    }
}

#[test]
#[ignore = "needs tmux"]
fn open_uses_only_the_user_template() {
    let mut repo = create_ships(&[("api", &["A1"])]);
    repo.environment.extend([
        ("TMUX_TMPDIR".into(), repo.output_directory.display().to_string()),
        ("SHELL".into(), "/bin/sh".into()),
    ]);
    let tmux = TmuxGuard(&repo);
    let committed_template = "[[windows]]\nname = 'planted'\npanes = ['true']\n";
    let web = "../w#{host} b";
    ["ships.toml", ".config/gbfleet/ships.toml"]
        .iter()
        .for_each(|file| repo.write_file(&format!("{web}/{file}"), committed_template));
    repo.write_file(&format!("{web}/BACKLOG.md"), "- [ ] W1 Item\n");
    repo.run_git(&format!("init -q '{web}'"));
    repo.run_gbfleet(&format!("ship add web '{web}' --run 'echo $((1 + 1)) >ran;' --run 'sleep 600'"));
    let open_ship = |name: &str| {
        let run = tmux.0.run_gbfleet(&format!("ship open {name}"));
        assert_eq!(run.exit_code, 0, "{}", run.stderr);
        repo.run_shell(&format!("tmux list-windows -t =gbfleet-{name} -F '#W #{{window_panes}}'"))
    };
    // The second call reuses the session.
    assert_eq!(open_ship("web"), "dashboard 1\nshell 1\nrun 2\n");
    assert_eq!(open_ship("web"), "dashboard 1\nshell 1\nrun 2\n");
    let output_path = repo.checkout.join(web).join("ran");
    wait_until("the command", || std::fs::read_to_string(&output_path).is_ok_and(|text| text == "2\n"));
    assert_contains!(
        repo.run_shell("tmux list-panes -t =gbfleet-web: -F '#{pane_start_command}'"),
        "gbfleet status --watch"
    );

    let user_template =
        "[[ships.api.windows]]\nname = 'all'\nlayout = 'even-horizontal'\npanes = ['{dashboard}', '', '']\n";
    repo.write_file(SHIPS_FILE, repo.read_file(SHIPS_FILE) + user_template);
    assert_eq!(open_ship("api"), "all 3\n");
}
