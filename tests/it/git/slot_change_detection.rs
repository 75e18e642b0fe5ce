//! Change detection under random edits in one slot, compared with a full scan by git.

use crate::support::Fixture;

const ITEM_COUNT: usize = 40;
const PATHS: [&str; 10] = ["a", "b", "d", "d/a", "d/e", "d/e/a", "f g", "f g/*", "x.tmp", "d/y.tmp"];
const EDITS: [&str; 12] = [
    "echo $GBFLEET_ITEM >$p",
    "echo more >>$p",
    "tr 0-9 1-90 <$p >\"$TMPDIR/t\" && touch -r $p \"$TMPDIR/t\" && cp -p \"$TMPDIR/t\" $p",
    "touch $p",
    "chmod +x $p",
    "rm -r $p",
    "rm -rf $p; mkdir -p $p",
    "rm -rf $p; mkdir -p $p; echo 1 >$p/a",
    "rm -rf $p; ln -s nowhere $p",
    "mv $p $q",
    "rm -rf $q; cp -a $p $q",
    "git add -A; git commit -qm Some",
];
/// A shell function that hashes the worktree through a fresh index, so that git reads every file.
const TREE_FUNCTION: &str = r#"tree() (
    export GIT_INDEX_FILE=$TMPDIR/index; rm -f "$GIT_INDEX_FILE"; git read-tree "$1"; git add -A $2; git write-tree
)"#;

#[test]
fn saved_and_reset_trees_equal_a_full_git_scan() {
    let seed_count = std::env::var_os("EDIT_SEEDS").map_or(1, |count| count.to_str().unwrap().parse().unwrap());
    for seed in 0..seed_count {
        let mut state: u64 = seed;
        let mut draw_below = |limit: usize| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 33) as usize % limit
        };
        let repo = Fixture::with_files(&[(".gitignore", "*.tmp\n"), ("a", "1\n"), ("d/a", "2\n"), ("d/e/a", "3\n")]);
        let backlog: String = (1..=ITEM_COUNT).map(|n| format!("- [ ] A{n} Item\n  - touches: count\n")).collect();
        repo.write_file("BACKLOG.md", backlog);
        for n in 1..=ITEM_COUNT {
            let edit_count = draw_below(6);
            let format_edit = |_| {
                let [from, to] = [(); 2].map(|()| format!("'{}'", PATHS[draw_below(PATHS.len())]));
                format!("p={from} q={to}; {}\n", EDITS[draw_below(EDITS.len())])
            };
            let edits: String = (0..edit_count).map(format_edit).collect();
            let ending = if draw_below(3) == 0 { r#"echo '{"blocked": "help"}'"# } else { "true" };
            let script = format!(
                "{TREE_FUNCTION}\nstart=$(git rev-parse HEAD^{{tree}}); [ $(tree $start -f) = $start ] || echo A{n} >>$OUT/unclean
                 (set -f; IFS=; {edits}echo {n} >count) >/dev/null 2>&1; tree $start >$OUT/A{n}.tree; {ending}"
            );
            repo.set_script(&format!("A{n}.build"), &script);
        }
        let run = repo.run_wave("--max-workers 1 --no-review");
        assert_eq!(repo.list_started_jobs().len(), ITEM_COUNT, "seed {seed}\n{}", run.stderr);
        assert_eq!(repo.read_output_file("unclean"), "", "seed {seed}\n{}", run.stderr);
        for id in (1..=ITEM_COUNT).map(|n| format!("A{n}")) {
            let item = run.get_item(&id);
            let saved = item.commit.as_ref().or(item.branch.as_ref()).unwrap();
            let expected_tree = repo.read_output_file(&format!("{id}.tree"));
            assert_eq!(repo.run_git(&format!("rev-parse {saved}^{{tree}}")), expected_tree.trim(), "seed {seed}, {id}");
        }
    }
}
