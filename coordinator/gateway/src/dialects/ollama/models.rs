//! `/api/tags`, `/api/ps`, `/api/show` and `/api/pull`.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use covey_proto::{
    admin::{LoadRequest, Model},
    peer::{
        HubModel, ModelSource, ModelState, ServedModel, admin_call, admin_reply::Reply,
        model_source::Place,
    },
};
use covey_registry::ModelAssets;
use futures::{StreamExt, stream, stream::BoxStream};
use serde_json::{Value, json};

use super::{OllamaError, now};
use crate::{
    dialects::common::deliver::Framing,
    error::{ApiError, ErrorKind},
    http::fields::Fields,
    service::{
        Service,
        admin::unexpected_reply,
        models::{Fallback, untagged},
    },
};

/// The expiry date by which Ollama says that a model stays loaded.
const NEVER: &str = "2999-01-01T00:00:00Z";

pub(super) async fn tags(State(service): State<Arc<Service>>) -> Result<Json<Value>, OllamaError> {
    let models: Value = service.models.list()?.iter().map(|model| entry(model, &service)).collect();
    Ok(Json(json!({"models": models})))
}

pub(super) async fn running(
    State(service): State<Arc<Service>>,
) -> Result<Json<Value>, OllamaError> {
    let models = service.models.list()?;
    // If the status is late, the models are listed without their sizes in memory.
    let placed = service.cluster_status().await.unwrap_or_default().models;
    let models = models.iter().filter(|model| model.state() == ModelState::Ready).map(|model| {
        let mut entry = entry(model, &service);
        entry["size_vram"] = 0.into();
        if let Some(placed) = placed.iter().find(|placed| placed.name == model.name) {
            entry["size"] = held_bytes(placed, |_| true).into();
            entry["size_vram"] = held_bytes(placed, |device| device != "cpu").into();
        }
        entry["expires_at"] = NEVER.into();
        entry["context_length"] = model.context.into();
        entry
    });
    Ok(Json(json!({"models": models.collect::<Value>()})))
}

/// The memory that a model's weights and KV take on the devices that `counts` picks by name.
fn held_bytes(model: &Model, counts: fn(&str) -> bool) -> u64 {
    let stages = model.stages.iter().filter(|stage| counts(&stage.device));
    let workers = model.expert_workers.iter().filter(|worker| counts(&worker.device));
    let stage_bytes = stages.map(|stage| stage.weight_bytes + stage.kv_bytes);
    stage_bytes.chain(workers.map(|worker| worker.bytes.min(worker.cache_bytes))).sum()
}

/// Describes a model in a list. A list does not wait for headers, so a model that is still loading
/// may lack its details.
fn entry(model: &ServedModel, service: &Service) -> Value {
    let assets = service.models.registry.get(model);
    let digest: String = model.header_digest.iter().map(|byte| format!("{byte:02x}")).collect();
    let tag = if model.name.contains(':') { "" } else { ":latest" };
    let name = format!("{}{tag}", model.name);
    json!({
        "name": name, "model": name, "modified_at": service.started_at,
        "size": assets.as_ref().map_or(0, |assets| assets.summary.weight_bytes), "digest": digest,
        "details": details(assets.as_deref()),
    })
}

fn details(assets: Option<&ModelAssets>) -> Value {
    let family = assets.map_or("", |assets| &assets.summary.architecture);
    let size = assets.map(|assets| match assets.summary.parameters as f64 {
        count if count >= 1e9 => format!("{:.1}B", count / 1e9),
        count => format!("{:.0}M", count / 1e6),
    });
    json!({
        "parent_model": "", "format": "gguf", "family": family, "families": [family],
        "parameter_size": size.unwrap_or_default(),
        "quantization_level": assets.map_or("", |assets| &assets.summary.weight_type),
    })
}

pub(super) async fn show(
    State(service): State<Arc<Service>>,
    request: Request,
) -> Result<Json<Value>, OllamaError> {
    let name = service.read(request, |mut fields| model_name(&mut fields)).await?;
    let model = service.models.find(Some(&name))?;
    let assets = service.models.registry.load(&model).await.map_err(ApiError::from)?;
    let markup = |has_tools| assets.template.as_ref().map(|template| template.markup(has_tools));
    let capabilities = [
        ("completion", true),
        ("tools", markup(true).is_ok_and(|markup| markup.tool_format().is_some())),
        ("thinking", markup(false).is_ok_and(|markup| markup.reasoning_format().is_some())),
        ("embedding", assets.pooling.is_ok_and(|pooling| pooling.is_some())),
    ];
    let capabilities: Value =
        capabilities.into_iter().filter_map(|(name, has)| has.then_some(name)).collect();
    Ok(Json(json!({
        "modelfile": "", "template": "", "parameters": format!("num_ctx {}", model.context),
        "details": details(Some(&assets)), "capabilities": capabilities, "modified_at": now(),
        "model_info": {
            "general.architecture": assets.summary.architecture,
            "general.basename": model.name,
            "general.parameter_count": assets.summary.parameters,
            format!("{}.context_length", assets.summary.architecture): model.context,
        },
    })))
}

/// Reads `model`, which older clients call `name`.
fn model_name(fields: &mut Fields) -> Result<String, ApiError> {
    let names: [Option<String>; 2] = [fields.take("model")?, fields.take("name")?];
    let name = names.into_iter().flatten().find(|name| !name.is_empty());
    name.ok_or_else(|| ApiError::invalid("model", "it is missing"))
}

pub(super) async fn pull(
    State(service): State<Arc<Service>>,
    request: Request,
) -> Result<Response, OllamaError> {
    let read = |mut fields: Fields| Ok((model_name(&mut fields)?, fields.take("stream")?));
    let (name, stream) = service.read(request, read).await?;
    let mut lines = load(&service, &name)?;
    if stream == Some(false) {
        let mut last = Value::Null;
        while let Some(line) = lines.next().await {
            last = line?;
        }
        return Ok(Json(last).into_response());
    }
    let lines = stream::iter([Ok(json!({"status": "pulling manifest"}))]).chain(lines);
    Ok(Framing::Lines
        .respond(lines.map(|line| line.unwrap_or_else(|error| OllamaError(error).body()))))
}

/// Loads a model from the hub, and gives the lines of its progress. A model that is already loaded
/// keeps its flags.
fn load(
    service: &Service,
    name: &str,
) -> Result<BoxStream<'static, Result<Value, ApiError>>, ApiError> {
    let success = || Ok(json!({"status": "success"}));
    match service.models.find_ready(Some(name), Fallback::None) {
        Ok(_) => return Ok(stream::iter([success()]).boxed()),
        Err(error) if error.kind == ErrorKind::UnknownModel => {}
        Err(error) => return Err(error),
    }
    let name = untagged(name);
    let request = LoadRequest { name: name.into(), source: Some(hub_source(name)?), options: None };
    let lines = move |reply| match reply {
        Reply::Progress(progress) => (progress.nodes.into_iter())
            .filter_map(|node| {
                let progress = node.progress?;
                let node = node.node;
                let status = format!("{} on {node}", progress.activity);
                let digest = format!("sha256:{}", blake3::hash(status.as_bytes()));
                Some(Ok(json!({
                    "status": status, "digest": digest,
                    "total": progress.total_bytes, "completed": progress.done_bytes,
                })))
            })
            .collect(),
        Reply::Model(_) => vec![success()],
        Reply::Failure(failure) => vec![Err(failure.into())],
        _ => vec![Err(unexpected_reply())],
    };
    Ok(service
        .admin_call(admin_call::Request::Load(request))
        .map(lines)
        .flat_map(stream::iter)
        .boxed())
}

/// Reads a name as a model on the hub. An API key must never give access to this machine's files.
fn hub_source(name: &str) -> Result<ModelSource, ApiError> {
    let hosts = ["hf.co/", "huggingface.co/"];
    let name = hosts.iter().find_map(|host| name.strip_prefix(host)).unwrap_or(name);
    let (repo, quant) = name.split_once(':').unwrap_or((name, ""));
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric())
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    if !repo.split_once('/').is_some_and(|(owner, repo)| is_word(owner) && is_word(repo)) {
        let problem = "models come from Hugging Face; name one as hf.co/OWNER/REPO[:QUANT]";
        return Err(ApiError::invalid("model", problem));
    }
    let hub = HubModel { repo: repo.into(), revision: String::new() };
    Ok(ModelSource { place: Some(Place::Hub(hub)), quant: quant.into() })
}
