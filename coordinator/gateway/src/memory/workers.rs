//! Work whose time and memory grow with a request's size. It runs where it delays no socket and no
//! actor, in a lane for its size, so that it waits only behind work about as small as itself.
//!
//! Work learns what it needs as it goes. It never waits for memory on its thread: it fails, frees
//! what it has made, and is run again once its lease holds what it asked for.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use covey_text::Allowance;
use tokio::sync::Semaphore;

use super::{Lease, Priority};
use crate::{
    error::{ApiError, ErrorKind},
    limits::LANES,
};

pub(crate) struct Workers {
    /// A permit for each thread of each of the [`LANES`].
    lanes: [Arc<Semaphore>; LANES.len()],
}

/// The memory of one run of some work.
pub(crate) struct Workspace {
    lease: Lease,
    /// The most that work in its lane may hold.
    most_bytes: usize,
    /// What the lease held before the work, and what the work has added.
    reserved_bytes: AtomicUsize,
    /// The part of that which outlives the work.
    kept_bytes: AtomicUsize,
    /// What it asked for in vain, or 0.
    wanted_bytes: AtomicUsize,
    is_abandoned: AtomicBool,
}

/// Tells the work when nobody waits for it any more.
struct Abandon(Arc<Workspace>);

impl Drop for Abandon {
    fn drop(&mut self) {
        self.0.is_abandoned.store(true, Relaxed);
    }
}

impl Workers {
    pub fn new() -> Self {
        Self { lanes: LANES.map(|lane| Arc::new(Semaphore::new(lane.threads))) }
    }

    /// Runs `work`, which is known to need `least_bytes`, until it has had all that it asks for.
    /// Dropping the future stops the work at its next request for memory.
    pub async fn run<T: Send + 'static>(
        &self,
        lease: &Lease,
        least_bytes: usize,
        work: impl Fn(&Workspace) -> Result<T, ApiError> + Send + Sync + 'static,
    ) -> Result<T, ApiError> {
        let work = Arc::new(work);
        let held_bytes = lease.bytes();
        let mut bytes = held_bytes + least_bytes;
        loop {
            let lane = LANES.iter().take_while(|lane| lane.most_bytes < bytes).count();
            let priority = Priority::of_size(bytes);
            // Work that waits for its turn holds no memory, and work that waits for memory no turn.
            let turn = || self.lanes[lane].clone().acquire_owned();
            let mut permit = turn().await;
            if lease.try_grow_to(bytes, priority).is_err() {
                drop(permit);
                lease.grow_to(bytes, priority).await?;
                permit = turn().await;
            }
            let workspace = Abandon(Arc::new(Workspace {
                lease: lease.clone(),
                most_bytes: LANES[lane].most_bytes,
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
            let outcome = task.await.map_err(|cause| ApiError::new(ErrorKind::Internal, cause))?;
            bytes = workspace.0.wanted_bytes.load(Relaxed);
            if outcome.is_ok() || bytes == 0 {
                return outcome;
            }
        }
    }
}

impl Workspace {
    /// Asks for `bytes` more, until the work ends. The work must return an error from here.
    pub fn reserve(&self, bytes: usize) -> Result<(), ApiError> {
        if !self.cover(bytes) {
            return Err(ApiError::new(ErrorKind::Overloaded, "the work lacks memory"));
        }
        self.reserved_bytes.fetch_add(bytes, Relaxed);
        Ok(())
    }

    /// The same for what the work hands over, which stays in the lease.
    pub fn keep(&self, bytes: usize) -> Result<(), ApiError> {
        self.reserve(bytes)?;
        self.kept_bytes.fetch_add(bytes, Relaxed);
        Ok(())
    }
}

/// It covers memory that is freed again before the work reserves more.
impl Allowance for Workspace {
    fn cover(&self, bytes: usize) -> bool {
        if self.is_abandoned.load(Relaxed) {
            return false;
        }
        let bytes = bytes.saturating_add(self.reserved_bytes.load(Relaxed));
        let is_covered = bytes <= self.most_bytes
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
    async fn work_that_outgrows_its_lane_runs_again_and_keeps_only_what_it_hands_over() {
        let lease = memory().lease();
        let runs = AtomicUsize::new(0);
        let work = move |workspace: &Workspace| {
            let run = runs.fetch_add(1, Relaxed) + 1;
            workspace.reserve(LARGE)?;
            workspace.keep(7).map(|()| run)
        };
        assert_eq!(Workers::new().run(&lease, 0, work).await, Ok(2));
        assert_eq!(lease.bytes(), 7);
    }

    #[tokio::test]
    async fn small_work_passes_large_work_and_a_hang_up_stops_that() {
        let memory = memory();
        let workers = Workers::new();
        let [large, small] = [memory.lease(), memory.lease()];
        let (began, mut beginning) = tokio::sync::mpsc::unbounded_channel();
        let (tell, told) = mpsc::channel();
        let barrier = Arc::new(Barrier::new(2));
        let pause = barrier.clone();
        let slow = workers.run(&large, LARGE, move |workspace| {
            began.send(()).unwrap();
            pause.wait();
            tell.send(workspace.reserve(1).is_ok()).unwrap();
            Ok(())
        });
        let quick = async {
            beginning.recv().await;
            workers.run(&small, 1, |_| Ok("done")).await
        };
        tokio::select! {
            _ = slow => panic!("the large work cannot have ended"),
            outcome = quick => assert_eq!(outcome, Ok("done")),
        }
        barrier.wait();
        assert_eq!(told.recv(), Ok(false));
    }
}
