//! `/v1/embeddings`.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use data_encoding::BASE64;
use serde::Serialize;
use serde_json::{Value, json};

use super::OpenAiError;
use crate::{
    dialects::common::options::{read_embedding_request, read_prompts},
    http::fields::Fields,
    service::Service,
};

#[derive(Serialize)]
struct List {
    object: &'static str,
    data: Vec<Item>,
    model: String,
    usage: Value,
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    /// The values as little-endian f32, in Base64.
    Base64(String),
}

/// What a reply must know of its request.
struct ReplyOptions {
    dimensions: Option<usize>,
    is_base64: bool,
}

pub(super) async fn answer(
    State(service): State<Arc<Service>>,
    request: Request,
) -> Result<Response, OpenAiError> {
    let translate = |mut fields: Fields| {
        let format = fields.field("encoding_format");
        let is_base64 = match format.optional_text()? {
            None | Some("float") => false,
            Some("base64") => true,
            Some(_) => return Err(format.expected("float or base64")),
        };
        let prompts = read_prompts(&mut fields, "input")?;
        let (request, dimensions) = read_embedding_request(&mut fields, "input", prompts)?;
        Ok((request, ReplyOptions { dimensions, is_base64 }))
    };
    let (embeddings, ReplyOptions { dimensions, is_base64 }) =
        service.embed(request, translate).await?;
    let write = move || {
        let embeddings = embeddings.shortened(dimensions)?;
        let item = |(index, floats): (usize, Vec<f32>)| {
            let bytes = || floats.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
            let embedding = if is_base64 {
                Vector::Base64(BASE64.encode(&bytes()))
            } else {
                Vector::Floats(floats)
            };
            Item { object: "embedding", index, embedding }
        };
        let data = embeddings.vectors.into_iter().enumerate().map(item).collect();
        let usage = json!({"prompt_tokens": embeddings.tokens, "total_tokens": embeddings.tokens});
        Ok(Json(List { object: "list", data, model: embeddings.model, usage }).into_response())
    };
    Ok(service.run_blocking(write).await?)
}
