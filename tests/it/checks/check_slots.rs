//! Verify proves what a fresh clone would do: it sees nothing that an agent or an unlanded tree wrote.

use crate::{
    assert_contains,
    support::{Fixture, ItemState::Landed, Reason, VerifyResult},
};

const TWO_ITEMS: &str = "- [ ] A1 First\n- [ ] A2 Second\n";
const BLOCKED: &str = r#"echo '{"blocked": "help"}'"#;

/// A project whose verify runs each `*.check` file, and whose `target` and `.venv` are ignored.
fn create_project(backlog: &str) -> Fixture {
    Fixture::with_files(&[
        ("BACKLOG.md", backlog),
        (".gitignore", "target\n.venv\n"),
        ("gbfleet.toml", "verify = 'for check in *.check; do sh -e $check || exit 1; done'\n"),
        ("0.check", "true\n"),
    ])
}

#[test]
fn verify_does_not_see_the_builders_cache_directories() {
    let repo = create_project("- [ ] A1 First\n");
    repo.set_script(
        "A1.build.1",
        "mkdir .venv; touch .venv/pyvenv.cfg .venv/library; echo 'cat .venv/library' >1.check",
    );
    repo.set_script("A1.build.2", "echo true >1.check");
    assert_eq!(repo.run_wave("").assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 2));
    assert_contains!(repo.read_output_file("A1.build.2.prompt"), ".venv/library: No such file");
}

#[test]
fn cache_holds_the_output_of_landed_trees_only() {
    let repo = create_project("- [ ] A1 Lands\n- [ ] A2 Is sent back\n- [ ] A3 Looks\n");
    repo.commit_files(&[(
        "0.check",
        "mkdir -p target/deep; [ -e target/deep/base ] || echo base | tee target/kept >target/deep/base\n",
    )]);
    repo.set_script("A1.build", "echo '[ -e target/one ] || echo one >target/one' >1.check");
    repo.set_script(
        "A2.build.1",
        "echo 'echo two >target/two; echo two >target/one; rm -r target/deep; ln -s / target/deep' >2.check",
    );
    repo.set_script("A2.review", r#"echo '{"verdict": "revise", "reason": "no"}'"#).set_script("A2.build", BLOCKED);
    repo.set_script("A3.build", "echo \"grep -r . target | sort >$OUT/found; ls -A target >>$OUT/found\" >00.check");
    let run = repo.run_wave("--unordered --max-workers 1").assert_exit(Reason::Stuck, 1);
    assert_eq!(run.get_outcome("A1"), (Landed, 1));
    assert_eq!(run.get_outcome("A3"), (Landed, 1));
    assert_eq!(
        repo.read_output_file("found"),
        "target/deep/base:base\ntarget/kept:base\ntarget/one:one\ndeep\nkept\none\n"
    );
}

#[test]
fn rollback_keeps_the_build_incremental() {
    let repo = create_project(TWO_ITEMS);
    let build = format!(
        "mkdir -p target; for source in *.c; do if [ ! -e target/$source ] || [ $source -nt target/$source ]; then
         echo $source >>{}/compiled; cp $source target/; fi; done; ! grep bad target/*\n",
        repo.output_directory.display()
    );
    repo.commit_files(&[("0.check", &build), ("a.c", "a\n"), ("b.c", "b\n"), ("c.c", "c\n")]);
    repo.set_script("A1.build.1", "echo bad >a.c")
        .set_script("A1.build.2", "echo good >a.c")
        .set_script("A2.build", "echo new >b.c");
    repo.run_wave("").assert_exit(Reason::Idle, 0);
    // The base, two failing runs, the retry, and the second item.
    assert_eq!(repo.read_output_file("compiled").replace('\n', " "), "a.c b.c c.c a.c a.c a.c b.c ");
}

#[test]
fn second_run_does_not_see_the_first_runs_output() {
    let repo = create_project("- [ ] A1 First\n");
    repo.commit_files(&[("0.check", "mkdir -p target\n")]);
    repo.set_script("A1.build.1", "echo '[ -e target/golden ] || { touch target/golden; exit 1; }' >1.check");
    repo.set_script("A1.build.2", BLOCKED);
    let run = repo.run_wave("").assert_exit(Reason::Stuck, 1);
    assert_eq!(run.get_item("A1").verify, None);
    assert_eq!(run.report().flaky, [""; 0]);
    assert_contains!(repo.read_output_file("A1.build.2.prompt"), "The last attempt did not land: verify");
}

#[test]
fn slot_without_a_snapshot_is_warmed_on_the_landed_tip() {
    let repo = create_project("- [ ] A1 First\n");
    let build = format!(
        "[ -e target/built ] || echo cold >>{}/builds; mkdir -p target; touch target/built\n",
        repo.output_directory.display()
    );
    repo.commit_files(&[("0.check", &build)]);
    repo.set_script("A1.build.1", BLOCKED);
    repo.run_wave("").assert_exit(Reason::Stuck, 1);
    // The base has passed, so the next wave's first check is of an unlanded tree.
    repo.run_gbfleet("gc");
    repo.run_gbfleet("retry A1");
    repo.set_script("A1.build.1", "echo false >1.check").set_script("A1.build.2", "echo 'false; :' >1.check");
    repo.set_script("A1.build.3", "echo true >1.check");
    assert_eq!(repo.run_wave("").assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 3));
    // The base, the first failing run, and the warm-up.
    assert_eq!(repo.read_output_file("builds"), "cold\n".repeat(3));
}

#[test]
fn removed_dependency_is_not_left_installed() {
    let repo = create_project("- [ ] A1 Drop a dependency\n");
    repo.commit_files(&[("requirements.txt", "used\nunused\n"), ("0.check", "test -e .venv/used\n")]);
    repo.set_script("A1.build.1", "echo unused >requirements.txt")
        .set_script("A1.build.2", "echo used >requirements.txt");
    let run =
        repo.run_wave("--setup 'mkdir -p .venv; touch .venv/pyvenv.cfg; cd .venv; xargs touch <../requirements.txt'");
    assert_eq!(run.assert_exit(Reason::Idle, 0).get_outcome("A1"), (Landed, 2));
}

#[test]
fn setup_that_copies_the_project_runs_for_each_tree() {
    let install_script = ("package.json", r#"{"scripts": {"postinstall": "generate"}}"#);
    let installed_copy = r#"mkdir -p .venv/lib/python3/site-packages/a.dist-info; touch .venv/pyvenv.cfg
        echo '{"url": "file:///a", "dir_info": {}}' >.venv/lib/python3/site-packages/a.dist-info/direct_url.json"#;
    let with_bom = format!("\u{feff}{}", install_script.1);
    for file in [install_script, ("package.json", &with_bom), ("install.sh", installed_copy)] {
        let repo = create_project("- [ ] A1 Change the schema\n");
        let setup = "mkdir -p .venv; cp sche* .venv/; [ ! -e install.sh ] || sh install.sh\n";
        repo.commit_files(&[file, ("schema", "good\n"), ("setup.sh", setup), ("0.check", "grep good .venv/schema\n")]);
        repo.set_script("A1.build.1", "echo bad >schema").set_script("A1.build.2", "echo good, new >schema");
        let run = repo.run_wave("--setup 'sh setup.sh'").assert_exit(Reason::Idle, 0);
        assert_eq!(run.get_outcome("A1"), (Landed, 2), "{file:?}");
    }
}

#[test]
fn cache_does_not_keep_a_deleted_directory() {
    let repo = create_project("- [ ] A1 Delete the package\n");
    repo.commit_files(&[("package/code", ""), ("0.check", "test -d package; mkdir -p package/target\n")]);
    repo.set_script("A1.build", "rm -rf package");
    assert_eq!(repo.run_wave("").assert_exit(Reason::Stuck, 1).get_item("A1").verify, Some(VerifyResult::Failed));
}

#[test]
fn changed_attributes_apply_to_unchanged_files() {
    let repo = create_project(TWO_ITEMS);
    repo.commit_files(&[("docs/version", "$Id$\n")]);
    repo.set_script("A1.build", "echo 'version ident' >docs/.gitattributes; echo 'grep Id: docs/version' >1.check");
    repo.set_script("A2.build", "rm docs/.gitattributes; echo '! grep Id: docs/version' >1.check");
    let run = repo.run_wave("").assert_exit(Reason::Idle, 0);
    assert_eq!(run.get_outcome("A1"), (Landed, 1));
    assert_eq!(run.get_outcome("A2"), (Landed, 1));
}

#[test]
fn search_path_entry_in_the_checkout_resolves_to_the_slot() {
    let mut repo = create_project("- [ ] A1 Change the tool\n");
    repo.commit_files(&[
        ("bin/tool", "#!/bin/sh\necho old\n"),
        ("0.check", &format!("tool >>{}/found\n", repo.output_directory.display())),
    ]);
    repo.run_shell("chmod +x bin/tool; git commit -qam executable");
    let path = format!("{}/bin:{}", repo.checkout.display(), repo.environment["PATH"]);
    repo.environment.insert("PATH".into(), path);
    repo.set_script("A1.build", "printf '#!/bin/sh\\necho new\\n' >bin/tool");
    repo.run_wave("--no-sandbox").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.read_output_file("found"), "old\nnew\n");
}

#[test]
fn copied_link_to_tracked_code_resolves_to_the_slot() {
    let repo = create_project("- [ ] A1 Change the package\n");
    let check = format!("cat node_modules/package/code >>{}/found\n", repo.output_directory.display());
    repo.commit_files(&[("packages/one/code", "old\n"), (".gitignore", "node_modules\n"), ("0.check", &check)]);
    repo.run_shell("mkdir node_modules; ln -s ../packages/one node_modules/package");
    repo.set_script("A1.build", "echo new >packages/one/code");
    repo.run_wave("--copy node_modules").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.read_output_file("found"), "old\nnew\n");
}

#[test]
#[cfg(target_os = "linux")]
fn readable_checkout_exposes_only_untracked_files_to_verify() {
    let repo = create_project("- [ ] A1 First\n");
    let check = format!(
        "cat {0}/data/local {0}/data/tracked >{1}/found || true\n",
        repo.checkout.display(),
        repo.output_directory.display()
    );
    repo.commit_files(&[("data/tracked", "tracked\n"), ("0.check", &check)]);
    repo.write_file("data/local", "local\n");
    repo.run_wave("--readable data").assert_exit(Reason::Idle, 0);
    assert_eq!(repo.read_output_file("found"), "local\n");
}

#[test]
#[ignore = "needs Python"]
fn editable_install_imports_the_slots_code() {
    let path_entry = "CHECKOUT/src\n";
    let import_hook = "import sys, importlib.util as u; sys.meta_path.append(type('Finder', (), {'find_spec': staticmethod(\
        lambda name, *_, u=u: u.spec_from_file_location(name, 'CHECKOUT/src/shop/__init__.py') if name == 'shop' else None)}))\n";
    for (install, flags) in
        [(path_entry, ""), (path_entry, "--no-sandbox"), (import_hook, ""), (import_hook, "--no-sandbox")]
    {
        let mut repo = create_project("- [ ] A1 Change the total\n");
        let check = format!("python -c 'import shop; print(shop.TOTAL)' >>{}/found\n", repo.output_directory.display());
        repo.commit_files(&[("src/shop/__init__.py", "TOTAL = 3\n"), ("0.check", &check)]);
        repo.write_file(".git/shop.pth", install.replace("CHECKOUT", repo.checkout.to_str().unwrap()));
        repo.run_shell("python3 -m venv --without-pip .venv; mv .git/shop.pth .venv/lib/*/site-packages/");
        let path = format!("{}/.venv/bin:{}", repo.checkout.display(), repo.environment["PATH"]);
        repo.environment.insert("PATH".into(), path);
        repo.set_script("A1.build", "echo 'TOTAL = 4' >src/shop/__init__.py");
        repo.run_wave(flags).assert_exit(Reason::Idle, 0);
        assert_eq!(repo.read_output_file("found"), "3\n4\n", "{install} {flags}");
    }
}
