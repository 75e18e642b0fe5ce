//! What a seed determines: the backlog, the configuration of every machine, the durations and the fault rates.

use std::{fmt, sync::Arc};

use gbfleet::{
    model::Item,
    wave::{TokenLimits, WaveConfig},
};

use crate::{
    fixtures::{create_default_config, create_item, to_review_policy},
    rng::Rng,
};

/// The cost of every item in each clone's history.
pub const TYPICAL_ITEM_COST: u64 = 1000;
/// Each `touches` pattern with a bit mask of the files that it matches.
const PATTERNS: [(&str, u32); 6] =
    [("src/a", 0b1), ("src/b", 0b10), ("src/c", 0b100), ("docs/a", 0b1000), ("README", 0b1_0000), ("src/*", 0b111)];

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Kill,
    KillAndRestart,
    Freeze,
    Interrupt,
    LedgerOutage,
    RemoteOutage,
    Pause,
    ItemCommand,
    BacklogEdit,
}

const ALL_FAULTS: [Fault; 9] = {
    use Fault::*;
    [Kill, KillAndRestart, Freeze, Interrupt, LedgerOutage, RemoteOutage, Pause, ItemCommand, BacklogEdit]
};

/// Probabilities in thousandths.
#[derive(Debug, Default)]
pub struct ClusterFaultRates {
    /// An agent, a check or a merge fails.
    pub failure: u64,
    /// A request takes effect, and its reply is lost.
    pub reply_loss: u64,
    /// A fault strikes at a call of `maybe_inject_fault`.
    pub fault_point: u64,
}

pub struct ClusterScenario {
    pub items: Vec<Arc<Item>>,
    pub prerequisites: Vec<Vec<usize>>,
    file_masks: Vec<u32>,
    /// The remaining items are added later, to one machine's backlog at a time.
    pub initial_item_count: usize,
    /// A user must approve its change before that is pushed.
    pub sensitive_item: Option<usize>,
    pub config: WaveConfig,
    pub machine_count: usize,
    pub round: Option<String>,
    pub lease_ms: u64,
    pub max_job_ms: u64,
    pub max_latency_ms: u64,
    pub fault_rates: ClusterFaultRates,
    /// A subset, since one kind of fault can mask another.
    pub enabled_faults: Vec<Fault>,
}

impl ClusterScenario {
    pub fn new(rng: &mut Rng) -> Self {
        let item_count = 2 + rng.draw_index(6);
        let (prerequisite_rate, touches_rate) = (rng.choose_from(&[0, 150, 400]), rng.choose_from(&[300, 1000]));
        let (mut items, mut prerequisites, mut file_masks) = (Vec::new(), Vec::new(), Vec::new());
        for index in 0..item_count {
            let after: Vec<usize> = (0..index).filter(|_| rng.draw_bool(prerequisite_rate)).collect();
            let touches = rng.draw_bool(touches_rate).then(|| rng.choose_from(&PATTERNS));
            items.push(Arc::new(Item {
                after: after.iter().map(|&other| create_item(other).id).collect(),
                touches: touches.iter().map(|(pattern, _)| (*pattern).into()).collect(),
                priority: rng.choose_from(&[1, 2, 2]),
                ..create_item(index)
            }));
            file_masks.push(touches.map_or(0, |(_, mask)| mask));
            prerequisites.push(after);
        }
        let soft = TYPICAL_ITEM_COST * rng.draw_range(2, 16) / 2;
        let mut config = create_default_config();
        config.delivery.pushes = true;
        config.limits.max_worker_count = rng.choose_from(&[1, 1, 2, 3]);
        config.limits.tokens = rng.draw_bool(350).then(|| TokenLimits { soft, hard: soft * rng.draw_range(1, 2) });
        config.has_verify_command = rng.draw_bool(700);
        config.review = to_review_policy(rng.draw_bool(700));
        Self {
            items,
            prerequisites,
            file_masks,
            initial_item_count: item_count - rng.choose_from(&[0, 0, 1, 2]),
            sensitive_item: rng.draw_bool(150).then(|| rng.draw_index(item_count)),
            config,
            machine_count: 2 + rng.draw_index(3),
            round: rng.draw_bool(300).then(|| "named".into()),
            lease_ms: rng.choose_from(&[3000, 8000]),
            max_job_ms: rng.choose_from(&[30, 600, 4000]),
            max_latency_ms: rng.choose_from(&[2, 20, 120]),
            fault_rates: ClusterFaultRates {
                failure: rng.choose_from(&[0, 150, 500]),
                reply_loss: rng.choose_from(&[0, 0, 100]),
                fault_point: rng.choose_from(&[0, 30, 200]),
            },
            enabled_faults: ALL_FAULTS.into_iter().filter(|_| rng.draw_bool(400)).collect(),
        }
    }

    pub fn has_overlap(&self, item: usize, other: usize) -> bool {
        item != other && self.file_masks[item] & self.file_masks[other] != 0
    }
}

impl fmt::Display for ClusterScenario {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (item, after) in self.items.iter().zip(&self.prerequisites) {
            writeln!(formatter, "{}: after {after:?}, {:?}", item.id, item.touches)?;
        }
        let Self {
            initial_item_count, sensitive_item, machine_count, round, lease_ms, max_job_ms, max_latency_ms, ..
        } = self;
        let WaveConfig { limits, has_verify_command: verify, review, .. } = &self.config;
        writeln!(
            formatter,
            "{initial_item_count} initial items, sensitive {sensitive_item:?}, {machine_count} machines"
        )?;
        writeln!(formatter, "round {round:?}, {limits:?}, verify {verify}, review {review:?}")?;
        write!(formatter, "lease {lease_ms} ms, jobs up to {max_job_ms} ms, latency up to {max_latency_ms} ms")
    }
}
