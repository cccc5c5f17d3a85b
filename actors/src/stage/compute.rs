//! The thread that runs a device's steps and expert calls, in the order that they came.
//!
//! The mesh puts them straight on this thread's queue, and this thread puts its output straight on
//! the next link's, so no mailbox lies on a token's way.

use std::{
    collections::BTreeMap,
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use covey_proto::{
    Body, DeviceId, Epoch, Failure, FailureKind,
    peer::{ExpertReply, StepResult},
};
use tokio::sync::oneshot;

use super::{engine::Engine, shard::LoadedShard};
use crate::mesh::{Envelope, Mesh};

/// Schedulers keep a few steps in flight for each model. Beyond this many messages, one fails.
pub(super) const MAX_WAITING: usize = 256;

/// How long the thread looks for more work after a message, before it sleeps.
const LINGER: Duration = Duration::from_millis(1);

/// The parts that are ready. A message names its part by its epoch alone.
pub(super) type LoadedShards<B> = BTreeMap<Epoch, LoadedShard<B>>;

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
pub(super) fn connect(mesh: &Mesh, job_senders: Vec<JobSender>) {
    mesh.register_step_handler(move |mesh, envelope| {
        let device = match &envelope.body {
            Body::Step(step) => step.device,
            Body::ExpertReply(reply) => reply.stage_device,
            _ => 0,
        };
        match job_senders.get(device as usize) {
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
                    if let Err(failure) = self.drive(sender.epoch, handle) {
                        sender.refuse(&self.mesh, failure);
                    }
                }
                Job::Wake => {
                    for epoch in self.parts.keys().copied().collect::<Vec<_>>() {
                        self.drive(epoch, |_| Ok(())).ok();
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
        epoch: Epoch,
        input: impl FnOnce(&mut LoadedShard<B>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let part = self.parts.get_mut(&epoch).ok_or_else(outdated)?;
        catch_unwind(AssertUnwindSafe(|| input(part).map(|()| part.work()))).unwrap_or_else(|_| {
            self.parts.remove(&epoch);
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
    epoch: Epoch,
    awaited: Awaited,
}

enum Awaited {
    Step(u64),
    Call(DeviceId, u64),
    Nothing,
}

impl Sender {
    fn of(Envelope { from, body }: &Envelope) -> Self {
        let (epoch, awaited) = match body {
            Body::Step(step) => (step.epoch, Awaited::Step(step.id)),
            Body::ExpertCall(call) => {
                let stage = DeviceId { node: *from, number: call.stage_device };
                (call.epoch, Awaited::Call(stage, call.id))
            }
            Body::ExpertReply(reply) => (reply.epoch, Awaited::Nothing),
            _ => (None, Awaited::Nothing),
        };
        Self { epoch: epoch.unwrap_or_default(), awaited }
    }

    fn refuse(self, mesh: &Mesh, failure: Failure) {
        match self.awaited {
            Awaited::Step(id) => refuse(mesh, self.epoch, id, failure),
            Awaited::Call(DeviceId { node, number: stage_device }, id) => {
                let epoch = Some(self.epoch);
                let failure = Some(failure);
                let reply = ExpertReply { epoch, id, failure, stage_device, ..Default::default() };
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
