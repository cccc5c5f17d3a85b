//! A real stage worker inside this process, for the tests and fuzzers that send it messages.

use std::{path::Path, sync::Arc};

use anyhow::Result;
use covey_actors::{
    Budget, Histories, HubConfig, Mesh, StageConfig, StageWorker, WeightStore, WeightsConfig,
};
use covey_cpu::{Cpu, Isa};
use covey_device::Device;
use covey_proto::peer::StageReport;
use tokio::sync::watch;

/// Starts a weight store, and a stage worker that has one thread and `memory_bytes` for models.
/// The receiver has the worker's reports.
pub fn start_worker(
    mesh: &Mesh,
    data_dir: &Path,
    memory_bytes: u64,
    accelerators: Vec<Arc<dyn Device>>,
) -> Result<(WeightStore, watch::Receiver<Vec<StageReport>>)> {
    let hub = HubConfig { cache_dir: data_dir.join("hub"), ..HubConfig::default() };
    let config = WeightsConfig {
        cache_dir: data_dir.join("cache"),
        disk_bytes: None,
        hub,
        piece_size: Default::default(),
    };
    let weights = WeightStore::start(config, mesh.clone());
    let config = StageConfig {
        cpu: Cpu::new(1, Isa::best())?,
        accelerators,
        budget: Budget::new(memory_bytes),
        histories: Arc::new(Histories::new(data_dir)),
        data_dir: data_dir.to_owned(),
        headroom_bytes: Box::new(|| i64::MAX),
    };
    let reports = StageWorker::launch(config, mesh.clone(), weights.clone())?;
    Ok((weights, reports))
}
