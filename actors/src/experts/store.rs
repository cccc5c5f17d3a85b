//! One model's experts on a CPU. Misses load on threads of their own, while the compute thread
//! runs the hits; it never waits for the disk.

use std::{
    collections::VecDeque,
    ops::{ControlFlow, Range},
    sync::{Arc, mpsc},
};

use covey_backend::{Backend, Combine, FeedForward};
use covey_cpu::Cpu;
use covey_model::{Executor, ExpertSource, LoadError};
use covey_proto::{
    Failure, FailureKind,
    peer::{ExpertHits, ExpertShare},
};
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::{Layer, OwnExperts, Selections, Tier, Tiers};

/// Enough reads at once to keep a solid-state disk busy.
const READERS: usize = 4;

pub(super) type Buffer = <Cpu as Backend>::Buffer;
type Network = FeedForward<<Cpu as Backend>::Weight>;
type Arrival = (u32, Result<Network, LoadError>);

pub(crate) struct Store {
    cpu: Arc<Cpu>,
    source: Arc<ExpertSource<Cpu>>,
    tiers: Tiers,
    networks: Vec<Option<Box<Network>>>,
    /// What the plan gives it, and what it takes while the machine is short.
    planned_bytes: u64,
    capacity_bytes: u64,
    /// The misses that have no room yet, and how many loads are under way.
    wanted: VecDeque<u32>,
    loading: usize,
    readers: ThreadPool,
    arrivals: (mpsc::Sender<Arrival>, mpsc::Receiver<Arrival>),
    wake: Arc<dyn Fn() + Send + Sync>,
    /// A failed read fails every task, until the next plan.
    failure: Option<Failure>,
    requests: u64,
    buffers: [Buffer; 2],
    host: Vec<f32>,
}

/// Selections on their way through a store.
pub(crate) struct Task {
    selections: Selections,
    /// Each expert's selections, until they are computed.
    left: Vec<Range<usize>>,
    pub(super) hits: ExpertHits,
}

impl OwnExperts<Cpu> for Store {
    type Task = Task;

    fn new(
        executor: &Executor<Cpu>,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> Result<Self, Failure> {
        let cpu = executor.backend();
        let source = ExpertSource::of(executor);
        let readers = ThreadPoolBuilder::new().num_threads(READERS);
        Ok(Self {
            tiers: Tiers::new(&source.layers().map_err(unavailable)?),
            networks: (0..executor.spec().expert_counts().sum()).map(|_: usize| None).collect(),
            source: Arc::new(source),
            planned_bytes: 0,
            capacity_bytes: 0,
            wanted: VecDeque::new(),
            loading: 0,
            readers: readers
                .thread_name(|at| format!("reader-{at}"))
                .build()
                .map_err(unavailable)?,
            arrivals: mpsc::channel(),
            wake: Arc::new(wake),
            failure: None,
            requests: 0,
            buffers: [cpu.new_buffer(), cpu.new_buffer()],
            cpu: Arc::clone(cpu),
            host: Vec::new(),
        })
    }

    fn assign(&mut self, share: &ExpertShare, heat: &[f32]) {
        self.wanted.clear();
        while self.await_arrival() {}
        let heat = |&expert: &u32| (expert, heat.get(expert as usize).map_or(0.0, |&it| it.into()));
        self.tiers.assign(share.experts.iter().map(heat));
        self.planned_bytes = share.cache_bytes;
        self.failure = None;
        self.resize(share.cache_bytes);
    }

    /// The hottest, as far as the machine can give the memory.
    fn warm_up(
        &mut self,
        headroom_bytes: i64,
        mut progress: impl FnMut(u64, u64) -> ControlFlow<()>,
    ) -> Result<(), Failure> {
        self.adapt(headroom_bytes);
        let mut experts = self.tiers.worth_holding();
        // In the file's order, which a disk reads fastest.
        experts.sort_unstable();
        experts.iter().for_each(|&expert| _ = self.tiers.claim(expert, 0));
        self.wanted = experts.iter().copied().filter(|&it| !self.tiers.holds(it)).collect();
        let total_bytes: u64 = self.wanted.iter().map(|&expert| self.tiers.bytes(expert)).sum();
        let count = self.wanted.len() as u64;
        self.start_loads();
        while self.await_arrival() {
            let done = count - (self.wanted.len() + self.loading) as u64;
            if self.failure.is_some()
                || progress(total_bytes / count * done, total_bytes).is_break()
            {
                self.failure.get_or_insert_with(|| unavailable(LoadError::Abandoned));
            } else {
                self.start_loads();
            }
        }
        experts.iter().for_each(|&expert| self.tiers.release(expert));
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn start(
        &mut self,
        selections: Selections,
        _: Layer,
        _: (&Buffer, &<Cpu as Backend>::Routes),
    ) -> Result<Task, Failure> {
        self.begin(selections)
    }

    fn go_on(
        &mut self,
        task: &mut Task,
        input: &Buffer,
        results: &mut [f32],
    ) -> Result<Option<ExpertHits>, Failure> {
        Ok(self.work(task, input, results)?.then_some(task.hits))
    }

    fn tiered(&mut self) -> Option<&mut Store> {
        Some(self)
    }
}

impl Store {
    /// Gives memory back when the machine's headroom is negative, and takes it again later.
    pub fn adapt(&mut self, headroom_bytes: i64) {
        let affordable = self.tiers.held_bytes().saturating_add_signed(headroom_bytes);
        if affordable.min(self.planned_bytes) != self.capacity_bytes {
            self.resize(affordable.min(self.planned_bytes));
        }
    }

    /// Pins anew if a request has begun since the last call.
    pub fn note_requests(&mut self, requests: u64) {
        if requests > self.requests {
            self.tiers.repin();
        }
        self.requests = requests;
    }

    /// Has the disk start on those of some experts that it would miss.
    pub fn expect(&self, experts: impl Iterator<Item = u32>) {
        let is_missing = |&expert: &u32| self.tiers.serves(expert) && !self.tiers.holds(expert);
        let mut missing: Vec<_> = experts.filter(is_missing).collect();
        missing.sort_unstable();
        missing.dedup();
        if !missing.is_empty() {
            let source = Arc::clone(&self.source);
            self.readers
                .spawn_fifo(move || missing.iter().for_each(|&it| source.expect(it as usize)));
        }
    }

    /// Whether some of its experts are not in memory.
    pub fn uses_disk(&self) -> bool {
        !self.tiers.fits_all()
    }

    /// Takes selections, and starts to load the experts that they miss.
    pub(super) fn begin(&mut self, selections: Selections) -> Result<Task, Failure> {
        if let Some(expert) = selections.experts.iter().find(|&&it| !self.tiers.serves(it)) {
            let message = format!("a node was asked for expert {expert}, which its plan lacks");
            return Err(Failure::new(FailureKind::Internal, message));
        }
        let mut left = Vec::new();
        let mut hits = ExpertHits::default();
        let mut start = 0;
        for run in selections.experts.chunk_by(u32::eq) {
            let expert = run[0];
            let rows = run.len();
            match self.tiers.claim(expert, rows) {
                Tier::Pinned => hits.pinned += rows as u64,
                Tier::Cached => hits.cached += rows as u64,
                Tier::Disk if self.wanted.contains(&expert) => hits.missed += rows as u64,
                Tier::Disk => {
                    hits.missed += rows as u64;
                    hits.disk_bytes += self.tiers.bytes(expert);
                    self.wanted.push_back(expert);
                }
            }
            left.push(start..start + rows);
            start += rows;
        }
        self.start_loads();
        Ok(Task { selections, left, hits })
    }

    /// Computes all of a task that is in memory, into rows of `results`, and says whether it is done.
    pub(super) fn work(
        &mut self,
        task: &mut Task,
        input: &Buffer,
        results: &mut [f32],
    ) -> Result<bool, Failure> {
        let Selections { experts, sources, slots } = &task.selections;
        loop {
            while let Ok(arrival) = self.arrivals.1.try_recv() {
                self.take(arrival);
            }
            self.failure.clone().map_or(Ok(()), Err)?;
            self.start_loads();
            // An expert that only passes through goes first, so that the next can take its place.
            let ready = task.left.iter().enumerate().filter_map(|(at, run)| {
                Some((at, experts[run.start], self.networks[experts[run.start] as usize].as_ref()?))
            });
            let next = ready.min_by_key(|&(_, expert, _)| self.tiers.is_pinned(expert));
            let Some((at, expert, network)) = next else { return Ok(task.left.is_empty()) };
            let run = task.left.swap_remove(at);
            let [rows, output] = &mut self.buffers;
            self.cpu.gather(input, &sources[run.clone()], rows);
            self.cpu.feed_forward(rows, network, Combine::Replace, output);
            self.cpu.read(output, &mut self.host);
            let width = self.host.len() / run.len();
            for (&slot, row) in slots[run].iter().zip(self.host.chunks(width)) {
                results[slot as usize * width..][..width].copy_from_slice(row);
            }
            self.tiers.release(expert);
        }
    }

    fn resize(&mut self, capacity_bytes: u64) {
        self.capacity_bytes = capacity_bytes;
        self.tiers.resize(capacity_bytes);
        self.tiers.trim().into_iter().for_each(|expert| self.networks[expert as usize] = None);
    }

    fn start_loads(&mut self) {
        while self.loading < 2 * READERS
            && let Some(&expert) = self.wanted.front()
            && let Some(victims) = self.tiers.admit(expert)
        {
            self.wanted.pop_front();
            self.loading += 1;
            let old = victims.iter().fold(None, |_, &it| self.networks[it as usize].take());
            let source = Arc::clone(&self.source);
            let wake = Arc::clone(&self.wake);
            let arrivals = self.arrivals.0.clone();
            self.readers.spawn_fifo(move || {
                source.expect(expert as usize);
                let loaded = source.load(expert as usize, old.map(|old| *old));
                // An error means that the store has gone.
                if arrivals.send((expert, loaded)).is_ok() {
                    wake();
                }
            });
        }
    }

    /// Waits for a load to end, unless none is under way.
    fn await_arrival(&mut self) -> bool {
        let arrival = (self.loading > 0).then(|| self.arrivals.1.recv().ok()).flatten();
        arrival.map(|arrival| self.take(arrival)).is_some()
    }

    fn take(&mut self, (expert, loaded): Arrival) {
        self.loading -= 1;
        match loaded {
            Ok(network) => self.networks[expert as usize] = Some(Box::new(network)),
            Err(error) => {
                self.tiers.forget(expert);
                self.failure = Some(unavailable(error));
            }
        }
    }
}

pub(super) fn unavailable(error: impl std::fmt::Display) -> Failure {
    Failure::new(FailureKind::Unavailable, error)
}
