//! Resolves the MODEL argument, which may be a source or the name of a loaded model.

use std::path::Path;

use anyhow::Result;
use covey_actors::{is_named, parse_source};
use covey_proto::{admin::LoadRequest, peer::ModelSource};

use super::connect;
use crate::settings::{LoadFlags, Settings};

/// The source that `model` names.
pub async fn source(settings: &Settings, model: &str, quant: Option<&str>) -> Result<ModelSource> {
    match loaded(settings, model).await {
        Some(source) => Ok(with_quant(source, quant)),
        None => Ok(parse_source(model, quant)?),
    }
}

/// The request to load or plan `model`. A loaded model keeps its name, and also its flags unless
/// others are given.
pub async fn request(settings: &Settings, model: &str, flags: &LoadFlags) -> Result<LoadRequest> {
    if *flags == LoadFlags::default() && loaded(settings, model).await.is_some() {
        return Ok(LoadRequest { name: model.to_owned(), source: None, options: None });
    }
    full_request(settings, model, flags).await
}

/// Like [`request`], but the request always states the source, and has exactly these flags.
pub async fn full_request(
    settings: &Settings,
    model: &str,
    flags: &LoadFlags,
) -> Result<LoadRequest> {
    match loaded(settings, model).await {
        Some(source) => flags.request_for(with_quant(source, flags.quant.as_deref()), model),
        None => flags.request(model),
    }
}

/// The source of the loaded model of this name. A file of that name takes precedence. So does a hub
/// name under which that same model was loaded, since its repository may have been updated.
async fn loaded(settings: &Settings, name: &str) -> Option<ModelSource> {
    if Path::new(name).exists() {
        return None;
    }
    let mut admin = connect::node_if_any(settings, &Default::default()).await.ok()??;
    let models = admin.status().await.ok()?.models;
    let source = models.into_iter().find(|model| model.name == name)?.source?;
    let is_own_source = parse_source(name, None).is_ok_and(|typed| is_named(&source, &typed));
    (!is_own_source).then_some(source)
}

fn with_quant(source: ModelSource, quant: Option<&str>) -> ModelSource {
    ModelSource { quant: quant.map_or(source.quant, str::to_owned), ..source }
}
