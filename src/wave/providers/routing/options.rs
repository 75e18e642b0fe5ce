//! Lists the options that flags, rules and the matrix name for a job, in that order.

use std::{cmp::Reverse, collections::BTreeMap};

use super::resolver::{DEFAULT_SOURCE, RouteOption, RouteResolver};
use crate::model::{
    MatrixRow, Provider, ProviderAccount, ProviderSelection, RankedChoice, RouteTarget, Step, Tier, format_account_key,
    from_wire_name,
};

/// A rule's name and its targets.
type RoutingRule<'a> = (&'static str, &'a [RouteTarget]);

fn build_target(provider: &Provider) -> RouteTarget {
    RouteTarget { provider: provider.name.clone(), ..RouteTarget::default() }
}

/// The first rule that names the provider only with accounts restricts it to those, whichever rule adds the option.
fn is_account_allowed<'a>(selection: &ProviderSelection, mut rules: impl Iterator<Item = &'a RoutingRule<'a>>) -> bool {
    let is_allowed = rules.find_map(|(_, targets)| {
        let named = targets.iter().filter(|target| target.provider == selection.provider);
        let pinned_accounts: Vec<&String> = named.map(|target| target.account.as_ref()).collect::<Option<_>>()?;
        (!pinned_accounts.is_empty())
            .then(|| selection.account.as_ref().is_some_and(|account| pinned_accounts.contains(&account)))
    });
    is_allowed.unwrap_or(true)
}

impl<'a> RouteResolver<'a> {
    pub(super) fn list_options(&self) -> Vec<RouteOption<'a>> {
        let Self { fleet, request, .. } = self;
        let (routing, tier) = (&fleet.routing, self.get_tier());
        let expand_rule = |&(source, targets): &RoutingRule<'a>| -> Vec<RouteOption<'a>> {
            targets.iter().flat_map(|target| self.expand_target(source, target, None)).collect()
        };
        let build_rule = |source, targets: Option<&'a Vec<RouteTarget>>| targets.map(|targets| (source, &targets[..]));
        if request.step == Step::Review {
            let judges = build_rule("routing.judges", routing.steps.get(&Step::Review));
            return judges.as_ref().map_or_else(|| self.list_judges_by_strength(), expand_rule);
        }
        let by_flag = fleet.flagged_tiers.get(&tier).map(|target| ("--tier", std::slice::from_ref(target)));
        let by_step =
            routing.steps.get(&request.step).or(routing.steps.get(&Step::Build).filter(|_| request.step.is_editing()));
        let by_kind =
            build_rule("routing.kinds", routing.kinds.get(&request.kind).filter(|_| request.step.is_editing()));
        let by_tier = build_rule("routing.tiers", routing.tiers.get(&tier));
        let file_rules = match by_step {
            Some(_) => [build_rule("routing.steps", by_step), None],
            // For `Frontier`, the tier's rule precedes the kind's rule, which would otherwise undo an escalation.
            None if tier == Tier::Frontier => [by_tier, by_kind],
            None => [by_kind, by_tier],
        };
        // `--adapter` names the builder, so it does not override another step that the file pins.
        let is_pinned = by_step.is_some() && (fleet.flagged_provider.is_none() || !request.step.is_editing());
        let applicable = file_rules.iter().flatten().filter(|_| is_pinned || fleet.flagged_provider.is_none());
        let mut options: Vec<RouteOption<'a>> = by_flag.iter().chain(applicable).flat_map(expand_rule).collect();
        if !is_pinned {
            options.extend(self.list_fallback_options());
        }
        let rules = || by_flag.iter().chain(file_rules.iter().flatten());
        options.retain(|option| is_account_allowed(&option.choice.selection, rules()));
        options
    }

    fn list_fallback_options(&self) -> Vec<RouteOption<'a>> {
        let mut defaults = self.list_default_providers();
        let mut options = self.list_matrix_options(&defaults);
        if !self.request.step.is_editing() {
            defaults.sort_by_key(|provider| Reverse(provider.strength));
        }
        let source = if self.fleet.flagged_provider.is_some() { "flag" } else { DEFAULT_SOURCE };
        options.extend(
            defaults.into_iter().flat_map(|provider| self.expand_target(source, &build_target(provider), None)),
        );
        options
    }

    fn list_default_providers(&self) -> Vec<&'a Provider> {
        let is_default = |provider: &&Provider| match &self.fleet.flagged_provider {
            Some(name) => provider.name == *name,
            None => provider.is_default,
        };
        self.fleet.providers.iter().filter(is_default).collect()
    }

    fn list_judges_by_strength(&self) -> Vec<RouteOption<'a>> {
        let mut judges: Vec<&Provider> = self.fleet.providers.iter().collect();
        judges.sort_by_key(|judge| {
            (self.request.author_vendor.as_ref() == Some(&judge.model_vendor), Reverse(judge.strength), !judge.is_api)
        });
        judges.into_iter().flat_map(|judge| self.expand_target("strength", &build_target(judge), None)).collect()
    }

    /// The built-in matrix applies only if a tier is requested and the user has named no model.
    fn list_matrix_options(&self, defaults: &[&'a Provider]) -> Vec<RouteOption<'a>> {
        let matrix = &self.fleet.matrix;
        let has_models =
            defaults.iter().any(|provider| provider.is_enabled && provider.get_tier_model(self.get_tier()).is_some());
        if !matrix.is_user_supplied && (has_models || !(matrix.always_applies || self.find_requested_tier().is_some()))
        {
            return Vec::new();
        }
        // Without a default provider, the matrix may choose any.
        let providers = if defaults.is_empty() { self.fleet.providers.iter().collect() } else { defaults.to_vec() };
        let rows = self.list_matrix_rows();
        let pairs = rows.into_iter().flat_map(|row| providers.iter().map(move |provider| (row, provider)));
        let options = pairs.filter(|(row, provider)| provider.adapter == row.harness).flat_map(|(row, provider)| {
            self.expand_target("matrix", &RouteTarget { model: row.model.clone(), ..build_target(provider) }, Some(row))
        });
        options.collect()
    }

    /// One option for each account of `target`, in rotation order, with warned accounts last.
    fn expand_target(&self, source: &str, target: &RouteTarget, row: Option<&'a MatrixRow>) -> Vec<RouteOption<'a>> {
        let (provider, tier) = (self.fleet.find_provider(&target.provider), self.get_tier());
        let model = match target.model.as_deref().map(|model| (model, from_wire_name::<Tier>(model))) {
            Some((model, None)) => Some(model.to_owned()),
            named => provider
                .and_then(|provider| provider.get_tier_model(named.and_then(|(_, tier)| tier).unwrap_or(tier)))
                .cloned(),
        };
        let describe_warning = |account: Option<&str>| {
            let name = format_account_key(&target.provider, account);
            self.status.get_health(&name, self.now).map(|health| format!("{name} {}", health.describe_state(&name)))
        };
        let mut accounts: Vec<&ProviderAccount> =
            provider.into_iter().flat_map(|provider| &provider.accounts).collect();
        accounts.retain(|account| target.account.is_none() || account.account == target.account);
        let rotation =
            self.status.assigned_job_counts.get(&target.provider).filter(|_| self.fleet.routing.rotates_accounts);
        let rotation = rotation.and_then(|rotation| rotation.checked_rem(accounts.len())).unwrap_or(0);
        accounts.rotate_left(rotation);
        let note = accounts.first().and_then(|first| describe_warning(first.account.as_deref()));
        accounts.sort_by_key(|account| describe_warning(account.account.as_deref()).is_some());
        let build_option = |account: Option<&'a ProviderAccount>| {
            let selection = ProviderSelection {
                provider: target.provider.clone(),
                account: account.map_or(&target.account, |account| &account.account).clone(),
                fingerprint: account.and_then(|account| account.fingerprint.clone()),
                model: model.clone(),
                vendor: provider.map(|provider| provider.model_vendor.clone()).unwrap_or_default(),
                tier,
                subscription: account.is_some_and(|account| account.is_subscription),
            };
            let choice = RankedChoice {
                selection,
                source: source.into(),
                score: None,
                axes: BTreeMap::new(),
                note: note.clone(),
            };
            RouteOption { choice, provider, account, row }
        };
        if accounts.is_empty() {
            vec![build_option(None)]
        } else {
            accounts.into_iter().map(Some).map(build_option).collect()
        }
    }
}
