//! `/v1/models`. Anthropic's API has the same route, so entries have its fields too.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State, rejection::PathRejection},
};
use covey_proto::peer::ServedModel;
use serde_json::{Value, json};

use super::OpenAiError;
use crate::{
    error::ApiError,
    service::{Service, models::state_name},
};

pub(super) async fn list(State(service): State<Arc<Service>>) -> Result<Json<Value>, OpenAiError> {
    let models: Value = service.models.list()?.iter().map(|model| entry(model, &service)).collect();
    Ok(Json(json!({"object": "list", "data": models, "has_more": false})))
}

pub(super) async fn describe(
    State(service): State<Arc<Service>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, OpenAiError> {
    let Path(name) = name.map_err(|cause| ApiError::invalid("model", cause))?;
    Ok(Json(entry(&service.models.find(Some(&name))?, &service)))
}

fn entry(model: &ServedModel, service: &Service) -> Value {
    json!({
        "id": model.name,
        "object": "model",
        "created": service.started_unix_s,
        "owned_by": "covey",
        "type": "model",
        "display_name": model.name,
        "created_at": service.started_at,
        "lifecycle": "active",
        "state": state_name(model.state()),
        // Clients look for this name of vLLM's. The value is unknown until the model has a plan.
        "max_model_len": (model.context > 0).then_some(model.context),
    })
}
