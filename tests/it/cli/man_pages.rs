//! Completions and man pages.

use insta::assert_snapshot;

use crate::{assert_contains, support::Fixture};

#[test]
fn completions_include_commands_and_flags() {
    let repo = Fixture::empty();
    repo.write_file("complete.bash", repo.run_gbfleet("completions bash").stdout);
    let complete_word = |previous_word: &str, word: &str| {
        let state = format!("COMP_WORDS=(gbfleet {previous_word} {word}); COMP_CWORD=2");
        repo.run_shell(&format!(
            "bash -c '. ./complete.bash; {state}; _gbfleet gbfleet {word} {previous_word}; echo $COMPREPLY'"
        ))
    };
    assert_eq!(complete_word("ship", "op"), "open\n");
    assert_eq!(complete_word("until", "--hard"), "--hard-budget\n");
    for shell in ["zsh", "fish"] {
        assert_contains!(repo.run_gbfleet(&format!("completions {shell}")).stdout, "hard-budget", "uninstall");
    }
}

#[test]
fn each_command_has_a_man_page() {
    let repo = Fixture::empty();
    assert_contains!(repo.run_gbfleet("man").stdout, ".TH gbfleet 1", r"gbfleet\-until(1)");
    let page = repo.run_gbfleet("man ship add").stdout;
    assert_contains!(page, ".TH gbfleet-ship-add 1", r"\-\-run", "npm run dev");
    assert_eq!(repo.run_gbfleet("man --dir man/man1").exit_code, 0);
    assert_eq!(repo.read_file("man/man1/gbfleet-ship-add.1"), page);
}

#[test]
fn man_suggests_a_similar_command() {
    let repo = Fixture::empty();
    let misspelled = repo.run_gbfleet("man untl");
    assert_eq!(misspelled.exit_code, 2);
    assert_contains!(misspelled.stderr, "Did you mean until?");
}

fn list_commands(repo: &Fixture) -> Vec<String> {
    let help = repo.run_gbfleet("--help").stdout;
    let listed = help.lines().take_while(|line| *line != "Options:").filter_map(|line| line.strip_prefix("  "));
    listed.filter_map(|line| line.split(' ').next()).map(Into::into).collect()
}

#[test]
fn help_lists_the_main_commands_first() {
    assert_snapshot!(Fixture::empty().run_gbfleet("--help").stdout, @r"
    Drains a backlog with coding agents, each in its own worktree, then checks, reviews and lands their
    work

    Usage: gbfleet <COMMAND>

    Getting started:
      demo         Run a small wave in a temporary repository
      doctor       Check whether a wave with these flags can start
      until        Run a wave until no runnable item remains or a limit is reached
      status       Show the items that need input, are running or are held, and the token usage
      show         Show an item's attempts, checks and verdicts, and why it is not running

    Backlog:
      items        List the items in the backlog
      add          Append an item to the backlog
      plan         Use a model to generate a backlog from a specification, or to order an existing one
      init         Write the inferred backlog path, setup command and verify command to gbfleet.toml

    Inspection:
      logs         Print the messages and tool calls of an item's agents
      diff         Print an item's changes as a patch
      report       Generate a wave's report as text, Markdown, JSON or HTML
      stats        Compare providers and models by tokens, time and first-attempt success rate
      wait         Wait for the running wave, print its report and exit with its exit code

    Control:
      say          Send a message to an item's next job, or answer its question
      retry        Reset parked items, so that each gets three more attempts
      approve      Allow pushing work that changes CI or gbfleet settings, or appears to add a credential
      stop         Stop the given items, or the whole wave. All work is saved
      pause        Stop starting jobs. Running jobs continue
      resume       Resume a paused wave
      set          Change the running wave's worker count or budget

    Configuration and services:
      fleet        Configure providers, accounts and models
      ship         Register the repositories that `until --all` runs, and open one in tmux
      service      Run `until` periodically under systemd or launchd
      mcp          Serve these commands as MCP tools on stdio
      up           Run one wave on a Graphban server, using the seats in a file
      surface      List the skills and MCP servers that each installed CLI would load
      gc           Remove idle slots, old logs, and branches whose work has landed
      completions  Print a shell completion script
      man          Print one man page, or write all of them to a directory

    Options:
      -h, --help     Print help
      -V, --version  Print version

    Run `gbfleet COMMAND --help` for a command's flags and an example.
    ");
}

#[test]
fn help_of_each_command_has_an_example() {
    let repo = Fixture::empty();
    for command in list_commands(&repo) {
        assert_contains!(repo.run_gbfleet(&format!("{command} --help")).stdout, "Example:", "  gbfleet ");
    }
}
