//! Measured times, stored under a fingerprint of model and device so that each is measured once.
//!
//! The files are only a cache: one that cannot be read is measured again, and one that cannot be
//! written costs no more than that.

use std::{
    fmt, fs, io,
    path::{Path, PathBuf},
};

use covey_backend::KvType;
use covey_cpu::Cpu;
use covey_gpu::Info;
use covey_model::{LayerTime, Timing};
use serde::{Deserialize, Serialize};
use sysinfo::{CpuRefreshKind, RefreshKind, System};
use tempfile::NamedTempFile;

use crate::weights::Digest;

const FORMAT_VERSION: u32 = 1;

pub(super) struct Profiles {
    folder: PathBuf,
    /// All but the model that the times depend on.
    device: String,
}

#[derive(Deserialize, Serialize)]
struct Stored {
    format_version: u32,
    /// For a person who looks at the file.
    device: String,
    /// Each layer's decode and prefill time.
    layers_us: Vec<[f64; 2]>,
    head_us: f64,
}

/// As the system gives it. It may be empty, or padded with spaces.
pub fn cpu_brand() -> String {
    let wanted = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
    let system = System::new_with_specifics(wanted);
    system.cpus().first().map_or("", |core| core.brand()).into()
}

impl Profiles {
    pub fn of_cpu(data_dir: &Path, cpu: &Cpu) -> Self {
        let brand = cpu_brand();
        Self::new(data_dir, format_args!("{brand}, {}, {} threads", cpu.isa(), cpu.threads()))
    }

    pub fn of_gpu(data_dir: &Path, Info { name, driver, features, .. }: &Info) -> Self {
        Self::new(data_dir, format_args!("{name}, {driver}, {features:?}"))
    }

    fn new(data_dir: &Path, device: fmt::Arguments<'_>) -> Self {
        let device = format!("{device}, Covey {}", env!("CARGO_PKG_VERSION"));
        Self { folder: data_dir.join("profiles"), device }
    }

    pub fn load(&self, model: &Digest, kv_type: KvType, layers: usize) -> Option<Timing> {
        let stored = fs::read(self.path(model, kv_type)).ok()?;
        let Stored { format_version, layers_us, head_us, .. } =
            serde_json::from_slice(&stored).ok()?;
        let is_sound = format_version == FORMAT_VERSION
            && layers_us.len() == layers
            && layers_us.iter().flatten().chain([&head_us]).all(|&us| us > 0.0);
        let time = |[decode_us, prefill_us]: [f64; 2]| LayerTime { decode_us, prefill_us };
        is_sound.then(|| Timing { layers: layers_us.into_iter().map(time).collect(), head_us })
    }

    pub fn store(&self, model: &Digest, kv_type: KvType, timing: &Timing) {
        let stored = Stored {
            format_version: FORMAT_VERSION,
            device: self.device.clone(),
            layers_us: timing.layers.iter().map(|time| [time.decode_us, time.prefill_us]).collect(),
            head_us: timing.head_us,
        };
        let write = || -> io::Result<()> {
            fs::create_dir_all(&self.folder)?;
            let mut file = NamedTempFile::new_in(&self.folder)?;
            serde_json::to_writer(&mut file, &stored)?;
            Ok(file.persist(self.path(model, kv_type)).map(drop)?)
        };
        if let Err(error) = write() {
            tracing::warn!("cannot store measured times in {}: {error}", self.folder.display());
        }
    }

    fn path(&self, model: &Digest, kv_type: KvType) -> PathBuf {
        let setting = format!("{FORMAT_VERSION} {kv_type:?} {}", self.device);
        let fingerprint = blake3::keyed_hash(model, setting.as_bytes()).to_hex();
        self.folder.join(format!("{}.json", &fingerprint[..32]))
    }
}
