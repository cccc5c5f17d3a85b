//! A device as stages use it: its backend, its memory and its compute thread.

use std::{io, path::Path, sync::Arc};

use actix::{Actor, Addr, ArbiterHandle};
use covey_backend::{Backend, Route};
use covey_cpu::Cpu;
use covey_device::Device;
use covey_proto::Failure;

use super::{
    compute::Compute, orders::Assignment, runner::StageRunner, shard::Weights,
    timing_cache::TimingCache,
};
use crate::{
    budget::Budget,
    experts::{OwnExperts, Store},
    kv::KvOwner,
    mesh::Mesh,
};

/// Replaces the contents of its argument with routes that have come by now.
pub(crate) type LaterRoutes = Box<dyn FnOnce(&mut Vec<Route>) + Send>;

/// What a stage needs of a backend beyond its operations. The defaults are those of one that does
/// each at once, and never fails.
pub(crate) trait Engine: Backend + Sized {
    type Experts: OwnExperts<Self>;

    /// The name of its compute thread.
    const THREAD: &str;

    /// The backend on the same device for another model.
    fn for_model(self: &Arc<Self>) -> Arc<Self> {
        Arc::clone(self)
    }

    /// Whether weights that are in memory can be made to suit an order.
    fn can_keep(_: &Weights<Self>, _: &Assignment) -> bool {
        true
    }

    /// Makes whatever a stage's steps would otherwise make on their way.
    fn warm_up(_: &mut StageRunner<Self>, _: &Weights<Self>) -> Result<(), Failure> {
        Ok(())
    }

    /// Waits for the operations so far, and says whether their results can be trusted.
    fn check(&self) -> Result<(), Failure> {
        Ok(())
    }

    /// Reads routes and the rows that they are of, with one wait.
    fn read_routed(
        &self,
        (input, routes): (&Self::Buffer, &Self::Routes),
        choices: &mut Vec<Route>,
        rows: &mut Vec<f32>,
    ) {
        self.read_routes(routes, choices);
        self.read(input, rows);
    }

    /// Has routes come with the next wait, if to read them now would take one.
    fn routes_later(self: &Arc<Self>, _: &Self::Routes) -> Option<LaterRoutes> {
        None
    }
}

impl Engine for Cpu {
    type Experts = Store;

    const THREAD: &str = "covey-compute";
}

/// One of a node's devices.
pub(super) struct Site<B: Engine> {
    pub backend: Arc<B>,
    pub device: Arc<dyn Device>,
    pub timings: TimingCache,
    pub budget: Budget,
    pub kv: Addr<KvOwner>,
    pub compute: Compute<B>,
}

impl<B: Engine> Site<B> {
    /// Its KV-cache owner runs on `thread`.
    pub fn start(
        backend: Arc<B>,
        device: Arc<dyn Device>,
        budget: Budget,
        data_dir: &Path,
        mesh: &Mesh,
        thread: &ArbiterHandle,
    ) -> io::Result<Arc<Self>> {
        let owner = KvOwner::new(budget.clone());
        let kv = KvOwner::start_in_arbiter(thread, |_| owner);
        let compute = Compute::start(mesh)?;
        let timings = TimingCache::new(data_dir, &device.info().fingerprint);
        Ok(Arc::new(Self { backend, device, timings, budget, kv, compute }))
    }
}
