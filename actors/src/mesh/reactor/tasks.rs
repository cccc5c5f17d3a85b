//! An executor with no thread of its own: whichever thread holds its claim runs its tasks.

use std::{
    collections::{HashMap, VecDeque},
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Wake, Waker},
};

use futures::{FutureExt, future::BoxFuture};
use tokio::{sync::Notify, task::coop::unconstrained};

use super::lock;

/// A turn polls at most this many tasks. quinn bounds each poll of its own to tens of microseconds.
const POLLS_PER_TURN: usize = 8;

pub(super) struct Tasks {
    queue: Mutex<Queue>,
    /// This is notified whenever a task can go on and nobody holds the claim.
    attention: Arc<Notify>,
}

#[derive(Default)]
struct Queue {
    all: HashMap<u64, Arc<Task>>,
    ready: VecDeque<Arc<Task>>,
    last_id: u64,
    is_claimed: bool,
    is_closed: bool,
}

struct Task {
    id: u64,
    /// This is `None` once the task has ended.
    future: Mutex<Option<BoxFuture<'static, ()>>>,
    is_ready: AtomicBool,
    owner: Weak<Tasks>,
}

/// The right to run the tasks, which one thread holds at a time.
pub(super) struct Claim<'a>(&'a Tasks);

impl Tasks {
    pub fn new(attention: Arc<Notify>) -> Self {
        Self { queue: Mutex::default(), attention }
    }

    pub fn spawn(self: &Arc<Self>, future: impl Future<Output = ()> + Send + 'static) {
        // The thread that runs the task may be inside one of tokio's, whose budget is not this task's.
        let future = Mutex::new(Some(unconstrained(future).boxed()));
        let mut queue = lock(&self.queue);
        if queue.is_closed {
            return;
        }
        queue.last_id += 1;
        let id = queue.last_id;
        let is_ready = AtomicBool::new(false);
        let task = Arc::new(Task { id, future, is_ready, owner: Arc::downgrade(self) });
        queue.all.insert(id, Arc::clone(&task));
        drop(queue);
        task.wake();
    }

    pub fn try_claim(&self) -> Option<Claim<'_>> {
        let was_claimed = mem::replace(&mut lock(&self.queue).is_claimed, true);
        (!was_claimed).then(|| Claim(self))
    }

    /// Whether there have been tasks, and all have ended.
    pub fn have_ended(&self) -> bool {
        let queue = lock(&self.queue);
        queue.last_id > 0 && queue.all.is_empty()
    }

    /// Drops every task, and any that is spawned later.
    pub fn close(&self) {
        let mut queue = lock(&self.queue);
        queue.is_closed = true;
        let all = mem::take(&mut queue.all);
        // A future may wake others as it is dropped, which locks the queue.
        drop(queue);
        for task in all.into_values() {
            *lock(&task.future) = None;
        }
    }

    fn poll(&self, task: &Arc<Task>) {
        task.is_ready.swap(false, Ordering::AcqRel);
        let mut slot = lock(&task.future);
        let Some(future) = slot.as_mut() else { return };
        let waker = Waker::from(Arc::clone(task));
        let poll = || future.as_mut().poll(&mut Context::from_waker(&waker));
        // A panic ends its own task, and not the work of the thread that happened to run it.
        if catch_unwind(AssertUnwindSafe(poll)).is_ok_and(|poll| poll.is_pending()) {
            return;
        }
        *slot = None;
        let mut queue = lock(&self.queue);
        queue.all.remove(&task.id);
        if queue.all.is_empty() {
            self.attention.notify_one();
        }
    }
}

impl Claim<'_> {
    /// Polls the tasks that can go on, up to a bound, and says whether any is left.
    pub fn run_turn(&self) -> bool {
        for _ in 0..POLLS_PER_TURN {
            let Some(task) = lock(&self.0.queue).ready.pop_front() else { return false };
            self.0.poll(&task);
        }
        !lock(&self.0.queue).ready.is_empty()
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut queue = lock(&self.0.queue);
        queue.is_claimed = false;
        let is_work_left = !queue.ready.is_empty();
        drop(queue);
        if is_work_left {
            self.0.attention.notify_one();
        }
    }
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        if self.is_ready.swap(true, Ordering::AcqRel) {
            return;
        }
        let Some(owner) = self.owner.upgrade() else { return };
        let mut queue = lock(&owner.queue);
        queue.ready.push_back(self);
        let is_claimed = queue.is_claimed;
        drop(queue);
        if !is_claimed {
            owner.attention.notify_one();
        }
    }
}
