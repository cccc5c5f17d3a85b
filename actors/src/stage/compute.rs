//! The thread that runs a device's steps and expert calls, in the order that they came.
//!
//! The mesh puts them straight on this thread's queue, and this thread puts its output straight on
//! the next link's, so no mailbox lies on a token's way.

use std::{
    collections::BTreeMap,
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, PoisonError, RwLock,
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use covey_proto::{
    Body, Epoch, Failure, FailureKind, NodeId, PipelineId,
    peer::{ExpertReply, StepResult},
};
use tokio::sync::oneshot;

use super::{
    engine::Engine,
    orders::{Assignment, ShardKey},
    shard::LoadedShard,
};
use crate::mesh::{Envelope, Mesh};

/// Schedulers keep a few steps in flight for each model. Beyond this many messages, one fails.
pub(super) const MAX_WAITING: usize = 256;

/// How long the thread looks for more work after a message, before it sleeps.
const LINGER: Duration = Duration::from_millis(1);

/// The shards that are ready on one device.
pub(super) type LoadedShards<B> = BTreeMap<ShardKey, LoadedShard<B>>;

/// Says which of this node's devices runs each of its stages. The stage worker writes it when a plan
/// changes, and the threads that receive steps read it.
#[derive(Default)]
pub(super) struct StageDirectory(RwLock<BTreeMap<ShardKey, (PipelineId, u32)>>);

impl StageDirectory {
    /// Lists `shards` in place of the pipeline's earlier ones.
    pub fn replace(&self, pipeline: &PipelineId, shards: &[Assignment]) {
        let mut devices = self.0.write().unwrap_or_else(PoisonError::into_inner);
        devices.retain(|_, (owner, _)| owner != pipeline);
        for shard in shards {
            devices.insert(shard.key(), (pipeline.clone(), shard.device.number));
        }
    }

    fn device(&self, key: ShardKey) -> Option<usize> {
        let devices = self.0.read().unwrap_or_else(PoisonError::into_inner);
        devices.get(&key).map(|&(_, device)| device as usize)
    }
}

/// Puts a message on a thread's queue.
pub(super) type JobSender = Box<dyn Fn(&Mesh, Envelope) + Send + Sync>;

type Work<B> = Box<dyn FnOnce(&mut LoadedShards<B>) + Send>;

#[expect(clippy::large_enum_variant, reason = "nearly every job is a message")]
enum Job<B: Engine> {
    Message(Envelope, Instant),
    /// An expert has come from the disk.
    Wake,
    Call(Work<B>),
    Stop,
}

/// Owns the thread.
pub(super) struct Compute<B: Engine>(mpsc::Sender<Job<B>>, Arc<AtomicUsize>);

/// Has the mesh give every step, call and reply from now on to its device. `job_senders` has one for each.
pub(super) fn connect(mesh: &Mesh, directory: Arc<StageDirectory>, job_senders: Vec<JobSender>) {
    mesh.register_step_handler(move |mesh, envelope| {
        let address = Sender::of(&envelope).address;
        // A call names no stage of this node. It is for the expert worker, which is on device 0.
        let device = if address.stage.is_some() { directory.device(address) } else { Some(0) };
        match device.and_then(|device| job_senders.get(device)) {
            Some(job_sender) => job_sender(mesh, envelope),
            None => Sender::of(&envelope).refuse(mesh, outdated()),
        }
    });
}

impl<B: Engine> Compute<B> {
    pub fn start(mesh: &Mesh) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel();
        let waiting = Arc::new(AtomicUsize::new(0));
        let runner = Runner { mesh: mesh.clone(), parts: LoadedShards::new() };
        let counter = Arc::clone(&waiting);
        let thread = thread::Builder::new().name(B::THREAD.into());
        thread.spawn(move || runner.serve(&queue, &counter))?;
        Ok(Self(jobs, waiting))
    }

    pub fn job_sender(&self) -> JobSender {
        let messages = self.0.clone();
        let waiting = Arc::clone(&self.1);
        Box::new(move |mesh, envelope| {
            if waiting.fetch_add(1, Ordering::Relaxed) < MAX_WAITING {
                // An error means that the node is stopping.
                messages.send(Job::Message(envelope, Instant::now())).ok();
            } else {
                waiting.fetch_sub(1, Ordering::Relaxed);
                let failure = Failure::new(FailureKind::Overloaded, "a node has too much work");
                Sender::of(&envelope).refuse(mesh, failure);
            }
        })
    }

    /// Has the thread look for work that can go on.
    pub fn waker(&self) -> impl Fn() + Send + Sync + use<B> {
        let jobs = self.0.clone();
        move || drop(jobs.send(Job::Wake))
    }

    /// Runs `work` between two steps.
    pub async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut LoadedShards<B>) -> T + Send + 'static,
    ) -> Result<T, Failure> {
        let (reply, answer) = oneshot::channel();
        self.0.send(Job::Call(Box::new(move |parts| drop(reply.send(work(parts)))))).ok();
        answer.await.map_err(|_| crashed())
    }
}

impl<B: Engine> Drop for Compute<B> {
    fn drop(&mut self) {
        self.0.send(Job::Stop).ok();
    }
}

struct Runner<B: Engine> {
    mesh: Mesh,
    parts: LoadedShards<B>,
}

impl<B: Engine> Runner<B> {
    fn serve(mut self, queue: &mpsc::Receiver<Job<B>>, waiting: &AtomicUsize) {
        let mut is_busy = false;
        while let Some(job) = next_job(queue, is_busy) {
            is_busy = matches!(job, Job::Message(..));
            match job {
                Job::Message(envelope, arrived) => {
                    waiting.fetch_sub(1, Ordering::Relaxed);
                    let sender = Sender::of(&envelope);
                    let handle = |part: &mut LoadedShard<B>| {
                        part.handle(envelope.from, envelope.body, arrived)
                    };
                    if let Err(failure) = self.drive(sender.address, handle) {
                        sender.refuse(&self.mesh, failure);
                    }
                }
                Job::Wake => {
                    for key in self.parts.keys().copied().collect::<Vec<_>>() {
                        self.drive(key, |_| Ok(())).ok();
                    }
                }
                // The caller learns of a panic from its dropped reply.
                Job::Call(work) => drop(catch_unwind(AssertUnwindSafe(|| work(&mut self.parts)))),
                Job::Stop => break,
            }
        }
    }

    fn drive(
        &mut self,
        address: ShardKey,
        input: impl FnOnce(&mut LoadedShard<B>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        // The device's experts are with its only shard, whether or not that has a stage.
        let keys = if address.stage.is_some() {
            address..=address
        } else {
            ShardKey::all_of(address.epoch)
        };
        let (&key, part) = self.parts.range_mut(keys).next().ok_or_else(outdated)?;
        catch_unwind(AssertUnwindSafe(|| input(part).map(|()| part.work()))).unwrap_or_else(|_| {
            self.parts.remove(&key);
            Err(crashed())
        })
    }
}

/// A busy thread does not sleep at once, since its core would then be slow to wake.
fn next_job<T>(queue: &mpsc::Receiver<T>, is_busy: bool) -> Option<T> {
    let start = Instant::now();
    while is_busy && start.elapsed() < LINGER {
        match queue.try_recv() {
            Ok(job) => return Some(job),
            Err(_) => thread::yield_now(),
        }
    }
    queue.recv().ok()
}

/// Whoever waits for what comes of a message.
struct Sender {
    /// The shard that the message is for. An expert call names no stage.
    address: ShardKey,
    awaited: Awaited,
}

enum Awaited {
    Step(u64),
    Call { node: NodeId, stage: u32, id: u64 },
    Nothing,
}

impl Sender {
    fn of(Envelope { from, body }: &Envelope) -> Self {
        let (epoch, stage, awaited) = match body {
            Body::Step(step) => (step.epoch, Some(step.stage), Awaited::Step(step.id)),
            Body::ExpertCall(call) => {
                (call.epoch, None, Awaited::Call { node: *from, stage: call.stage, id: call.id })
            }
            Body::ExpertReply(reply) => (reply.epoch, Some(reply.stage), Awaited::Nothing),
            _ => (None, None, Awaited::Nothing),
        };
        let stage = stage.map(|stage| stage as usize);
        Self { address: ShardKey { epoch: epoch.unwrap_or_default(), stage }, awaited }
    }

    fn refuse(self, mesh: &Mesh, failure: Failure) {
        let epoch = self.address.epoch;
        match self.awaited {
            Awaited::Step(id) => refuse(mesh, epoch, id, failure),
            Awaited::Call { node, stage, id } => {
                let epoch = Some(epoch);
                let failure = Some(failure);
                let reply = ExpertReply { epoch, id, failure, stage, ..Default::default() };
                mesh.send(node, reply).ok();
            }
            Awaited::Nothing => {}
        }
    }
}

/// Tells the coordinator that a step goes no further, so that it need not wait to find out.
pub(super) fn refuse(mesh: &Mesh, epoch: Epoch, id: u64, failure: Failure) {
    tracing::debug!("step {id} of epoch {epoch} failed: {failure}");
    let result =
        StepResult { epoch: Some(epoch), id, failure: Some(failure), ..Default::default() };
    // A coordinator that cannot be reached learns as much from its link.
    mesh.send(epoch.coordinator.unwrap_or_default(), result).ok();
}

fn outdated() -> Failure {
    Failure::new(FailureKind::Unavailable, "the model's plan has changed; try again")
}

pub(super) fn crashed() -> Failure {
    Failure::new(FailureKind::Internal, "a stage stopped unexpectedly; see its node's log")
}
