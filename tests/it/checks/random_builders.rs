//! Seeded random builders: a fresh clone of each landed head passes verify, and no written file disappears unnamed.

use crate::support::{Fixture, ProcessOutput};

const ITEM_COUNT: usize = 6;
/// `write PATH` writes unique content, and records it. `$n` is unique. Each action leaves one file.
const ACTIONS: [&str; 18] = [
    "write src/$n",
    "write src/$n; git add -A; git commit -qm work",
    "write new/$n/deep/file",
    "write $n.tmp",
    "write src/$n.local",
    "write build/$n",
    "write $n.tmp; git add -f $n.tmp",
    "write build/$n; git add -f build/$n",
    "write target/$n",
    "write node_modules/$n/index.js",
    "write src/.cache/$n",
    "write src/$n; git add src/$n; git stash -q -- src/$n",
    "git switch -q --detach; write src/$n; git add src/$n; git commit -qm detached src/$n; git switch -q -",
    "git switch -qc $n; write src/$n; git add src/$n; git commit -qm side src/$n; git switch -q -; git branch -qD $n",
    "git worktree add -q --detach .trees/$n; write .trees/$n/src/$n",
    "git worktree add -q --detach \"$TMPDIR/$n\"; write \"$TMPDIR/$n/src/$n\"",
    "git init -q nested/$n; write nested/$n/file",
    "git -c protocol.file.allow=always submodule -q update --init; write library/$n",
];
const WRITE_FUNCTION: &str = r#"write() {
    mkdir -p "$(dirname "$1")"; echo "content $n" >"$1"; echo "$GBFLEET_ITEM $n $1" >>"$OUT/written"
    if [ -n "$is_required" ]; then mkdir -p required; echo "$1" >"required/$n"; fi
}"#;
/// It fails unless each required file exists. A failing run creates them, so a second run in the same state would pass.
const CHECK_SCRIPT: &str = r#"status=0
for path in $(cat required/* 2>/dev/null); do
    [ -e "$path" ] || { status=1; mkdir -p "$(dirname "$path")"; touch "$path"; }
done
exit $status
"#;

fn create_scenario(seed: u64) -> Fixture {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut draw_below = |limit: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % limit
    };
    let mut repo = Fixture::with_items(ITEM_COUNT);
    let ignore_rules = "*.tmp\nbuild/\ntarget/\nnode_modules/\n.cache/\n";
    repo.commit_files(&[(".gitignore", ignore_rules), ("src/.gitignore", "*.local\n"), ("check.sh", CHECK_SCRIPT)]);
    repo.run_shell("git init -q ../library; git -C ../library commit -q --allow-empty -m start
             git -c protocol.file.allow=always submodule add -q ../library library; git commit -qm library
             git config -f .gitmodules submodule.library.url \"$PWD/../library\"; git commit -qam url; git clone -q . ../clone");
    repo.checkout = repo.root.join("clone");
    for item in 1..=ITEM_COUNT {
        let mut script = format!("{WRITE_FUNCTION}\ntouch A{item}.txt\n");
        for index in 0..=draw_below(4) {
            let is_required = if draw_below(3) == 0 { "yes" } else { "" };
            script += &format!("n=a{item}x{index} is_required={is_required}; {}\n", ACTIONS[draw_below(ACTIONS.len())]);
        }
        script += ["", "", "exit 1"][draw_below(3)];
        repo.set_script(&format!("A{item}.build.1"), &script);
        // The retry keeps what the first attempt required, or drops the requirement.
        repo.set_script(
            &format!("A{item}.build"),
            ["echo $GBFLEET_ATTEMPT >>$GBFLEET_ITEM.txt", "rm -f required/*"][draw_below(2)],
        );
    }
    repo
}

fn is_named_in_report(run: &ProcessOutput, item: &str, path: &str) -> bool {
    let ignored = &run.get_item(item).ignored_files;
    let names = ["excluded", "caches"].into_iter().flat_map(|list| ignored[list].as_array().into_iter().flatten());
    names.filter_map(|name| name.as_str()).any(|name| name == path || (name.ends_with('/') && path.starts_with(name)))
}

#[test]
fn landed_heads_pass_in_a_fresh_clone_and_every_written_file_is_accounted_for() {
    let seed_count = std::env::var_os("BUILDER_SEEDS").map_or(4, |count| count.to_str().unwrap().parse().unwrap());
    let mut landed_count = 0;
    for seed in 0..seed_count {
        let repo = create_scenario(seed);
        let run = repo.run_wave(&format!("--no-review --verify 'sh check.sh' --max-workers {}", 1 + seed % 3));
        assert!(["idle", "stuck"].contains(&run.json["reason"].as_str().unwrap()), "seed {seed}\n{}", run.stderr);
        landed_count += repo.list_landed_items().len();
        let heads = if repo.list_landed_items().is_empty() {
            String::new()
        } else {
            repo.run_git("reflog --format=%H gbfleet/wave")
        };
        for head in heads.lines() {
            let script =
                format!("rm -rf ../fresh; git clone -qn . ../fresh; cd ../fresh; git checkout -q {head}; sh check.sh");
            let passes = repo.create_command("sh").args(["-ec", &script]).status().unwrap().success();
            assert!(passes, "seed {seed}: {head} fails in a fresh clone\n{}", run.stderr);
        }
        let saved = repo.run_shell(
            "git rev-list --all --objects | cut -d' ' -f1 | git cat-file --batch | grep -a '^content ' || true",
        );
        for line in repo.read_output_file("written").lines() {
            let [item, name, path] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("malformed record {line}") };
            let is_saved = saved.lines().any(|content| content == format!("content {name}"));
            assert!(is_saved || is_named_in_report(&run, item, path), "seed {seed}: {line} is lost\n{}", run.stderr);
        }
        let landed = if heads.is_empty() { Vec::new() } else { repo.list_files_at("gbfleet/wave") };
        let is_not_work =
            |path: &&String| [".trees/", "build/", "target/", "library/"].iter().any(|prefix| path.starts_with(prefix));
        assert_eq!(landed.iter().find(is_not_work), None, "seed {seed}");
    }
    assert!(landed_count >= seed_count as usize, "only {landed_count} items landed");
}
