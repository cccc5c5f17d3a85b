//! Computes embeddings, for any dialect.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use actix::Addr;
use covey_memory::{Lease, Priority, Workspace};
use covey_proto::peer::{Pooling, ServedModel, Submit};
use covey_registry::{ModelAssets, generation::GenerationConfig};
use covey_text::Tokenizer;

use super::{
    actor::{ChoiceUpdate, SequenceActor},
    prompt::{BYTES_PER_TOKEN, check_total, encode, fit},
    request::{Prompt, Request},
    sampling::SamplingOptions,
    sequences::Sequences,
    tracker::Update,
};
use crate::{error::ApiError, limits::MAX_CHOICES};

/// The memory of one value of a vector, with its digits in a reply whose buffer grows by doubling.
const BYTES_PER_DIMENSION: usize = 32;

/// The memory of one text's `Submit`, and of its copies while it runs.
const SUBMIT_BYTES: usize = 1 << 10;

/// A request's vectors, normalized to length 1, in the order of its texts.
#[derive(Default)]
pub(crate) struct Embeddings {
    pub model: String,
    pub vectors: Vec<Vec<f32>>,
    pub tokens: usize,
    pub time: Duration,
}

/// A request's texts, ready to submit.
pub(crate) struct EmbeddingBatch {
    model: String,
    submits: Vec<Submit>,
}

pub(crate) fn prepare(
    request: &Request,
    model: &ServedModel,
    assets: &Arc<ModelAssets>,
    workspace: &Workspace,
) -> Result<EmbeddingBatch, ApiError> {
    let pooling = assets.pooling.map_err(|cause| ApiError::unsupported("model", cause))?;
    let mut submits = Vec::new();
    let mut total = 0;
    let limit = if request.truncate { model.context as usize } else { usize::MAX };
    for prompt in &request.prompts {
        let tokens = match prompt {
            Prompt::Text(input) if input.is_empty() && !request.allow_empty => {
                return Err(ApiError::invalid(request.prompt_field, "a text is empty"));
            }
            Prompt::Text(input) => encode_input(input, &assets.tokenizer, limit),
            other => encode(other, request.prompt_field, assets)?,
        };
        fit(request, tokens.len(), model)?;
        total += tokens.len();
        check_total(request, total)?;
        workspace.keep(SUBMIT_BYTES + BYTES_PER_TOKEN * tokens.len())?;
        submits.push(Submit {
            model: model.name.clone(),
            header_digest: model.header_digest.clone(),
            prompt: tokens,
            sampling: Some(SamplingOptions::default().resolve(&GenerationConfig::default())),
            // In a decoder only the last token has seen all the others.
            pooling: pooling.unwrap_or(Pooling::Last).into(),
            ..Submit::default()
        });
    }
    Ok(EmbeddingBatch { model: model.name.clone(), submits })
}

/// Tokenizes a document, and truncates it to `limit` tokens. The spelling of a control token in it
/// is plain text.
fn encode_input(input: &str, tokenizer: &Tokenizer, limit: usize) -> Vec<u32> {
    let eos = tokenizer.added_eos();
    let tokens = tokenizer.added_bos().into_iter().chain(tokenizer.encode_text(input));
    let room = limit.saturating_sub(usize::from(eos.is_some()));
    let mut tokens: Vec<_> = tokens.take(room).chain(eos).collect();
    if tokens.is_empty() {
        // A vector is made from at least one token, and this one says that the text has ended.
        tokens.push(tokenizer.end_tokens().first().copied().unwrap_or(0));
    }
    tokens
}

impl Embeddings {
    /// Runs the batch in waves, so that one request never fills the scheduler's queue.
    pub async fn compute(
        batch: EmbeddingBatch,
        actor: &Addr<SequenceActor>,
        lease: &Lease,
    ) -> Result<Self, ApiError> {
        let EmbeddingBatch { model, submits } = batch;
        let started = Instant::now();
        let mut all = Self {
            model,
            tokens: submits.iter().map(|submit| submit.prompt.len()).sum(),
            ..Self::default()
        };
        let held_bytes = lease.bytes();
        for wave in submits.chunks(MAX_CHOICES) {
            let mut sequences = Sequences::submit(actor.clone(), wave.to_vec());
            let mut vectors = vec![Vec::new(); wave.len()];
            let mut unfinished = wave.len();
            while unfinished > 0 {
                let ChoiceUpdate { choice, update } = sequences.next().await?;
                match update {
                    Update::Finished(finished) => {
                        // The first vector tells the size of the whole reply.
                        let dimensions = submits.len() * finished.embedding.len();
                        let bytes = held_bytes + dimensions * BYTES_PER_DIMENSION;
                        lease.grow_to(bytes, Priority::of_size(bytes)).await?;
                        vectors[choice] = finished.embedding;
                        unfinished -= 1;
                    }
                    Update::Failed(error) => return Err(error),
                    _ => {}
                }
            }
            all.vectors.append(&mut vectors);
        }
        Ok(Self { time: started.elapsed(), ..all })
    }

    /// Keeps each vector's first `dimensions` values, and normalizes it again.
    pub fn shortened(mut self, dimensions: Option<usize>) -> Result<Self, ApiError> {
        let Some(dimensions) = dimensions else { return Ok(self) };
        for vector in &mut self.vectors {
            if dimensions > vector.len() {
                let problem =
                    format_args!("this model's vectors have only {} dimensions", vector.len());
                return Err(ApiError::invalid("dimensions", problem));
            }
            vector.truncate(dimensions);
            let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt();
            for value in vector {
                *value /= length.max(f32::MIN_POSITIVE);
            }
        }
        Ok(self)
    }
}
