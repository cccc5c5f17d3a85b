//! Texts become vectors, in any dialect.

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

/// A vector's value, and its digits in a reply that grows by doubling.
const BYTES_PER_DIMENSION: usize = 32;

/// A text's `Submit`, and its copies while it runs.
const SUBMIT_BYTES: usize = 1 << 10;

/// A request's vectors, each of length 1, in the order of its texts.
#[derive(Default)]
pub(crate) struct Embeddings {
    pub model: String,
    pub vectors: Vec<Vec<f32>>,
    pub tokens: usize,
    pub time: Duration,
}

/// A request's texts, ready to submit.
pub(crate) struct Batch {
    model: String,
    submits: Vec<Submit>,
}

pub(crate) fn prepare(
    request: &Request,
    model: &ServedModel,
    text: &Arc<ModelAssets>,
    workspace: &Workspace,
) -> Result<Batch, ApiError> {
    let pooling = text.pooling.map_err(|cause| ApiError::unsupported("model", cause))?;
    let mut submits = Vec::new();
    let mut total = 0;
    let limit = if request.may_cut { model.context as usize } else { usize::MAX };
    for prompt in &request.prompts {
        let tokens = match prompt {
            Prompt::Text(input) if input.is_empty() && !request.may_be_blank => {
                return Err(ApiError::invalid(request.prompt_field, "a text is empty"));
            }
            Prompt::Text(input) => encode_input(input, &text.tokenizer, limit),
            other => encode(other, request.prompt_field, text)?,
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
    Ok(Batch { model: model.name.clone(), submits })
}

/// A document is text, whatever it spells.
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
    /// Submits a few at a time, so that one request never fills the scheduler's queue.
    pub async fn compute(
        batch: Batch,
        actor: &Addr<SequenceActor>,
        lease: &Lease,
    ) -> Result<Self, ApiError> {
        let Batch { model, submits } = batch;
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
                        unfinished = unfinished - 1;
                    }
                    Update::Failed(error) => return Err(error),
                    _ => {}
                }
            }
            all.vectors.append(&mut vectors);
        }
        Ok(Self { time: started.elapsed(), ..all })
    }

    /// Keeps each vector's first dimensions, at length 1 again.
    pub fn shortened(mut self, dimensions: Option<usize>) -> Result<Self, ApiError> {
        let Some(dimensions) = dimensions else { return Ok(self) };
        for vector in &mut self.vectors {
            if dimensions > vector.len() {
                let problem = format_args!("this model's vectors have {}", vector.len());
                return Err(ApiError::invalid("dimensions", problem));
            }
            vector.truncate(dimensions);
            let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt();
            vector.iter_mut().for_each(|value| *value /= length.max(f32::MIN_POSITIVE));
        }
        Ok(self)
    }
}
