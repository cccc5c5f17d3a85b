//! Measured layer times, stored under a fingerprint of model and device so that each is measured once.
//!
//! The files are only a cache. One that cannot be read or written costs no more than another
//! measurement.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use covey_backend::KvType;
use covey_model::{DepthTime, LayerTime, Timing};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::weights::Digest;

const FORMAT_VERSION: u32 = 2;

/// The stored times of a node's devices.
pub(super) struct TimingCache {
    folder: PathBuf,
}

/// Everything that some times depend on.
#[derive(Clone, Copy)]
pub(super) struct TimingKey<'a> {
    pub device_fingerprint: &'a str,
    pub model: &'a Digest,
    pub kv_type: KvType,
}

impl TimingKey<'_> {
    fn device(&self) -> String {
        format!("{}, Covey {}", self.device_fingerprint, env!("CARGO_PKG_VERSION"))
    }
}

#[derive(Deserialize, Serialize)]
struct StoredTiming {
    format_version: u32,
    /// The device is named for a person who looks at the file, and is never read back.
    device: String,
    /// The decode time and the prefill time of each layer.
    layers_us: Vec<[f64; 2]>,
    /// What each cached token adds to those two times.
    cached_token_us: Vec<[f64; 2]>,
    head_us: f64,
}

impl TimingCache {
    pub fn new(data_dir: &Path) -> Self {
        Self { folder: data_dir.join("profiles") }
    }

    /// Returns a model's stored times, if there are sound ones for `layer_count` layers.
    pub fn load(&self, key: TimingKey<'_>, layer_count: usize) -> Option<Timing> {
        let json = fs::read(self.path(key)).ok()?;
        let StoredTiming { format_version, layers_us, cached_token_us, head_us, .. } =
            serde_json::from_slice(&json).ok()?;
        let is_sound = format_version == FORMAT_VERSION
            && layers_us.len() == layer_count
            && layers_us.iter().flatten().chain([&head_us]).all(|&us| us > 0.0)
            && cached_token_us.len() == layer_count
            && cached_token_us.iter().flatten().all(|&us| us >= 0.0);
        let depths = cached_token_us.into_iter();
        let depths = depths.map(|[decode_us, prefill_us]| DepthTime { decode_us, prefill_us });
        let time = |([decode_us, prefill_us], per_cached_token): ([f64; 2], _)| LayerTime {
            decode_us,
            prefill_us,
            per_cached_token,
        };
        let layers = layers_us.into_iter().zip(depths).map(time).collect();
        is_sound.then_some(Timing { layers, head_us })
    }

    pub fn store(&self, key: TimingKey<'_>, timing: &Timing) {
        let depths = timing.layers.iter().map(|time| time.per_cached_token);
        let stored = StoredTiming {
            format_version: FORMAT_VERSION,
            device: key.device(),
            layers_us: timing.layers.iter().map(|time| [time.decode_us, time.prefill_us]).collect(),
            cached_token_us: depths.map(|time| [time.decode_us, time.prefill_us]).collect(),
            head_us: timing.head_us,
        };
        let write = || -> io::Result<()> {
            fs::create_dir_all(&self.folder)?;
            let mut file = NamedTempFile::new_in(&self.folder)?;
            serde_json::to_writer(&mut file, &stored)?;
            file.persist(self.path(key))?;
            Ok(())
        };
        if let Err(error) = write() {
            tracing::warn!("cannot store measured times in {}: {error}", self.folder.display());
        }
    }

    fn path(&self, key: TimingKey<'_>) -> PathBuf {
        let setting = format!("{FORMAT_VERSION} {:?} {}", key.kv_type, key.device());
        let fingerprint = blake3::keyed_hash(key.model, setting.as_bytes()).to_hex();
        self.folder.join(format!("{}.json", &fingerprint[..32]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_of_the_current_format_is_found_and_read() {
        let data_dir = tempfile::tempdir().unwrap();
        let folder = data_dir.path().join("profiles");
        fs::create_dir(&folder).unwrap();
        let model = [7; 32];
        let version = env!("CARGO_PKG_VERSION");
        let setting = format!("2 Packed([Q8_0, Kvarn(4)]) Chip, avx2, 2 threads, Covey {version}");
        let name = &blake3::keyed_hash(&model, setting.as_bytes()).to_hex()[..32];
        let json = r#"{"format_version":2,"device":"Chip","layers_us":[[3.0,2.0]],
            "cached_token_us":[[0.5,0.25]],"head_us":5.0}"#;
        fs::write(folder.join(format!("{name}.json")), json).unwrap();

        let cache = TimingCache::new(data_dir.path());
        let kv_type = "q8_0/kvarn4".parse().unwrap();
        let key = TimingKey { device_fingerprint: "Chip, avx2, 2 threads", model: &model, kv_type };
        let per_cached_token = DepthTime { decode_us: 0.5, prefill_us: 0.25 };
        let layers = vec![LayerTime { decode_us: 3.0, prefill_us: 2.0, per_cached_token }];
        assert_eq!(cache.load(key, 1), Some(Timing { layers, head_us: 5.0 }));
        assert_eq!(cache.load(key, 2), None);
    }
}
