//! `/api/embed`, and the older `/api/embeddings`.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use serde::Serialize;
use serde_json::{Value, json};

use super::{OllamaError, read::is_empty};
use crate::{
    dialects::common::options::{read_embedding_request, read_prompts},
    error::ApiError,
    http::fields::Fields,
    service::{
        Service,
        embedding::Embeddings,
        request::{self, Prompt},
    },
};

#[derive(Serialize)]
struct Embedded {
    model: String,
    embeddings: Vec<Vec<f32>>,
    total_duration: u64,
    load_duration: u64,
    prompt_eval_count: usize,
}

/// Reads the body of `/api/embed`. Every text of a list gets a vector, even an empty text. No input
/// at all asks only that the model be loaded.
fn read_many(mut fields: Fields) -> Result<(request::Request, Option<usize>), ApiError> {
    let input = fields.field("input");
    let has_input = !input.is_absent() && !is_empty(input.value);
    let prompts = if has_input { read_prompts(&mut fields, "input")? } else { Vec::new() };
    let truncate = fields.take("truncate")?.unwrap_or(true);
    let (request, dimensions) = read_embedding_request(&mut fields, "input", prompts)?;
    Ok((request::Request { truncate, allow_empty: true, ..request }, dimensions))
}

pub(super) async fn many(
    State(service): State<Arc<Service>>,
    request: Request,
) -> Result<Response, OllamaError> {
    let (embeddings, dimensions) = service.embed(request, read_many).await?;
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
    Ok(service.run_blocking(write).await?)
}

pub(super) async fn one(
    State(service): State<Arc<Service>>,
    request: Request,
) -> Result<Json<Value>, OllamaError> {
    let translate = |mut fields: Fields| {
        let text = fields.take::<String>("prompt")?.filter(|text| !text.is_empty());
        read_embedding_request(&mut fields, "prompt", Vec::from_iter(text.map(Prompt::Text)))
    };
    let (embeddings, dimensions) = service.embed(request, translate).await?;
    let vector = embeddings.shortened(dimensions)?.vectors.pop().unwrap_or_default();
    Ok(Json(json!({"embedding": vector})))
}
