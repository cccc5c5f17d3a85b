//! One model's experts on a CPU, in memory and on disk.
//!
//! Misses load on threads of their own while the compute thread runs the hits, so the compute thread
//! never waits for the disk.

use std::{
    collections::VecDeque,
    convert::Infallible,
    ops::Range,
    sync::{Arc, mpsc},
};

use covey_backend::{Backend, Combine, FeedForward, Route, WeightLayout};
use covey_cpu::Cpu;
use covey_model::{Executor, ExpertOutput, ExpertSource, LoadError, RoutedRows};
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::{
    OnProgress, RunnerError, Waker,
    backend::{ExpertLayer, ExpertStore, RunnerBackend},
    experts::{ExpertHits, ExpertShare, Selections},
    tiers::{Tier, Tiers},
};

/// This many reads at once keep a solid-state disk busy.
const READERS: usize = 4;

type Buffer = <Cpu as Backend>::Buffer;
type Mlp = FeedForward<<Cpu as Backend>::Weight>;

impl RunnerBackend for Cpu {
    type ExpertStore = TieredStore;
    type PendingRoutes = Infallible;

    fn for_model(self: &Arc<Self>, layout: WeightLayout) -> Arc<Self> {
        Arc::new(self.with_layout(layout))
    }

    fn read_deferred_routes(&self, pending: Infallible, _: &mut Vec<Route>) {
        match pending {}
    }
}

/// Loads experts as [`Tiers`] decides, and computes them.
pub struct TieredStore {
    cpu: Arc<Cpu>,
    source: Arc<ExpertSource<Cpu>>,
    tiers: Tiers,
    /// The experts that are in memory, by number.
    loaded: Vec<Option<Box<Mlp>>>,
    /// The memory that the plan gives the store.
    planned_bytes: u64,
    /// The memory that the store may use now, which is less while the machine is short.
    capacity_bytes: u64,
    /// The misses that have no room or no reader yet.
    wanted: VecDeque<u32>,
    loads_in_flight: usize,
    readers: ThreadPool,
    arrival_sender: mpsc::Sender<Arrival>,
    arrivals: mpsc::Receiver<Arrival>,
    waker: Waker,
    /// A failed read fails every task, until the next plan.
    failure: Option<Arc<LoadError>>,
    /// The scheduler's count of requests, when it was last seen.
    requests: u64,
    /// One expert's rows of input, its output, and that output on the host.
    gathered: Buffer,
    output: Buffer,
    host: Vec<f32>,
}

/// The outcome of one read from disk.
struct Arrival {
    expert: u32,
    loaded: Result<Mlp, LoadError>,
}

/// Some selections on their way through a [`TieredStore`].
pub struct Task {
    selections: Selections,
    /// The selections of each expert that has yet to be computed.
    pending: Vec<Range<usize>>,
    hits: ExpertHits,
}

impl ExpertStore<Cpu> for TieredStore {
    type Task = Task;

    fn new(executor: &Executor<Cpu>, waker: &Waker) -> Result<Self, RunnerError> {
        let cpu = executor.backend();
        let source = ExpertSource::of(executor);
        let readers = ThreadPoolBuilder::new()
            .num_threads(READERS)
            .thread_name(|index| format!("reader-{index}"))
            .build()
            .map_err(RunnerError::expert_load)?;
        let (arrival_sender, arrivals) = mpsc::channel();
        Ok(Self {
            tiers: Tiers::new(&source.layers().map_err(RunnerError::expert_load)?),
            loaded: (0..executor.spec().expert_counts().sum()).map(|_: usize| None).collect(),
            source: Arc::new(source),
            planned_bytes: 0,
            capacity_bytes: 0,
            wanted: VecDeque::new(),
            loads_in_flight: 0,
            readers,
            arrival_sender,
            arrivals,
            waker: Arc::clone(waker),
            failure: None,
            requests: 0,
            gathered: cpu.new_buffer(),
            output: cpu.new_buffer(),
            host: Vec::new(),
            cpu: Arc::clone(cpu),
        })
    }

    fn assign(&mut self, share: &ExpertShare) {
        self.wanted.clear();
        while self.await_arrival() {}
        let heat = |expert: u32| share.heat.get(expert as usize).copied().unwrap_or(0.0);
        self.tiers.assign(share.experts.iter().map(|&expert| (expert, heat(expert).into())));
        self.planned_bytes = share.cache_bytes;
        self.failure = None;
        self.resize(share.cache_bytes);
    }

    /// Loads the hottest experts, as far as the machine can give the memory.
    fn load(
        &mut self,
        headroom_bytes: i64,
        progress: &mut OnProgress<'_>,
    ) -> Result<(), RunnerError> {
        self.fit_memory(headroom_bytes);
        let mut experts = self.tiers.worth_holding();
        // A disk reads fastest in the file's order.
        experts.sort_unstable();
        for &expert in &experts {
            self.tiers.claim(expert, 0);
        }
        self.wanted = experts.iter().copied().filter(|&expert| !self.tiers.holds(expert)).collect();
        let total_bytes: u64 = self.wanted.iter().map(|&expert| self.tiers.bytes(expert)).sum();
        let count = self.wanted.len() as u64;
        self.start_loads();
        while self.await_arrival() {
            let done = count - (self.wanted.len() + self.loads_in_flight) as u64;
            if self.failure.is_some() {
                continue;
            }
            if progress(total_bytes / count * done, total_bytes).is_break() {
                self.failure = Some(Arc::new(LoadError::Abandoned));
            } else {
                self.start_loads();
            }
        }
        for expert in experts {
            self.tiers.release(expert);
        }
        self.check()
    }

    fn fit_memory(&mut self, headroom_bytes: i64) {
        let affordable = self.tiers.held_bytes().saturating_add_signed(headroom_bytes);
        let capacity_bytes = affordable.min(self.planned_bytes);
        if capacity_bytes != self.capacity_bytes {
            self.resize(capacity_bytes);
        }
    }

    fn note_requests(&mut self, requests: u64) {
        if requests > self.requests {
            self.tiers.repin();
        }
        self.requests = requests;
    }

    fn uses_disk(&self) -> bool {
        !self.tiers.fits_all()
    }

    fn prefetch(&self, experts: impl Iterator<Item = u32>) {
        let is_missing = |&expert: &u32| self.tiers.serves(expert) && !self.tiers.holds(expert);
        let mut missing: Vec<_> = experts.filter(is_missing).collect();
        if missing.is_empty() {
            return;
        }
        missing.sort_unstable();
        missing.dedup();
        let source = Arc::clone(&self.source);
        self.readers.spawn_fifo(move || {
            for expert in missing {
                source.prefetch(expert as usize);
            }
        });
    }

    fn start(
        &mut self,
        selections: Selections,
        _: &ExpertLayer,
        _: &RoutedRows<'_, Cpu>,
    ) -> Result<Task, RunnerError> {
        self.start_call(selections)
    }

    /// Claims the selections' experts, and starts to load those that are not in memory.
    fn start_call(&mut self, selections: Selections) -> Result<Task, RunnerError> {
        if let Some(&expert) = selections.experts.iter().find(|&&expert| !self.tiers.serves(expert))
        {
            return Err(RunnerError::UnknownExpert(expert));
        }
        let mut pending = Vec::new();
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
            pending.push(start..start + rows);
            start += rows;
        }
        self.start_loads();
        Ok(Task { selections, pending, hits })
    }

    fn poll(
        &mut self,
        task: &mut Task,
        input: &Buffer,
        results: &mut [f32],
    ) -> Result<Option<ExpertHits>, RunnerError> {
        let Selections { experts, sources, slots } = &task.selections;
        loop {
            while let Ok(arrival) = self.arrivals.try_recv() {
                self.take_arrival(arrival);
            }
            self.check()?;
            self.start_loads();
            // An expert that only passes through goes first, so that the next can take its place.
            let ready = task.pending.iter().enumerate().filter_map(|(index, run)| {
                let expert = experts[run.start];
                Some((index, expert, self.loaded[expert as usize].as_ref()?))
            });
            let next = ready.min_by_key(|&(_, expert, _)| self.tiers.is_pinned(expert));
            let Some((index, expert, mlp)) = next else {
                return Ok(task.pending.is_empty().then_some(task.hits));
            };
            let run = task.pending.swap_remove(index);
            self.cpu.gather(input, &sources[run.clone()], &mut self.gathered);
            self.cpu.feed_forward(&self.gathered, mlp, Combine::Replace, &mut self.output);
            self.cpu.read(&self.output, &mut self.host);
            let width = self.host.len() / run.len();
            for (&slot, row) in slots[run].iter().zip(self.host.chunks(width)) {
                results[slot as usize * width..][..width].copy_from_slice(row);
            }
            self.tiers.release(expert);
        }
    }

    fn combine(&self, _: Task, results: &[f32], sum: ExpertOutput<'_, Cpu>) {
        self.cpu.combine_experts(sum.routes, results, sum.combine, sum.output);
    }
}

impl TieredStore {
    fn check(&self) -> Result<(), RunnerError> {
        match &self.failure {
            Some(failure) => Err(RunnerError::ExpertLoad(Arc::<LoadError>::clone(failure))),
            None => Ok(()),
        }
    }

    fn resize(&mut self, capacity_bytes: u64) {
        self.capacity_bytes = capacity_bytes;
        self.tiers.resize(capacity_bytes);
        for expert in self.tiers.trim() {
            self.loaded[expert as usize] = None;
        }
    }

    /// Starts to read wanted experts, for as long as there are readers and room for them.
    fn start_loads(&mut self) {
        while self.loads_in_flight < 2 * READERS
            && let Some(&expert) = self.wanted.front()
            && let Some(victims) = self.tiers.admit(expert)
        {
            self.wanted.pop_front();
            self.loads_in_flight += 1;
            // The new expert is read into the memory of the last one that makes way for it.
            let mut reused = None;
            for victim in victims {
                reused = self.loaded[victim as usize].take();
            }
            let source = Arc::clone(&self.source);
            let waker = Arc::clone(&self.waker);
            let arrivals = self.arrival_sender.clone();
            self.readers.spawn_fifo(move || {
                source.prefetch(expert as usize);
                let loaded = source.load(expert as usize, reused.map(|mlp| *mlp));
                // An error means that the store has been dropped.
                if arrivals.send(Arrival { expert, loaded }).is_ok() {
                    waker();
                }
            });
        }
    }

    /// Waits for a load to end, and says whether any was in flight.
    fn await_arrival(&mut self) -> bool {
        if self.loads_in_flight == 0 {
            return false;
        }
        let Ok(arrival) = self.arrivals.recv() else { return false };
        self.take_arrival(arrival);
        true
    }

    fn take_arrival(&mut self, Arrival { expert, loaded }: Arrival) {
        self.loads_in_flight -= 1;
        match loaded {
            Ok(mlp) => self.loaded[expert as usize] = Some(Box::new(mlp)),
            Err(error) => {
                self.tiers.forget(expert);
                self.failure = Some(Arc::new(error));
            }
        }
    }
}
