//! Each commit to the ledger charges an item the attempts and tokens that its agents used.

use gbfleet::{
    model::{ItemRecord, JobExit, JobId, JournalEntry, LedgerWrite},
    wave::MAX_ATTEMPTS,
};

use crate::{fixtures::parse_item_index, simulator::Simulator};

/// An inclusive range, for a count in which the design leaves the core a choice.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bounds {
    pub min: u64,
    pub max: u64,
}

impl Bounds {
    fn add_bounds(&mut self, other: Self) {
        (self.min, self.max) = (self.min + other.min, self.max + other.max);
    }

    fn contains_count(self, count: u64) -> bool {
        (self.min..=self.max).contains(&count)
    }
}

/// Applies `writes` as one transaction.
pub fn commit_and_check_charges(world: &mut Simulator, writes: &[LedgerWrite]) {
    let mut changed_items = Vec::new();
    for write in writes {
        world.ledger.apply_write(write);
        match write {
            LedgerWrite::SaveItem { key, .. } => changed_items.push(parse_item_index(key)),
            LedgerWrite::Append(JournalEntry::JobEnded { job, exit, .. }) => {
                changed_items.extend(record_charges(world, *job, exit.as_ref()))
            }
            LedgerWrite::Append(_) => {}
        }
    }
    for item in changed_items {
        let (ItemRecord { attempts, tokens, .. }, facts) = (world.get_record(item), &world.facts[item]);
        assert!(attempts <= MAX_ATTEMPTS, "I{item} has had {attempts} attempts");
        assert!(
            facts.attempts.contains_count(attempts.into()),
            "I{item} is charged {attempts} attempts, expected {:?}",
            facts.attempts
        );
        assert!(facts.tokens.contains_count(tokens), "I{item} is charged {tokens} tokens, expected {:?}", facts.tokens);
    }
}

/// Removes the agent of `job`, if it started, and returns its item.
fn record_charges(world: &mut Simulator, job: JobId, exit: Option<&JobExit>) -> Option<usize> {
    let agent = world.agents.remove(&job);
    let actual_usage = agent.as_ref().and_then(|agent| agent.usage);
    assert_eq!(exit.and_then(|exit| exit.usage), actual_usage, "the journal has the wrong usage for {job:?}");
    let agent = agent?;
    let (item, facts) = (agent.item, &mut world.facts[agent.item]);
    facts.attempts.add_bounds(agent.get_attempt_bounds());
    if agent.grants_retry() {
        facts.attempts = Bounds::default();
    }
    facts.tokens.add_bounds(agent.get_token_bounds());
    world.quarantined_slots.extend(agent.is_unsaved.then_some(agent));
    Some(item)
}
