//! The rules for combinations of flags, and the conversion of valid options to the core's `WaveConfig`.

use std::ops::Deref;

use jiff::Timestamp;

use super::budget::validate_budget_order;
use crate::{
    config::options::{RunMode, RunOptions},
    driver::RemoteServices,
    model::{Error, Fleet, LEDGER_VARIABLE, Result},
    repo::WaveBranch,
    source::graphban::GraphbanServer,
    wave::{
        Delivery, ItemSourceKind, LandingMode, MergeTimeouts, ReviewPolicy, SeatAllocation, Termination, TokenLimits,
        WaveConfig, WaveLimits,
    },
};

/// `--max-children` of a wave on a server that has no other limit, as in the Python gbfleet.
const DEFAULT_SERVER_MAX_CHILDREN: usize = 8;

/// Options that passed `validate_options`. They are immutable.
#[derive(Clone, Debug)]
pub struct ValidatedOptions(RunOptions);

impl Deref for ValidatedOptions {
    type Target = RunOptions;

    fn deref(&self) -> &RunOptions {
        &self.0
    }
}

/// Rejects incompatible flags. It does no I/O.
pub fn validate_options(options: RunOptions) -> Result<ValidatedOptions> {
    let RunOptions { location, scope, delivery, attempts, limits, checks, .. } = &options;
    let (has_server, is_shared) = (location.server.is_some(), location.is_shared());
    let unshareable_flags = [
        (has_server, "--server", "Use only --server, which shares its items between machines"),
        (options.uses_pull_requests(), "--land pr", "Pass --land branch"),
        (delivery.merge, "--merge", "Merge afterwards, with `gbfleet until --push --merge` and no ledger"),
        (attempts.candidates > 1, "--candidates", "Omit --candidates"),
    ];
    if let Some((_, flag, hint)) = unshareable_flags.into_iter().find(|(is_given, ..)| *is_given && is_shared) {
        return Err(Error::config(format_args!("{flag} cannot be used with --ledger or {LEDGER_VARIABLE}"), hint));
    }
    let rules = [
        (
            limits.round.is_some() && !is_shared,
            "--round requires a shared wave",
            "Pass --ledger URL or set GBFLEET_LEDGER, or omit --round",
        ),
        (
            has_server && !options.uses_pull_requests(),
            "--land branch cannot be used with --server, which reviews each item on its own branch",
            "Omit --land",
        ),
        (
            scope.seats_file.is_some() && (scope.prd.is_some() || limits.max_workers == 0),
            "--prd and --max-workers 0 cannot be used with a seats file, whose seats can claim any item",
            "Omit --seats-file: `gbfleet until` mints seats with that scope",
        ),
        (
            has_server && attempts.candidates > 1,
            "--candidates cannot be used with --server, which allows one seat per item",
            "Omit --candidates",
        ),
        (!has_server && limits.max_workers == 0, "--max-workers 0 requires --server", "Pass --max-workers 1 or more"),
        (
            options.merges_on_forge() && delivery.check_delay * 2 >= delivery.merge_wait,
            "--merge-wait must be more than twice --check-delay, or it expires before any merge",
            "Raise --merge-wait, or lower --check-delay",
        ),
        (
            options.merges_on_forge() && has_server && checks.no_review,
            "--merge cannot be used with --no-review on a server, whose items must be signed off before a merge",
            "Omit --no-review",
        ),
    ];
    if let Some((_, message, hint)) = rules.into_iter().find(|(is_violated, ..)| *is_violated) {
        return Err(Error::config(message, hint));
    }
    validate_budget_order(limits.tokens).map(|()| ValidatedOptions(options))
}

/// Rejects `--merge` if the forge or the server can never merge a pull request.
pub fn validate_forge(options: &RunOptions, services: &RemoteServices, server: Option<&GraphbanServer>) -> Result<()> {
    match (services.forge(), server) {
        _ if !options.merges_on_forge() => Ok(()),
        (Err(reason), _) => {
            Err(Error::config(format!("--merge requires a forge: {reason}"), "Configure one, or omit --merge"))
        }
        (_, Some(server)) if !server.supports_attestations() => Err(Error::config(
            "--merge requires attestations of the reviewed and tested commit, and this server does not support attestations",
            "Upgrade the server, or omit --merge",
        )),
        _ => Ok(()),
    }
}

/// The values of a `WaveConfig` that come from the repository, the ledger or the server instead of from flags.
pub(super) struct ResolvedValues<'a> {
    pub(super) wave_branch: &'a WaveBranch,
    pub(super) fleet: Fleet,
    pub(super) token_limits: Option<TokenLimits>,
    /// `None` if the wave mints its own seats.
    pub(super) seats: Option<SeatAllocation>,
    pub(super) has_verify_command: bool,
    pub(super) has_remote: bool,
    pub(super) is_planning: bool,
    /// A dry run neither pushes nor merges.
    pub(super) is_dry_run: bool,
}

impl ValidatedOptions {
    pub(super) fn get_landing_mode(&self) -> LandingMode {
        if self.uses_pull_requests() { LandingMode::PullRequest } else { LandingMode::Branch }
    }

    /// The configuration of a wave that starts at `now`.
    pub(super) fn build_wave_config(&self, values: ResolvedValues<'_>, now: Timestamp) -> WaveConfig {
        let RunOptions { location, mode, scope, delivery, attempts, limits, checks, .. } = &self.0;
        let (has_server, is_client_driven) = (location.server.is_some(), *mode == RunMode::Mcp);
        let needs_default_max_children = has_server && values.token_limits.is_none() && !is_client_driven;
        let merge_timeouts = MergeTimeouts {
            timeout: delivery.merge_wait.try_into().unwrap_or_default(),
            check_start_delay: delivery.check_delay.try_into().unwrap_or_default(),
        };
        WaveConfig {
            source: match (has_server, values.is_planning) {
                (true, _) => ItemSourceKind::Server { seats: values.seats, is_review_only: limits.max_workers == 0 },
                (false, true) => ItemSourceKind::Plan,
                (false, false) => ItemSourceKind::Backlog,
            },
            prd: scope.prd.clone(),
            unordered: scope.unordered,
            delivery: Delivery {
                mode: self.get_landing_mode(),
                pushes: (values.has_remote || delivery.merge) && !values.is_dry_run,
                auto_merge: (self.merges_on_forge() && !values.is_dry_run).then_some(merge_timeouts),
                base: values.wave_branch.base().to_owned(),
                branch: values.wave_branch.branch().to_owned(),
            },
            has_verify_command: values.has_verify_command,
            fix_base: checks.fix_base,
            review: if checks.no_review { ReviewPolicy::Skip } else { ReviewPolicy::Required },
            termination: if is_client_driven { Termination::OnClientDisconnect } else { Termination::WhenDrained },
            limits: WaveLimits {
                max_worker_count: limits.max_workers.max(1),
                tokens: values.token_limits,
                max_children: limits.max_children.or(needs_default_max_children.then_some(DEFAULT_SERVER_MAX_CHILDREN)),
                deadline: limits.deadline.map(|duration| now + duration),
                judge_timeout: checks.judge_timeout,
            },
            // An MCP client selects each job's provider, so stored provider health is ignored.
            fleet: if is_client_driven { Fleet { health: Default::default(), ..values.fleet } } else { values.fleet },
            waits_for_reset: limits.wait_for_reset,
            candidate_count: attempts.candidates,
            is_captain_enabled: attempts.captain,
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::*;
    use crate::{config::options::RunFlags, model::Variables};

    fn parse_options(flags: &str, variables: Variables) -> RunOptions {
        let command = RunFlags::augment_args(clap::Command::new("until").no_binary_name(true));
        let matches = command.try_get_matches_from(flags.split_whitespace()).unwrap();
        RunFlags::from_arg_matches(&matches).unwrap().into_options(RunMode::Until, variables)
    }

    #[test]
    fn each_invalid_combination_is_rejected_with_its_flag() {
        for (flags, expected_prefix) in [
            ("--ledger postgres://localhost/db --land pr", "--land pr cannot"),
            ("--ledger postgres://localhost/db --merge", "--merge cannot"),
            ("--ledger postgres://localhost/db --candidates 2", "--candidates cannot"),
            ("--round one", "--round requires"),
            ("--server http://localhost --land branch", "--land branch cannot"),
            ("--server http://localhost --seats-file seats --prd A", "--prd and --max-workers 0"),
            ("--server http://localhost --seats-file seats --max-workers 0", "--prd and --max-workers 0"),
            ("--server http://localhost --candidates 2", "--candidates cannot"),
            ("--server http://localhost --merge --no-review", "--merge cannot"),
            ("--max-workers 0", "--max-workers 0 requires"),
            ("--push --merge --merge-wait 40s", "--merge-wait must"),
            ("--budget 2k --hard-budget 1k", "--hard-budget"),
        ] {
            let error = validate_options(parse_options(flags, Variables::new())).unwrap_err();
            assert!(error.message.starts_with(expected_prefix), "{flags}: {error}");
        }
    }

    #[test]
    fn valid_combinations_are_accepted() {
        for flags in [
            "",
            "--ledger postgres://localhost/db --round one",
            "--server http://localhost --max-workers 0",
            "--merge --merge-wait 1s --no-review",
            "--push --merge --merge-wait 41s",
            "--budget 2k --hard-budget 0",
        ] {
            assert_eq!(validate_options(parse_options(flags, Variables::new())).err(), None, "{flags}");
        }
    }

    #[test]
    fn debug_output_of_options_omits_credentials() {
        let variables = Variables::from([("API_KEY".into(), "hunter2".into())]);
        let options = parse_options("--ledger postgres://user:hunter2@localhost/db", variables);
        assert!(!format!("{options:?}").contains("hunter2"));
    }
}
