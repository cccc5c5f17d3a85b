//! Suggests what a MODEL that was not found may have been meant to be.

use std::{fs, path::Path};

use anyhow::{Error, anyhow};
use covey_actors::{SourceResolver, WeightsError, is_gguf};
use covey_text::did_you_mean;

use super::connect;
use crate::{client::CallError, settings::Settings, terminal};

/// A folder's entries beyond this many are not looked at.
const MAX_ENTRIES: usize = 1000;

/// Adds "did you mean" to an error, from the loaded names, the cached repositories and the files
/// beside `typed`.
pub async fn add(error: Error, typed: &str, settings: &Settings) -> Error {
    let is_missing = matches!(error.downcast_ref(), Some(WeightsError::NotFound(_)))
        || error.downcast_ref::<CallError>().is_some_and(CallError::is_not_found);
    if !is_missing {
        return error;
    }
    let cached = SourceResolver::new(settings.weights.clone()).cached_repos();
    let loaded = loaded(settings).await.unwrap_or_default();
    let known = [loaded, cached, neighbours(Path::new(typed))].concat();
    anyhow!("{}{}", terminal::describe(&error), did_you_mean(typed, &known))
}

async fn loaded(settings: &Settings) -> Option<Vec<String>> {
    let mut admin = connect::node_if_any(settings, &Default::default()).await.ok()??;
    Some(admin.status().await.ok()?.models.into_iter().map(|model| model.name).collect())
}

fn neighbours(typed: &Path) -> Vec<String> {
    let folder = typed.parent().unwrap_or(typed);
    let entries = fs::read_dir(Path::new(".").join(folder)).into_iter().flatten().flatten();
    let paths = entries.take(MAX_ENTRIES).map(|entry| folder.join(entry.file_name()));
    let models = paths.filter(|path| is_gguf(path) || path.join("config.json").is_file());
    models.map(|path| path.display().to_string()).collect()
}
