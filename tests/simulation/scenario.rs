//! What a seed determines before the first wave: the backlog, the configuration and the fault rates.

use std::{fmt, sync::Arc};

use gbfleet::{
    model::{BacklogStatus, Item, Prd, Reach},
    wave::{ItemSourceKind, LandingMode, TokenLimits, WaveConfig},
};

use crate::{
    fixtures::{create_default_config, create_item, generate_fleet, to_review_policy},
    rng::Rng,
};

/// Each `touches` pattern with a bit mask of the files that it matches, so that overlap needs no glob matching.
const PATTERNS: [(&str, u32); 10] = [
    ("src/a.rs", 0b0000_0001),
    ("src/b.rs", 0b0000_0010),
    ("src/c.rs", 0b0000_0100),
    ("src/ui/page.css", 0b0000_1000),
    ("docs/a.md", 0b0010_0000),
    ("README.md", 0b1000_0000),
    ("src/*.rs", 0b0000_0111),
    ("src", 0b0001_1111),
    ("docs/*.md", 0b0110_0000),
    ("**/*.md", 0b1111_0000),
];

/// Probabilities in thousandths. Each is zero for some seeds, since one kind of fault can mask another.
#[derive(Clone, Copy, Debug, Default)]
pub struct FaultRates {
    pub agent: u64,
    pub judge: u64,
    pub vendor: u64,
    pub merge: u64,
    pub machine: u64,
    pub user: u64,
    pub crash: u64,
}

impl FaultRates {
    pub fn new(rng: &mut Rng) -> Self {
        Self {
            agent: rng.choose_from(&[0, 150, 600]),
            judge: rng.choose_from(&[0, 200, 600]),
            vendor: rng.choose_from(&[0, 0, 60, 400, 900]),
            merge: rng.choose_from(&[0, 100, 300]),
            machine: rng.choose_from(&[0, 0, 20, 80]),
            user: rng.choose_from(&[0, 200, 700]),
            crash: rng.choose_from(&[0, 3, 12, 40]),
        }
    }
}

pub struct Scenario {
    pub items: Vec<Arc<Item>>,
    pub prerequisites: Vec<Vec<usize>>,
    file_masks: Vec<u32>,
    pub config: WaveConfig,
    /// The maximum duration of each wave.
    pub deadline_ms: Option<u64>,
    /// An agent reports its progress after each turn.
    pub max_turn_ms: u64,
    pub max_turn_tokens: u64,
    pub cost_history: Vec<u64>,
}

impl Scenario {
    pub fn new(rng: &mut Rng) -> Self {
        use LandingMode::{Branch, PullRequest};
        let (mode, uses_server) = rng.choose_from(&[(Branch, false), (PullRequest, false), (PullRequest, true)]);
        let max_turn_ms = rng.choose_from(&[40, 2_000, 30_000]);
        let max_turn_tokens = rng.choose_from(&[20_000, 300_000]);
        let soft = max_turn_tokens * rng.draw_range(1, 40);
        let mut config = create_default_config();
        if uses_server {
            config.source = ItemSourceKind::Server { seats: None, is_review_only: false };
        }
        config.delivery.mode = mode;
        config.delivery.pushes = mode == PullRequest || rng.draw_bool(300);
        config.prd = (!uses_server && rng.draw_bool(150)).then(|| "P".into());
        config.unordered = rng.draw_bool(200);
        config.limits.max_worker_count = rng.choose_from(&[1, 2, 2, 3, 4, 8]);
        config.limits.tokens = rng.draw_bool(450).then(|| TokenLimits { soft, hard: soft * rng.draw_range(1, 2) });
        config.limits.max_children = rng.draw_bool(200).then(|| 1 + rng.draw_index(6));
        config.has_verify_command = rng.draw_bool(750);
        config.review = to_review_policy(rng.draw_bool(750));
        config.fix_base = rng.draw_bool(100);
        config.fleet = generate_fleet(rng);
        config.waits_for_reset = rng.draw_bool(300);
        config.is_captain_enabled = rng.draw_bool(300);
        let mut scenario = Self {
            items: Vec::new(),
            prerequisites: Vec::new(),
            file_masks: Vec::new(),
            config,
            deadline_ms: rng.draw_bool(150).then(|| max_turn_ms * rng.draw_range(1, 30)),
            max_turn_ms,
            max_turn_tokens,
            cost_history: (0..rng.choose_from(&[0, 1, 25])).map(|_| rng.draw_range(1, max_turn_tokens * 4)).collect(),
        };
        scenario.generate_backlog(rng);
        scenario
    }

    fn generate_backlog(&mut self, rng: &mut Rng) {
        let (item_count, uses_server) = (1 + rng.draw_index(9), self.config.uses_server());
        let prerequisite_rate = rng.choose_from(&[0, 150, 400]);
        let touches_rate = rng.choose_from(&[200, 700, 1000]);
        let depth_jitter = rng.choose_from(&[1, 5]);
        // Prerequisites have a smaller depth, so there is no cycle, although some come later in the file.
        let depths: Vec<usize> = (0..item_count).map(|index| index + rng.draw_index(depth_jitter)).collect();
        let prd = Arc::new(Prd { id: "P".into(), title: "P".into(), text: String::new(), parent: None });
        for index in 0..item_count {
            let prerequisites: Vec<usize> = (0..item_count)
                .filter(|&other| depths[other] < depths[index] && rng.draw_bool(prerequisite_rate))
                .collect();
            let pattern_count = if rng.draw_bool(touches_rate) { 1 + rng.draw_index(2) } else { 0 };
            let touches: Vec<(&str, u32)> = (0..pattern_count).map(|_| rng.choose_from(&PATTERNS)).collect();
            let status = match !uses_server && rng.draw_bool(80) {
                true => rng.choose_from(&[BacklogStatus::Done, BacklogStatus::Skipped('-')]),
                false => BacklogStatus::Open,
            };
            self.items.push(Arc::new(Item {
                status,
                prd: rng.draw_bool(800).then(|| Arc::clone(&prd)),
                after: prerequisites.iter().map(|&other| create_item(other).id).collect(),
                touches: touches.iter().map(|(pattern, _)| (*pattern).into()).collect(),
                waits_for_earlier_items: !uses_server && prerequisites.is_empty() && touches.is_empty(),
                priority: rng.choose_from(&[0, 1, 2, 2, 2, 3]),
                reach: if rng.draw_bool(40) { Reach::Deploy } else { Reach::Repo },
                ..create_item(index)
            }));
            self.file_masks.push(touches.iter().fold(0, |union, (_, mask)| union | mask));
            self.prerequisites.push(prerequisites);
        }
    }

    pub fn remove_limits(&mut self) {
        (self.config.limits.tokens, self.config.limits.max_children, self.deadline_ms) = (None, None, None);
    }

    pub fn list_indices(&self) -> std::ops::Range<usize> {
        0..self.items.len()
    }

    pub fn find_overlapping_items(&self, item: usize) -> impl Iterator<Item = usize> {
        self.list_indices().filter(move |&other| other != item && self.file_masks[other] & self.file_masks[item] != 0)
    }

    /// Whether `item` is open and belongs to the selected PRD.
    pub fn is_in_scope(&self, item: usize) -> bool {
        self.items[item].status == BacklogStatus::Open && (self.config.prd.is_none() || self.items[item].prd.is_some())
    }

    pub fn is_for_agents(&self, item: usize) -> bool {
        self.is_in_scope(item) && self.items[item].reach == Reach::Repo
    }

    /// The smallest index of `item` and its transitive dependants.
    fn get_effective_index(&self, item: usize) -> usize {
        let is_dependant = |&other: &usize| self.is_in_scope(other) && self.prerequisites[other].contains(&item);
        self.list_indices().filter(is_dependant).map(|other| self.get_effective_index(other)).fold(item, usize::min)
    }

    /// Lists the items that must land before `item` starts. `includes_ties` adds those with the same effective index,
    /// among which any order is valid.
    pub fn list_predecessors(&self, item: usize, includes_ties: bool) -> Vec<usize> {
        if !self.items[item].waits_for_earlier_items || self.config.unordered {
            return self.prerequisites[item].clone();
        }
        let end = self.get_effective_index(item) + usize::from(includes_ties);
        let is_earlier =
            |&other: &usize| other != item && self.is_in_scope(other) && self.get_effective_index(other) < end;
        self.list_indices().filter(is_earlier).filter(|&other| !self.has_prerequisite(other, item)).collect()
    }

    /// Whether `item` transitively depends on `target`.
    fn has_prerequisite(&self, item: usize, target: usize) -> bool {
        let reaches_target =
            |&other: &usize| other == target || (self.is_in_scope(other) && self.has_prerequisite(other, target));
        self.prerequisites[item].iter().any(reaches_target)
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, item) in self.items.iter().enumerate() {
            let Item { id, touches, priority, reach, status, .. } = &**item;
            let (after, is_in_scope) = (&self.prerequisites[index], self.is_in_scope(index));
            writeln!(
                formatter,
                "{id}: {status:?}, {reach:?}, in scope {is_in_scope}, priority {priority}, after {after:?}, {touches:?}"
            )?;
        }
        write!(formatter, "{:?}", self.config)
    }
}
