//! `/api/embed`, and the older `/api/embeddings`.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use serde::Serialize;
use serde_json::{Value, json};

use super::OllamaError;
use crate::{
    embedding::{Embeddings, read},
    http::fields::Fields,
    service::Service,
};

#[derive(Serialize)]
struct Embedded {
    model: String,
    embeddings: Vec<Vec<f32>>,
    total_duration: u64,
    load_duration: u64,
    prompt_eval_count: usize,
}

pub(super) async fn many(
    State(service): State<Arc<Service>>,
    request: Request,
) -> Result<Response, OllamaError> {
    let (embeddings, dimensions) = service.embed(request, |mut it| read(&mut it, "input")).await?;
    let write = move || {
        let Embeddings { model, vectors, tokens, time } = embeddings.shortened(dimensions)?;
        let reply = Embedded {
            model,
            embeddings: vectors,
            total_duration: time.as_nanos() as u64,
            load_duration: 0,
            prompt_eval_count: tokens,
        };
        Ok(Json(reply).into_response())
    };
    Ok(service.off_thread(write).await?)
}

pub(super) async fn one(
    State(service): State<Arc<Service>>,
    request: Request,
) -> Result<Json<Value>, OllamaError> {
    let translate = |mut fields: Fields| {
        fields.part("prompt").text()?;
        read(&mut fields, "prompt")
    };
    let (embeddings, dimensions) = service.embed(request, translate).await?;
    Ok(Json(json!({"embedding": embeddings.shortened(dimensions)?.vectors.first()})))
}
