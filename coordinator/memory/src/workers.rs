//! Runs work whose time and memory grow with a request's size, where it delays no socket and no
//! actor. There is a queue for each size class, so work waits only behind work of about its size.
//!
//! Work learns what it needs as it goes. It never waits for memory on its thread: it fails, frees
//! what it has made, and is run again once its lease holds what it asked for.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use covey_text::Allowance;
use tokio::sync::Semaphore;

use crate::{
    error::MemoryError,
    lease::Lease,
    ledger::{MAX_SMALL_REQUEST_BYTES, Priority},
};

/// The threads that serve work up to some size.
#[derive(Clone, Copy)]
struct SizeClass {
    max_bytes: usize,
    threads: usize,
}

/// Work queues in the first class that has room for its memory, since its time follows its memory.
const SIZE_CLASSES: [SizeClass; 3] = [
    SizeClass { max_bytes: MAX_SMALL_REQUEST_BYTES, threads: 2 },
    SizeClass { max_bytes: 8 << 20, threads: 2 },
    SizeClass { max_bytes: usize::MAX, threads: 1 },
];

/// A bounded set of blocking threads that parse, render, tokenize and compile. Clones share them.
#[derive(Clone)]
pub struct WorkerPool {
    /// Each size class has a permit for each of its threads.
    permits: Arc<[Arc<Semaphore>; SIZE_CLASSES.len()]>,
}

/// The memory of one run of some work. The work asks it before it allocates.
pub struct Workspace {
    lease: Lease,
    /// The most that work in this run's size class may hold.
    max_bytes: usize,
    /// What the lease held before the work, plus what the work has reserved.
    reserved_bytes: AtomicUsize,
    /// The part of `reserved_bytes` that outlives the work.
    kept_bytes: AtomicUsize,
    /// The largest total that the work was refused, or 0.
    wanted_bytes: AtomicUsize,
    is_abandoned: AtomicBool,
}

/// Tells the work when nobody waits for it any more.
struct AbandonOnDrop(Arc<Workspace>);

impl Drop for AbandonOnDrop {
    fn drop(&mut self) {
        self.0.is_abandoned.store(true, Relaxed);
    }
}

impl Default for WorkerPool {
    fn default() -> Self {
        Self {
            permits: Arc::new(SIZE_CLASSES.map(|class| Arc::new(Semaphore::new(class.threads)))),
        }
    }
}

impl WorkerPool {
    /// Runs `work`, which is known to need `min_bytes`, again and again until it has had all the
    /// memory that it asks for. Dropping the future stops the work at its next request for memory.
    pub async fn run<T, E>(
        &self,
        lease: &Lease,
        min_bytes: usize,
        work: impl Fn(&Workspace) -> Result<T, E> + Send + Sync + 'static,
    ) -> Result<T, E>
    where
        T: Send + 'static,
        E: From<MemoryError> + Send + 'static,
    {
        let work = Arc::new(work);
        let held_bytes = lease.bytes();
        let mut bytes = held_bytes + min_bytes;
        loop {
            let class = SIZE_CLASSES.iter().take_while(|class| class.max_bytes < bytes).count();
            let priority = Priority::of_size(bytes);
            // Work never holds memory while it waits for a thread, nor a thread while it waits for
            // memory.
            let acquire = || self.permits[class].clone().acquire_owned();
            let mut permit = acquire().await;
            if lease.try_grow_to(bytes, priority).is_err() {
                drop(permit);
                lease.grow_to(bytes, priority).await?;
                permit = acquire().await;
            }
            let workspace = AbandonOnDrop(Arc::new(Workspace {
                lease: lease.clone(),
                max_bytes: SIZE_CLASSES[class].max_bytes,
                reserved_bytes: held_bytes.into(),
                kept_bytes: held_bytes.into(),
                wanted_bytes: 0.into(),
                is_abandoned: false.into(),
            }));
            let task = tokio::task::spawn_blocking({
                let workspace = workspace.0.clone();
                let work = work.clone();
                move || {
                    let _permit = permit;
                    let outcome = work(&workspace);
                    let kept_bytes = workspace.kept_bytes.load(Relaxed);
                    workspace.lease.shrink_to(if outcome.is_ok() {
                        kept_bytes
                    } else {
                        held_bytes
                    });
                    outcome
                }
            });
            let outcome =
                task.await.map_err(|cause| MemoryError::WorkerFailed(cause.to_string()))?;
            bytes = workspace.0.wanted_bytes.load(Relaxed);
            if outcome.is_ok() || bytes == 0 {
                return outcome;
            }
        }
    }
}

impl Workspace {
    /// Reserves `bytes` more until the work ends. If this fails, the work must return an error.
    pub fn reserve(&self, bytes: usize) -> Result<(), MemoryError> {
        if !self.cover(bytes) {
            return Err(MemoryError::Busy);
        }
        self.reserved_bytes.fetch_add(bytes, Relaxed);
        Ok(())
    }

    /// Reserves `bytes` for the work's result. They stay in the lease after the work ends.
    pub fn keep(&self, bytes: usize) -> Result<(), MemoryError> {
        self.reserve(bytes)?;
        self.kept_bytes.fetch_add(bytes, Relaxed);
        Ok(())
    }
}

/// As an allowance, a workspace covers memory that is freed before the work reserves more.
impl Allowance for Workspace {
    fn cover(&self, bytes: usize) -> bool {
        if self.is_abandoned.load(Relaxed) {
            return false;
        }
        let bytes = bytes.saturating_add(self.reserved_bytes.load(Relaxed));
        let is_covered = bytes <= self.max_bytes
            && self.lease.try_grow_to(bytes, Priority::of_size(bytes)).is_ok();
        if !is_covered {
            self.wanted_bytes.fetch_max(bytes, Relaxed);
        }
        is_covered
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, mpsc};

    use covey_actors::Budget;

    use super::*;
    use crate::RequestMemory;

    const LARGE: usize = 64 << 20;

    fn memory() -> RequestMemory {
        RequestMemory::new(4 * LARGE, &Budget::new(0), || ())
    }

    #[tokio::test]
    async fn work_that_outgrows_its_size_class_runs_again_and_keeps_only_what_it_hands_over() {
        let lease = memory().lease();
        let runs = AtomicUsize::new(0);
        let work = move |workspace: &Workspace| {
            let run = runs.fetch_add(1, Relaxed) + 1;
            workspace.reserve(LARGE)?;
            workspace.keep(7).map(|()| run)
        };
        assert_eq!(WorkerPool::default().run(&lease, 0, work).await, Ok(2));
        assert_eq!(lease.bytes(), 7);
    }

    #[tokio::test]
    async fn small_work_passes_large_work_and_a_hang_up_stops_that() {
        let memory = memory();
        let workers = WorkerPool::default();
        let [large, small] = [memory.lease(), memory.lease()];
        let (began, mut beginning) = tokio::sync::mpsc::unbounded_channel();
        let (tell, told) = mpsc::channel();
        let barrier = Arc::new(Barrier::new(2));
        let pause = barrier.clone();
        let slow = workers.run(&large, LARGE, move |workspace| {
            began.send(()).unwrap();
            pause.wait();
            tell.send(workspace.reserve(1).is_ok()).unwrap();
            Ok::<_, MemoryError>(())
        });
        let quick = async {
            beginning.recv().await;
            workers.run(&small, 1, |_| Ok::<_, MemoryError>("done")).await
        };
        tokio::select! {
            _ = slow => panic!("the large work cannot have ended"),
            outcome = quick => assert_eq!(outcome, Ok("done")),
        }
        barrier.wait();
        assert_eq!(told.recv(), Ok(false));
    }
}
