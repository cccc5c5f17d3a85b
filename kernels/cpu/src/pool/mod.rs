//! The pool of compute threads, of which the calling thread is one.
//!
//! A job is a number of work items. Each thread starts on its own range of them, so that it reads
//! weights in one stream, and then steals from the other threads' ranges. The caller waits only for
//! items in progress, so a thread that is slow, asleep or descheduled leaves its share to the rest.

#![expect(
    unsafe_code,
    reason = "threads borrow the caller's closure, and write parts of one slice"
)]

mod grid;
#[cfg(windows)]
mod throttling;

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, io, mem, ptr};

pub use grid::{Bands, Grid, Tile};

/// A waiting thread spins through the gaps within a step, offers its core to others through the gap
/// between two steps, and then sleeps.
const SPIN: Duration = Duration::from_micros(30);
const YIELD: Duration = Duration::from_micros(500);

/// A thread takes at most one part in this many of what is left of a range at once.
const SHARES: usize = 4;

/// The gate is one atomic word. From its low bits up, it holds the number of helpers inside the
/// job, whether more may enter, and the job's number.
const INSIDE: u64 = OPEN - 1;
const OPEN: u64 = 1 << 24;
const NEXT_JOB: u64 = OPEN << 1;

/// The right to do one item of a job. A job gives out each index once.
pub struct Item(usize);

struct Job<'a, S> {
    items: usize,
    work: &'a (dyn Fn(&mut Item, &mut S) + Sync),
}

/// A pool of threads, each of which owns scratch space of type `S`.
pub struct Pool<S> {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
    scratch: S,
}

#[derive(Default)]
#[repr(align(128))]
struct Shared {
    gate: AtomicU64,
    job: AtomicPtr<()>,
    has_panicked: AtomicBool,
    is_shut_down: AtomicBool,
    cursors: Box<[Cursor]>,
    reprieves: Reprieves,
}

/// The number of times that the helpers have been asked to stay awake. It has its own cache line,
/// since they spin on the gate's.
#[derive(Default)]
#[repr(align(128))]
struct Reprieves(AtomicUsize);

/// The number of items that have been taken from one thread's range.
#[derive(Default)]
#[repr(align(128))]
struct Cursor(AtomicUsize);

impl<S: Default> Pool<S> {
    pub fn new(threads: usize) -> io::Result<Self> {
        let cursors = (0..threads).map(|_| Cursor::default()).collect();
        let shared = Arc::new(Shared { cursors, ..Shared::default() });
        let mut pool = Self { shared, helpers: Vec::new(), scratch: S::default() };
        for index in 1..threads {
            let shared = pool.shared.clone();
            let help: fn(&Shared, usize) = Shared::help::<S>;
            let builder = thread::Builder::new().name(format!("compute-{index}"));
            pool.helpers.push(builder.spawn(move || help(&shared, index))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.helpers.len() + 1
    }

    /// Puts off the helpers' sleep once more. They go on offering their cores to other threads.
    pub fn keep_awake(&self) {
        self.shared.reprieves.0.fetch_add(1, Relaxed);
    }

    /// Calls `work` once for each of `items` work items, and returns when all are done.
    pub fn run(&mut self, items: usize, work: &(dyn Fn(&mut Item, &mut S) + Sync)) {
        #[cfg(windows)]
        throttling::turn_off();
        if items <= 1 || self.helpers.is_empty() {
            for index in 0..items {
                work(&mut Item(index), &mut self.scratch);
            }
            return;
        }
        let shared = &*self.shared;
        let job = Job { items, work };
        for cursor in &shared.cursors {
            cursor.0.store(0, Relaxed);
        }
        shared.job.store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        shared.gate.fetch_add(NEXT_JOB + OPEN, Release);
        for helper in self.helpers.iter().take(items - 1) {
            helper.thread().unpark();
        }
        shared.work(&job, 0, &mut self.scratch);
        shared.gate.fetch_and(!OPEN, Relaxed);
        wait(|| shared.gate.load(Acquire) & INSIDE == 0, thread::yield_now);
        assert!(!shared.has_panicked.swap(false, Relaxed), "a kernel panicked");
    }
}

impl<S> Drop for Pool<S> {
    fn drop(&mut self) {
        self.shared.is_shut_down.store(true, Release);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            helper.join().ok();
        }
    }
}

impl Shared {
    /// Runs a helper thread, which joins each job at most once, until the pool is dropped.
    fn help<S: Default>(&self, thread: usize) {
        #[cfg(windows)]
        throttling::turn_off();
        let mut scratch = S::default();
        let mut done = 0;
        let mut reprieves = 0;
        let mut sleep = || {
            let latest = self.reprieves.0.load(Relaxed);
            if mem::replace(&mut reprieves, latest) == latest {
                thread::park();
            }
        };
        loop {
            let admits = |gate: u64| gate & OPEN != 0 && gate & !INSIDE != done;
            wait(|| admits(self.gate.load(Relaxed)) || self.is_shut_down.load(Acquire), &mut sleep);
            if self.is_shut_down.load(Acquire) {
                return;
            }
            let enter = |gate| admits(gate).then_some(gate + 1);
            if let Ok(gate) = self.gate.fetch_update(Acquire, Relaxed, enter) {
                done = gate & !INSIDE;
                // SAFETY: the job was stored before the gate opened, and `run` neither returns nor
                // unwinds while a helper is inside.
                let job = unsafe { &*self.job.load(Relaxed).cast::<Job<'_, S>>() };
                self.work(job, thread, &mut scratch);
                self.gate.fetch_sub(1, Release);
            }
        }
    }

    /// Does items of the job until none is left. It never unwinds: a panic is recorded, and
    /// `Pool::run` raises it.
    fn work<S>(&self, job: &Job<'_, S>, thread: usize, scratch: &mut S) {
        let threads = self.cursors.len();
        let take_all = || {
            for owner in (thread..threads).chain(0..thread) {
                let start = job.items * owner / threads;
                let end = job.items * (owner + 1) / threads;
                // An atomic update stalls the reads in flight, so a thread takes several items at
                // once.
                let after = |taken: usize| taken + (end - start - taken).div_ceil(SHARES);
                let take = |taken| (start + taken < end).then(|| after(taken));
                while let Ok(taken) = self.cursors[owner].0.fetch_update(Relaxed, Relaxed, take) {
                    for index in taken..after(taken) {
                        (job.work)(&mut Item(start + index), scratch);
                    }
                }
            }
        };
        if panic::catch_unwind(AssertUnwindSafe(take_all)).is_err() {
            self.has_panicked.store(true, Relaxed);
        }
    }
}

/// Waits until `is_ready`, first by spinning, then by yielding, and then by calling `sleep`.
fn wait(is_ready: impl Fn() -> bool, mut sleep: impl FnMut()) {
    let mut since = None;
    loop {
        for _ in 0..32 {
            if is_ready() {
                return;
            }
            hint::spin_loop();
        }
        let waited = since.get_or_insert_with(Instant::now).elapsed();
        if waited > YIELD {
            sleep();
            since = None;
        } else if waited > SPIN {
            thread::yield_now();
        }
    }
}
