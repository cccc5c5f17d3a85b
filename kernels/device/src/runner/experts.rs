//! What a runner also does when routed experts are held apart from their layers.
//!
//! A model's experts are numbered through one layer, and then the next.

use super::{OnProgress, PassId, RunnerError};

/// A device's share of a model's routed experts. It computes them for its own stage's passes, and
/// perhaps for the calls of other stages.
///
/// When a pass yields for experts, the caller reads the [`request`](Self::request) and divides its
/// selections among devices. It [`start`](Self::start)s this device's part, and writes the other
/// devices' rows into the [`results`](Self::results). Once [`poll`](Self::poll) has returned true
/// and every row is there, it resumes the pass.
pub trait ExpertRunner {
    /// The sizes that calls must keep to.
    fn shape(&self) -> ExpertShape;

    /// Loads the experts that belong in memory, and blocks until they are there. The machine can
    /// give `headroom_bytes` more memory, or lacks that much if the figure is negative.
    ///
    /// # Errors
    ///
    /// Fails if an expert cannot be read or held, or if `progress` abandons the load.
    fn load(
        &mut self,
        headroom_bytes: i64,
        progress: &mut OnProgress<'_>,
    ) -> Result<(), RunnerError>;

    /// Gives cached experts' memory back while the machine is short, and takes it again later.
    fn fit_memory(&mut self, _headroom_bytes: i64) {}

    /// Takes the number of requests that the scheduler has admitted. Experts are pinned anew only
    /// when it grows.
    fn note_requests(&mut self, _requests: u64) {}

    /// Reads what a pass that has yielded for experts needs. Its input rows are read only if
    /// `with_rows` is set, since only other devices need a copy of them.
    ///
    /// # Errors
    ///
    /// Fails if the device has faulted.
    fn request(&mut self, pass: PassId, with_rows: bool) -> Result<ExpertRequest<'_>, RunnerError>;

    /// Starts on this device's part of a request, which may be empty.
    ///
    /// # Errors
    ///
    /// Fails if an expert is not in the device's share.
    fn start(&mut self, pass: PassId, selections: Selections) -> Result<(), RunnerError>;

    /// Computes as much of this device's part as it can without waiting, and says whether the part
    /// is complete. If it is not, the runner's waker is called when it can go on.
    ///
    /// # Errors
    ///
    /// Fails if an expert cannot be read.
    fn poll(&mut self, pass: PassId) -> Result<bool, RunnerError>;

    /// The unweighted results of a request: a row for each of its selections.
    fn results(&mut self, pass: PassId) -> &mut [f32];

    /// Starts on another stage's call. The caller has checked that each selection names one of
    /// `rows`, and has a slot of its own among as many slots as there are selections.
    ///
    /// # Errors
    ///
    /// Fails if an expert is not in the device's share, or if the device takes no calls.
    fn start_call(&mut self, selections: Selections, rows: &[f32]) -> Result<CallId, RunnerError>;

    /// Computes as much of a call as it can without waiting. Results or an error end the call.
    ///
    /// # Errors
    ///
    /// Fails if an expert cannot be read.
    fn poll_call(&mut self, call: CallId) -> Result<Option<CallResults>, RunnerError>;
}

/// The experts that one device holds apart from their layers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ExpertShare {
    /// The experts that the device may be asked for.
    pub experts: Vec<u32>,
    /// The device's memory for them. Those that do not fit stay on disk.
    pub cache_bytes: u64,
    /// How often each expert of the model has been selected so far.
    pub heat: Vec<f32>,
}

/// The sizes of a model's routed experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertShape {
    /// How many experts the model has, in all layers together.
    pub count: usize,
    /// The number of values in a row of input, and in a row of results.
    pub width: usize,
    /// The most experts that any layer chooses for one row.
    pub max_top_k: usize,
}

/// The experts that one layer has chosen for one pass.
#[derive(Clone, Copy, Debug)]
pub struct ExpertRequest<'a> {
    /// The `top_k` experts of each row in turn. An entry is a *selection*, and its index is its *slot*.
    pub experts: &'a [u32],
    /// How many experts each row has chosen.
    pub top_k: usize,
    /// The rows of input, if they were asked for.
    pub rows: &'a [f32],
    /// Whether the layer's experts quantize their input to int8 blocks, and see nothing else of it.
    pub takes_int8: bool,
}

/// Some of one layer's selections. Those of one expert are adjacent.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selections {
    /// The expert of each selection.
    pub experts: Vec<u32>,
    /// The row of input that each selection takes.
    pub sources: Vec<u32>,
    /// The row of the results that each selection fills.
    pub slots: Vec<u32>,
}

/// Names a call that a runner has started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId(pub u64);

/// What comes of a call.
#[derive(Debug)]
pub struct CallResults {
    /// An unweighted row for each selection.
    pub rows: Vec<f32>,
    /// Where the experts were found.
    pub hits: ExpertHits,
}

/// Counts the selections that a device computed, by where it found their experts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExpertHits {
    /// The selections whose expert always stays in memory.
    pub pinned: u64,
    /// The selections whose expert was in memory because it had been used lately.
    pub cached: u64,
    /// The selections whose expert had to be read from disk.
    pub missed: u64,
    /// The bytes that were read for the misses.
    pub disk_bytes: u64,
}

impl std::ops::AddAssign for ExpertHits {
    fn add_assign(&mut self, more: Self) {
        self.pinned += more.pinned;
        self.cached += more.cached;
        self.missed += more.missed;
        self.disk_bytes += more.disk_bytes;
    }
}
