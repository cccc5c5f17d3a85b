//! The one path from a parsed request to its reply, which every dialect shares.
//!
//! A request is tokenized on a worker thread, handed to the actor, and sent to the model's engine. Its
//! tokens come back through the actor, and the request's own task turns them into events.
//!
//! What dialects translate to and from:
//!
//! - `request`, `sampling`: the one request, and its sampling settings.
//! - `event`: the pieces of a reply.
//! - `models`: the cluster's models, found by name.
//! - `admin`: admin calls to the coordinator.
//!
//! On the way in:
//!
//! - `overlong`: rejects a prompt far beyond the context before it is rendered.
//! - `prompt`: renders and tokenizes prompts.
//! - `constraint`: the grammar and the parser for a prompt's output.
//! - `prepare`: puts these together as one `Submit` for each choice.
//! - `embedding`: the same for texts that become vectors.
//!
//! To the coordinator and back:
//!
//! - `sequences`: a request's handle on its sequences.
//! - `actor`: carries messages between requests, the tracker and the mesh.
//! - `tracker`: decides when to submit, resubmit and fail each sequence, with no I/O and no clock.
//! - `observer`: records each sequence's metrics and trace span.
//!
//! On the way out:
//!
//! - `choice`: decodes and parses one choice's tokens.
//! - `validation`: checks finished values against what their grammar could not enforce.
//! - `reply`: merges the choices into one stream of events.

pub(crate) mod actor;
pub(crate) mod admin;
mod choice;
mod constraint;
pub(crate) mod embedding;
pub(crate) mod event;
pub(crate) mod models;
pub(crate) mod observer;
mod overlong;
mod prepare;
mod prompt;
pub(crate) mod reply;
pub(crate) mod request;
pub(crate) mod sampling;
mod sequences;
pub mod tracker;
mod validation;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use actix::Addr;
use axum::extract::Request as HttpRequest;
use covey_memory::{WorkerPool, Workspace};
use covey_proto::peer::ServedModel;
use covey_registry::{ModelAssets, PendingAssets};
use covey_text::ZonedDateTime;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use self::{
    actor::SequenceActor,
    embedding::Embeddings,
    models::{Fallback, Models},
    overlong::BodyOutline,
    prepare::prepare,
    prompt::count,
    reply::Reply,
    request::{Prompt, Request},
};
use crate::{
    config::{AdminCaller, GatewayConfig},
    error::{ApiError, ErrorKind},
    http::{
        body::{Received, receive},
        fields::Fields,
        json::{tree_bytes, value_bytes},
    },
    limits::{MAX_OPEN_REQUESTS, MAX_WRITERS},
};

/// A dialect's parser. It gives the request, and the dialect's own options `F` for the reply.
pub(crate) type Translate<F> = fn(Fields) -> Result<(Request, F), ApiError>;

/// The memory that any request takes while it is prepared, such as for a template's engine.
const BASE_BYTES: usize = 128 << 10;

/// How many copies of a body's parsed JSON exist while a dialect translates it, and how many more
/// while a template renders it.
const TRANSLATED_TREES: usize = 3;
const RENDERED_TREES: usize = 1;

/// The same two counts for the body's text. Each byte of text may become a token of four bytes.
const TRANSLATED_TEXTS: usize = 4;
const RENDERED_TEXTS: usize = 10;

/// If a body would take more memory than this to parse, its messages are counted first.
const MAX_UNCOUNTED_BYTES: usize = 4 << 20;

/// What every dialect's handlers call.
pub(crate) struct Service {
    pub models: Arc<Models>,
    /// How long a stream may be silent before it gets a keep-alive.
    pub keep_alive: Duration,
    /// When the gateway started. Lists of models give it as their date.
    pub started_unix_s: u64,
    /// The same time in RFC 3339's form.
    pub started_at: String,
    admin: AdminCaller,
    actor: Addr<SequenceActor>,
    workers: WorkerPool,
    /// Holds a permit for each request that may be open.
    open: Arc<Semaphore>,
    /// Holds a permit for each large reply that may be serialized at once.
    writing: Arc<Semaphore>,
}

/// What is made of a request once its model's assets are there. It runs on a worker thread.
type Work<T> = fn(&Request, &ServedModel, &Arc<ModelAssets>, &Workspace) -> Result<T, ApiError>;

/// Whether a request's prompts must fit their model's context.
#[derive(Clone, Copy, PartialEq)]
enum PromptLength {
    Bounded,
    Any,
}

enum Attempt<T, F> {
    Prepared(T, F),
    /// The model's tokenizer is still being built.
    Wait(PendingAssets),
}

impl Service {
    pub fn new(config: &GatewayConfig, models: Arc<Models>, actor: Addr<SequenceActor>) -> Self {
        Self {
            admin: config.admin.clone(),
            models,
            keep_alive: config.keep_alive,
            started_unix_s: unix_time_s(),
            started_at: ZonedDateTime::now().timestamp().to_string(),
            actor,
            workers: WorkerPool::default(),
            open: Arc::new(Semaphore::new(MAX_OPEN_REQUESTS)),
            writing: Arc::new(Semaphore::new(MAX_WRITERS)),
        }
    }

    /// Reads, checks, tokenizes and submits a request, and waits for the scheduler to accept it.
    pub async fn generate<F: Send + 'static>(
        &self,
        request: HttpRequest,
        translate: Translate<F>,
    ) -> Result<(Reply, F), ApiError> {
        let open = self.open()?;
        let received = receive(request).await?;
        let lease = received.lease.clone();
        let (prepared, reply_options) =
            self.prepare(received, translate, PromptLength::Bounded, prepare).await?;
        let reply =
            Reply::start(prepared, self.actor.clone(), self.workers.clone(), open, lease).await?;
        Ok((reply, reply_options))
    }

    /// Reads a request, and computes the embedding of each of its prompts.
    pub async fn embed<F: Send + 'static>(
        &self,
        request: HttpRequest,
        translate: Translate<F>,
    ) -> Result<(Embeddings, F), ApiError> {
        let _open = self.open()?;
        let received = receive(request).await?;
        let lease = received.lease.clone();
        let (batch, reply_options) =
            self.prepare(received, translate, PromptLength::Bounded, embedding::prepare).await?;
        Ok((Embeddings::compute(batch, &self.actor, &lease).await?, reply_options))
    }

    fn open(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        self.open.clone().try_acquire_owned().map_err(|_| {
            let message =
                format!("this node has {MAX_OPEN_REQUESTS} requests open; try again shortly");
            ApiError::new(ErrorKind::Overloaded, message)
        })
    }

    /// Counts the tokens of a request's prompt. Nothing is submitted.
    pub async fn count<F: Send + 'static>(
        &self,
        request: HttpRequest,
        translate: Translate<F>,
    ) -> Result<usize, ApiError> {
        let received = receive(request).await?;
        let (tokens, _) = self.prepare(received, translate, PromptLength::Any, count).await?;
        Ok(tokens)
    }

    /// Reads a body that holds no prompt.
    pub async fn read<T: Send + 'static>(
        &self,
        request: HttpRequest,
        take: fn(Fields) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        let Received { body, lease } = receive(request).await?;
        let min_bytes = translation_bytes(&body, 0);
        let read = move |workspace: &Workspace| {
            workspace.reserve(translation_bytes(&body, tree_bytes(&body)?))?;
            take(Fields::parse(&body)?)
        };
        self.workers.run(&lease, min_bytes, read).await
    }

    /// Translates a body and does `work` on the request, on a worker thread.
    ///
    /// A parsed body is many times its own size, so it exists only on the worker. A request that
    /// must wait for a tokenizer leaves its worker and is parsed again later, so it delays no other
    /// model.
    async fn prepare<T: Send + 'static, F: Send + 'static>(
        &self,
        Received { body, lease }: Received,
        translate: Translate<F>,
        length: PromptLength,
        work: Work<T>,
    ) -> Result<(T, F), ApiError> {
        // Counting messages allocates nothing, so the work can start with the base amount.
        let min_bytes = BASE_BYTES;
        let models = self.models.clone();
        let attempt = move |workspace: &Workspace| -> Result<Attempt<T, F>, ApiError> {
            let tree_bytes = tree_bytes(&body)?;
            if length == PromptLength::Bounded
                && tree_bytes > MAX_UNCOUNTED_BYTES
                && let Some(outline) = BodyOutline::read(&body)
                && let Ok(model) =
                    models.find_ready(outline.model.as_deref(), Fallback::DefaultModel)
            {
                outline.check(&model)?;
            }
            workspace.reserve(translation_bytes(&body, tree_bytes))?;
            let (request, reply_options) = translate(Fields::parse(&body)?)?;
            let model = models.find_ready(request.model.as_deref(), request.fallback)?;
            let pending = models.registry.load(&model);
            let Some(assets) = pending.peek().cloned().transpose()? else {
                return Ok(Attempt::Wait(pending));
            };
            if length == PromptLength::Bounded && !request.truncate {
                overlong::check(&request, &model, &assets.tokenizer)?;
            }
            // A body may have much that is never rendered, such as an image in an old result.
            let text_bytes =
                request.prompts.iter().map(prompt_bytes).sum::<usize>().min(body.len());
            workspace.reserve(RENDERED_TREES * tree_bytes + RENDERED_TEXTS * text_bytes)?;
            Ok(Attempt::Prepared(work(&request, &model, &assets, workspace)?, reply_options))
        };
        loop {
            match self.workers.run(&lease, min_bytes, attempt.clone()).await? {
                Attempt::Prepared(prepared, reply_options) => return Ok((prepared, reply_options)),
                Attempt::Wait(pending) => drop(pending.await?),
            }
        }
    }

    /// Serializes a large reply on a thread where it delays no socket and no actor. The request's
    /// lease must already cover the memory.
    pub async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let permit = self.writing.clone().acquire_owned().await;
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work()
        });
        task.await.map_err(|cause| ApiError::new(ErrorKind::Internal, cause))?
    }
}

fn prompt_bytes(prompt: &Prompt) -> usize {
    match prompt {
        Prompt::Chat(chat) => chat.values().map(value_bytes).sum(),
        Prompt::Text(text) => text.len(),
        Prompt::Tokens(tokens) => tokens.len(),
    }
}

fn translation_bytes(body: &[u8], tree_bytes: usize) -> usize {
    BASE_BYTES + TRANSLATED_TREES * tree_bytes + TRANSLATED_TEXTS * body.len()
}

pub(crate) fn unix_time_s() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
