//! Repository setups that the tests of several features share.

use super::{Fixture, MockForge, ProcessOutput, Reason};

/// The arguments of a wave whose scripted worker acts as claude.
pub const CLAUDE_WAVE: &str = "until --adapter claude --binary worker";
/// Its base64 form has `+` and `/` at every alignment, so the URL-safe form differs.
pub const SERVICE_TOKEN: &str = "dummy???>>>~~~4f9a8b7c6d5e4f3a";

const MIXED_BACKLOG: &str = "\
- [ ] A1 First\n  - touches: A1.txt
- [ ] A2 <script>document.write('<b'+'link>')</script> | @somebody\n  - after: A1\n  - touches: A2.txt
- [ ] A3 Ask\n  - touches: A3.txt
- [ ] A4 After the question\n  - after: A3
- [ ] A5 Roll out\n  - reach: deploy\n  - after: A2
";

/// Runs a wave in which A1 lands, A2 lands at its second attempt, A3 is parked with a question, and A4 and A5 are held.
pub fn run_mixed_wave() -> (Fixture, ProcessOutput) {
    let repo = Fixture::with_backlog(MIXED_BACKLOG);
    repo.set_script("any.build", "echo good >$GBFLEET_ITEM.txt; emit_result 1000 'Wrote it'");
    repo.set_script("A2.build.1", r"echo bad >A2.txt; emit_result 1000 '\u001b[2J</pre><img src=/planted>'");
    repo.set_script("A3.build", r#"echo half >A3.txt; emit_result 1000 '{\"blocked\": \"Which port?\"}'"#);
    repo.set_script("any.review", r#"emit_result 100 '{\"verdict\": \"approve\", \"reason\": \"It reads well\"}'"#);
    let run = repo.run_claude_wave("--verify '! grep -H bad A*.txt'").assert_exit(Reason::Stuck, 1);
    (repo, run)
}

pub fn create_repo_with_forge(backlog: &str) -> (Fixture, MockForge) {
    let mut repo = Fixture::with_backlog(backlog);
    let forge = MockForge::attach(&mut repo);
    (repo, forge)
}

/// Deletes gbfleet's ledger, workspace and refs, which a fresh CI runner would not have.
pub fn delete_local_state(repo: &Fixture) {
    let refs = "refs/heads/gb refs/heads/gbfleet refs/gbfleet 'refs/remotes/origin/gb*'";
    repo.run_shell("rm -rf .git/gbfleet ../home/.local");
    repo.run_git(&format!("for-each-ref --format='delete %(refname)' {refs} | git update-ref --stdin"));
}

/// Creates `item_count` independent items, with the variable `SERVICE_TOKEN` in the environment.
pub fn create_repo_with_token(item_count: usize) -> Fixture {
    let mut repo = Fixture::with_items(item_count);
    repo.environment.insert("SERVICE_TOKEN".into(), SERVICE_TOKEN.into());
    repo
}

/// Creates an empty bare repository, adds it as `origin` by a `file://` URL, and pushes `main`.
pub fn add_empty_origin(repo: &Fixture) {
    repo.run_shell("git init -q --bare ../origin.git; git remote add origin \"file://$PWD/../origin.git\"");
    repo.run_git("push -q origin main");
}
