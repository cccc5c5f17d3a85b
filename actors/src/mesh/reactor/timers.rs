//! The deadlines of a reactor's tasks. Whichever thread runs the tasks fires them, so moving one, as
//! QUIC does for every packet, wakes nobody.

use std::{
    collections::BTreeMap,
    fmt,
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    task::{Context, Poll, Waker},
    time::Instant,
};

use quinn::AsyncTimer;
use tokio::sync::Notify;

use super::lock;

pub(super) struct Timers {
    schedule: Mutex<Schedule>,
    last_id: AtomicU64,
    /// This is notified of a deadline that comes before the alarm.
    attention: Arc<Notify>,
}

#[derive(Default)]
struct Schedule {
    /// The key is a timer's deadline and its id.
    waiting: BTreeMap<(Instant, u64), Waker>,
    /// When the mesh's thread will next fire timers, if it sleeps until then.
    alarm: Option<Instant>,
}

/// A future that is ready from its deadline on.
pub(in crate::mesh) struct Timer {
    timers: Arc<Timers>,
    id: u64,
    deadline: Instant,
}

impl Timers {
    pub fn new(attention: Arc<Notify>) -> Self {
        Self { schedule: Mutex::default(), last_id: AtomicU64::new(0), attention }
    }

    /// Wakes the tasks whose deadlines have come.
    pub fn fire(&self, now: Instant) {
        let mut schedule = lock(&self.schedule);
        while let Some(first) = schedule.waiting.first_entry().filter(|first| first.key().0 <= now)
        {
            first.remove().wake();
        }
    }

    /// Sets the alarm to the first deadline, or to `latest` if that is earlier, and returns it.
    pub fn set_alarm(&self, latest: Instant) -> Instant {
        let mut schedule = lock(&self.schedule);
        let first = schedule.waiting.keys().next().map_or(latest, |&(deadline, _)| deadline);
        *schedule.alarm.insert(first.min(latest))
    }

    pub fn clear_alarm(&self) {
        lock(&self.schedule).alarm = None;
    }
}

impl Timer {
    pub(super) fn new(timers: Arc<Timers>, deadline: Instant) -> Self {
        let id = timers.last_id.fetch_add(1, Ordering::Relaxed);
        Self { timers, id, deadline }
    }

    fn cancel(&self) {
        lock(&self.timers.schedule).waiting.remove(&(self.deadline, self.id));
    }
}

impl Future for Timer {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if Instant::now() >= self.deadline {
            return Poll::Ready(());
        }
        let mut schedule = lock(&self.timers.schedule);
        schedule.waiting.insert((self.deadline, self.id), cx.waker().clone());
        let is_before_alarm = schedule.alarm.take_if(|alarm| self.deadline < *alarm).is_some();
        drop(schedule);
        if is_before_alarm {
            self.timers.attention.notify_one();
        }
        Poll::Pending
    }
}

impl AsyncTimer for Timer {
    fn reset(mut self: Pin<&mut Self>, deadline: Instant) {
        self.cancel();
        self.deadline = deadline;
    }

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        Future::poll(self, cx)
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl fmt::Debug for Timer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Timer").field(&self.deadline).finish()
    }
}
