//! A deterministic async executor on a simulated clock. A supervisor can be killed or frozen at any `await`.

use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use gbfleet::cluster::Clock;

use super::world::ClusterWorld;
use crate::task_queue::TaskQueue;

/// A wave that takes longer counts as not terminating.
const MAX_DURATION_MS: u64 = 1_000_000;

struct SimulatedTask {
    /// The run with which it is killed and frozen.
    owner: Option<usize>,
    future: Pin<Box<dyn Future<Output = ()>>>,
}

pub struct ClusterSimulator {
    world: RefCell<ClusterWorld>,
    tasks: RefCell<TaskQueue<SimulatedTask>>,
    /// Set by the task that is being polled. There are no wakers, so a task may wait only by sleeping.
    requested_sleep_ms: Cell<Option<u64>>,
}

impl ClusterSimulator {
    pub fn new(world: ClusterWorld) -> Rc<Self> {
        Rc::new(Self { world: world.into(), tasks: TaskQueue::new().into(), requested_sleep_ms: Cell::new(None) })
    }

    pub fn with_world<T>(&self, action: impl FnOnce(&mut ClusterWorld) -> T) -> T {
        action(&mut self.world.borrow_mut())
    }

    pub fn get_time(&self) -> u64 {
        self.world.borrow().now
    }

    pub fn spawn_task(&self, owner: Option<usize>, future: impl Future<Output = ()> + 'static) {
        self.tasks.borrow_mut().push_task(self.get_time(), SimulatedTask { owner, future: Box::pin(future) });
    }

    pub async fn sleep_ms(&self, duration: u64) {
        self.requested_sleep_ms.set(Some(duration));
        let mut has_slept = false;
        poll_fn(|_| if std::mem::replace(&mut has_slept, true) { Poll::Ready(()) } else { Poll::Pending }).await
    }

    /// Runs until no task is left.
    pub fn run_tasks(&self) {
        let deadline = self.get_time() + MAX_DURATION_MS;
        let pop_task = || self.tasks.borrow_mut().pop_task();
        while let Some((now, mut task)) = pop_task() {
            let get_status =
                |run: usize| self.with_world(|world| (world.runs[run].has_exited, world.get_machine(run).frozen_until));
            match task.owner.map_or((false, 0), get_status) {
                (true, _) => {}
                (false, frozen_until) if frozen_until > now => self.tasks.borrow_mut().push_task(frozen_until, task),
                (false, _) => {
                    assert!(now < deadline, "run {:?} does not end within {MAX_DURATION_MS} ms", task.owner);
                    self.with_world(|world| world.now = now);
                    if task.future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
                        let duration = self.requested_sleep_ms.take().expect("a pending task is sleeping");
                        self.tasks.borrow_mut().push_task(now + duration, task);
                    }
                }
            }
        }
    }
}

/// One supervisor's handle on the simulator.
#[derive(Clone)]
pub struct SupervisorProcess {
    pub simulator: Rc<ClusterSimulator>,
    pub run: usize,
}

impl SupervisorProcess {
    pub fn with_world<T>(&self, action: impl FnOnce(&mut ClusterWorld) -> T) -> T {
        self.simulator.with_world(action)
    }

    pub fn get_time(&self) -> u64 {
        self.simulator.get_time()
    }

    pub fn spawn_task<F: Future<Output = ()> + 'static>(&self, task: impl FnOnce(Self) -> F) {
        self.simulator.spawn_task(Some(self.run), task(self.clone()));
    }

    pub async fn sleep_ms(&self, duration: u64) {
        self.simulator.sleep_ms(duration).await
    }

    /// Sleeps for the duration of one network message.
    pub async fn simulate_latency(&self) {
        self.sleep_ms(self.with_world(|world| world.rng.draw_range(1, world.scenario.max_latency_ms))).await
    }
}

impl Clock for SupervisorProcess {
    fn get_uptime(&self) -> Duration {
        Duration::from_millis(self.get_time())
    }

    fn sleep_for(&self, duration: Duration) -> impl Future<Output = ()> {
        self.sleep_ms(duration.as_millis() as u64)
    }
}
