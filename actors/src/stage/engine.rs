//! A device as stages use it: its memory and its compute thread.

use std::{io, path::Path, sync::Arc};

use actix::{Actor, Addr, ArbiterHandle};
use covey_device::Device;

use super::{compute::Compute, timing_cache::TimingCache};
use crate::{budget::Budget, kv::KvOwner, mesh::Mesh};

/// One of a node's devices.
pub(super) struct Site {
    pub device: Arc<dyn Device>,
    pub timings: TimingCache,
    pub budget: Budget,
    pub kv: Addr<KvOwner>,
    pub compute: Compute,
}

impl Site {
    /// Its KV-cache owner runs on `thread`.
    pub fn start(
        compute_thread: &str,
        device: Arc<dyn Device>,
        budget: Budget,
        data_dir: &Path,
        mesh: &Mesh,
        thread: &ArbiterHandle,
    ) -> io::Result<Arc<Self>> {
        let owner = KvOwner::new(budget.clone());
        let kv = KvOwner::start_in_arbiter(thread, |_| owner);
        let compute = Compute::start(mesh, compute_thread)?;
        let timings = TimingCache::new(data_dir, &device.info().fingerprint);
        Ok(Arc::new(Self { device, timings, budget, kv, compute }))
    }
}
