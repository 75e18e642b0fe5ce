//! A queue of tasks in simulated time.

use std::collections::BTreeMap;

/// Orders tasks by due time in milliseconds, and then by insertion.
pub struct TaskQueue<T> {
    tasks: BTreeMap<(u64, u64), T>,
    insertion_count: u64,
}

impl<T> TaskQueue<T> {
    pub fn new() -> Self {
        Self { tasks: BTreeMap::new(), insertion_count: 0 }
    }

    pub fn push_task(&mut self, due_at: u64, task: T) {
        self.insertion_count += 1;
        self.tasks.insert((due_at, self.insertion_count), task);
    }

    /// Returns the earliest task with its due time.
    pub fn pop_task(&mut self) -> Option<(u64, T)> {
        self.tasks.pop_first().map(|((due_at, _), task)| (due_at, task))
    }

    pub fn has_task_due_by(&self, time: u64) -> bool {
        self.tasks.first_key_value().is_some_and(|((due_at, _), _)| *due_at <= time)
    }

    pub fn has_task(&self, predicate: impl Fn(&T) -> bool) -> bool {
        self.tasks.values().any(predicate)
    }

    pub fn remove_tasks(&mut self, predicate: impl Fn(&T) -> bool) {
        self.tasks.retain(|_, task| !predicate(task));
    }
}
