//! The `/cluster` routes, which the dashboard calls. Reading needs any key, and changing needs the
//! admin token.

use axum::{
    Json, Router,
    extract::{Path, Request, State},
    http::HeaderMap,
    response::Response,
    routing::{get, post},
};
use covey_actors::{default_name, parse_source};
use covey_proto::{
    Failure,
    admin::{ExpertUsageRequest, LoadRequest, UnloadRequest},
    peer::{LoadOptions, Split, admin_call::Request as Call, admin_reply::Reply},
};
use futures::StreamExt;
use serde_json::{Value, json};

use super::AppState;
use crate::{
    dialects::{common::deliver::Framing, openai::OpenAiError},
    error::{ApiError, ErrorKind},
    http::fields::Fields,
    report::{self, coverage},
    service::admin::unexpected_reply,
};

/// The number of points sent of a coverage curve. The whole curve of a large model has 20,000.
const CURVE_POINTS: usize = 200;

pub(super) fn routes() -> Router<AppState> {
    Router::new()
        .route("/cluster/access", get(access))
        .route("/cluster/status", get(show_status))
        .route("/cluster/experts/{*model}", get(experts))
        .route("/cluster/load", post(load))
        .route("/cluster/unload", post(unload))
}

async fn access(State(state): State<AppState>, headers: HeaderMap) -> Json<Value> {
    Json(json!({"admin": state.access.is_admin(&headers)}))
}

async fn show_status(State(state): State<AppState>) -> Result<Json<Value>, OpenAiError> {
    Ok(Json(report::status(&state.service.cluster_status().await?)))
}

async fn experts(
    State(state): State<AppState>,
    Path(name): Path<String>,
) -> Result<Json<Value>, OpenAiError> {
    let call = Call::ExpertUsage(ExpertUsageRequest { name: name.clone() });
    let Reply::ExpertUsage(response) = state.service.admin_reply(call).await? else {
        return Err(unexpected_reply().into());
    };
    let describe = move || {
        let mut totals = response.usage.iter().flat_map(|usage| usage.totals());
        let layers = response
            .layers
            .iter()
            .map(|layer| totals.by_ref().take(layer.count as usize).collect());
        let selections: Vec<Vec<u64>> = layers.collect();
        let coverage = coverage::of(&response)
            .map(|curve| coverage::json(&name, &curve, curve.points.len().div_ceil(CURVE_POINTS)));
        Ok(Json(json!({"selections": selections, "coverage": coverage})))
    };
    Ok(state.service.run_blocking(describe).await?)
}

/// Loads a model, and streams each node's progress and then the model or an error. Hanging up does
/// not undo the load.
async fn load(State(state): State<AppState>, request: Request) -> Result<Response, OpenAiError> {
    require_admin(&state, request.headers())?;
    let request = state.service.read(request, read_load).await?;
    let lines = state.service.admin_call(Call::Load(request)).map(|reply| match reply {
        Reply::Progress(progress) => json!({"progress": report::progress(&progress.nodes)}),
        Reply::Model(model) => json!({"model": report::model(&model)}),
        Reply::Failure(failure) => json!({"error": {"message": failure.message}}),
        _ => json!({"error": {"message": unexpected_reply().message}}),
    });
    Ok(Framing::Lines.respond(lines))
}

fn read_load(mut fields: Fields) -> Result<LoadRequest, ApiError> {
    let model = required(&mut fields, "source")?;
    let quant = fields.take::<String>("quant")?;
    let source = parse_source(&model, quant.as_deref()).map_err(Failure::from)?;
    let mut count = |name| {
        Ok::<_, ApiError>(fields.take_integer(name, 1..=u32::MAX.into())?.map(|count| count as u32))
    };
    let mut options = LoadOptions {
        context: count("context")?,
        parallel: count("parallel")?,
        kv_type: fields.take("kv_type")?.filter(|kv_type| kv_type != "f16").unwrap_or_default(),
        ..LoadOptions::default()
    };
    options.set_split(match fields.take::<String>("split")?.as_deref() {
        None | Some("auto") => Split::Auto,
        Some("pipeline") => Split::Pipeline,
        Some("experts") => Split::Experts,
        Some("tensor") => Split::Tensor,
        Some(_) => {
            return Err(ApiError::invalid("split", "expected auto, pipeline, tensor or experts"));
        }
    });
    let name = fields.take("name")?.unwrap_or_else(|| default_name(&source));
    Ok(LoadRequest { name, source: Some(source), options: Some(options) })
}

async fn unload(
    State(state): State<AppState>,
    request: Request,
) -> Result<Json<Value>, OpenAiError> {
    require_admin(&state, request.headers())?;
    let name = state.service.read(request, |mut fields| required(&mut fields, "name")).await?;
    state.service.admin_reply(Call::Unload(UnloadRequest { name })).await?;
    Ok(Json(json!({})))
}

fn required(fields: &mut Fields, name: &str) -> Result<String, ApiError> {
    fields.take(name)?.ok_or_else(|| ApiError::invalid(name, "it is missing"))
}

fn require_admin(state: &AppState, headers: &HeaderMap) -> Result<(), ApiError> {
    if state.access.is_admin(headers) {
        return Ok(());
    }
    let message = "changing the cluster needs the admin token; `covey node token` prints it";
    Err(ApiError::new(ErrorKind::Forbidden, message))
}
