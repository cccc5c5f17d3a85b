//! The variables that Hugging Face's clients share.

use std::path::PathBuf;

use anyhow::Result;
use covey_actors::{HubConfig, HubReadSizes, PieceSize, WeightsConfig};

use super::Environment;

const ENDPOINT: &str = "https://huggingface.co";

/// Reads the weight store's settings. A user with no home folder, such as a service, keeps
/// downloads beside the conversions.
pub fn weights(
    environment: &Environment,
    cache_dir: PathBuf,
    disk_bytes: Option<u64>,
) -> Result<WeightsConfig> {
    let user_cache = (environment.path("XDG_CACHE_HOME")?)
        .or_else(|| Some(environment.home.as_ref()?.join(".cache")))
        .unwrap_or_else(|| cache_dir.clone());
    let home = environment.path("HF_HOME")?.unwrap_or_else(|| user_cache.join("huggingface"));
    let login = environment.path("HF_TOKEN_PATH")?.unwrap_or_else(|| home.join("token"));
    let may_use_login = environment.text("HF_HUB_DISABLE_IMPLICIT_TOKEN")?.is_none();
    let hub = HubConfig {
        endpoint: environment.text("HF_ENDPOINT")?.unwrap_or(ENDPOINT).into(),
        token: environment.text("HF_TOKEN")?.map(String::from),
        token_file: may_use_login.then_some(login),
        cache_dir: environment.path("HF_HUB_CACHE")?.unwrap_or_else(|| home.join("hub")),
        read_sizes: HubReadSizes::default(),
    };
    Ok(WeightsConfig { cache_dir, disk_bytes, hub, piece_size: PieceSize::default() })
}
