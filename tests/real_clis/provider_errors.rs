//! Provider errors: usage limits, invalid credentials and refused connections.

use jiff::Timestamp;

use crate::{
    assert_contains,
    cli_setup::Cli,
    fixture::{Fixture, ItemState::Open, Reason, read_directory_tree},
    mock_model::{MockModel, Reply},
};

with_each_cli!(
    usage_limit_saves_the_edit_without_costing_an_attempt,
    invalid_key_ends_the_wave_before_the_cli_exhausts_its_retries,
    logged_out_cli_is_rejected_before_any_side_effect,
    refused_connection_is_retried_without_costing_an_attempt,
);

fn usage_limit_saves_the_edit_without_costing_an_attempt(cli: Cli) {
    // On the minute, as codex names no seconds.
    let reset = Timestamp::from_second(Timestamp::now().as_second() / 60 * 60 + 7200).unwrap();
    let model = MockModel::start(move |request| match request.tool_results[..] {
        [] => Reply::from_command("echo half >greeting.txt"),
        _ => Reply::UsageLimit(reset),
    });
    let mut fixture = cli.create_repo(model.address());
    // Only a subscription has a usage limit.
    if let Some(dummy) = fixture.environment.remove("ANTHROPIC_API_KEY") {
        fixture.set_variable("CLAUDE_CODE_OAUTH_TOKEN", &dummy);
    }
    // Codex names the time in the local zone, and does not name the zone.
    fixture.set_variable("TZ", "Asia/Kolkata");

    let run = fixture.run_gbfleet("until --budget 1M").assert_exit(Reason::VendorLimit, 1);

    assert_eq!(run.json["resets_at"], reset.to_string(), "{}", run.get_detail());
    assert_eq!(run.get_outcome("A1"), (Open, 0));
    assert_eq!(fixture.read_file_at("gb/wave-A1", "greeting.txt"), "half\n");
    model.assert_counted_exactly(&run);
}

fn invalid_key_ends_the_wave_before_the_cli_exhausts_its_retries(cli: Cli) {
    let model = MockModel::start(|_| Reply::InvalidKey);
    let fixture = cli.create_repo(model.address());

    let run = fixture.run_gbfleet("until --budget 1M").assert_exit(Reason::Config, 2);

    assert_contains!(run.get_detail(), "401", "API key");
    assert_eq!(run.get_outcome("A1"), (Open, 0));
    assert_eq!(run.report().spawned, 1);
    // By default claude retries ten times over three minutes, and codex retries five times.
    let request_count = model.list_requests().len();
    assert!((1..=6).contains(&request_count), "the CLI sent {request_count} requests");
}

fn logged_out_cli_is_rejected_before_any_side_effect(cli: Cli) {
    let model = MockModel::start(|_| Reply::InvalidKey);
    let mut fixture = Fixture::with_items(1);
    cli.install_into(&mut fixture, model.address());
    let before = read_directory_tree(&fixture.checkout);

    let run = fixture.run_gbfleet("until --budget 1M").assert_exit(Reason::Config, 2);

    assert_contains!(run.get_detail(), cli.name(), "is not logged in", "login`");
    assert!(read_directory_tree(&fixture.checkout) == before, "the repo was changed");
    assert!(!fixture.root.join("home/.local/state/gbfleet").exists());
    assert_eq!(model.list_requests().len(), 0);
}

fn refused_connection_is_retried_without_costing_an_attempt(cli: Cli) {
    // Bound, so that no other test gets the port, but not listening.
    let closed_socket = tokio::net::TcpSocket::new_v4().unwrap();
    closed_socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let mut fixture = cli.create_repo(closed_socket.local_addr().unwrap());
    // The CLIs' own retries would outlast the deadline.
    match cli {
        Cli::Claude => fixture.set_variable("CLAUDE_CODE_MAX_RETRIES", "0"),
        Cli::Codex => {
            fixture.append_home_file(".codex/config.toml", "request_max_retries = 0\nstream_max_retries = 0\n")
        }
    }

    let run = fixture.run_gbfleet("until --budget 5M --deadline 20s").assert_exit(Reason::Deadline, 1);

    assert_contains!(run.stderr, &format!("{} reported \"", cli.name()), "retrying in");
    assert_eq!(run.get_outcome("A1"), (Open, 0));
}
