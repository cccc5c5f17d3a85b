//! The way from an HTTP request to its reply, which every dialect shares.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use actix::Addr;
use axum::extract::Request as HttpRequest;
use bytes::Bytes;
use covey_proto::peer::ServedModel;
use covey_text::ZonedDateTime;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    AdminCaller, Gateway, GatewayConfig,
    embedding::{self, Embeddings},
    error::{ApiError, ErrorKind},
    http::{access::Access, body::BodyReader, fields::Fields},
    limits::{MAX_OPEN_REQUESTS, MAX_PREPARING},
    metrics::Metrics,
    models::{ModelText, Models, TextBuild},
    prepare::{count, prepare},
    reply::Reply,
    request::Request,
};

/// A dialect's reading of a body: the request, and how the client wants its reply to look.
pub(crate) type Translate<F> = fn(Fields) -> Result<(Request, F), ApiError>;

/// The state of every route.
pub(crate) struct Service {
    pub access: Access,
    pub admin: AdminCaller,
    pub metrics: Arc<Metrics>,
    pub models: Arc<Models>,
    pub keep_alive: Duration,
    pub started_unix_s: u64,
    /// The same time, as RFC 3339 writes it.
    pub started_at: String,
    pub gateway: Addr<Gateway>,
    bodies: BodyReader,
    open: Arc<Semaphore>,
    preparing: Arc<Semaphore>,
}

type Work<T> = fn(&Request, &ServedModel, &Arc<ModelText>) -> Result<T, ApiError>;

enum Attempt<T, F> {
    Prepared(T, F),
    /// The model's tokenizer is still being built.
    Wait(TextBuild),
}

impl Service {
    pub fn new(
        config: &GatewayConfig,
        models: Arc<Models>,
        metrics: Arc<Metrics>,
        gateway: Addr<Gateway>,
    ) -> Self {
        Self {
            access: Access::new(config),
            admin: config.admin.clone(),
            metrics,
            models,
            keep_alive: config.keep_alive,
            started_unix_s: unix_time_s(),
            started_at: ZonedDateTime::now().timestamp().to_string(),
            gateway,
            bodies: BodyReader::new(),
            open: Arc::new(Semaphore::new(MAX_OPEN_REQUESTS)),
            preparing: Arc::new(Semaphore::new(MAX_PREPARING)),
        }
    }

    /// Reads, checks, tokenizes and submits a request, and waits for the scheduler to accept it.
    pub async fn generate<F: Send + 'static>(
        &self,
        request: HttpRequest,
        translate: Translate<F>,
    ) -> Result<(Reply, F), ApiError> {
        let open = self.open()?;
        let (job, format) =
            self.prepare(self.bodies.read(request).await?, translate, prepare).await?;
        Ok((Reply::start(job, self.gateway.clone(), open).await?, format))
    }

    /// The vectors of a request's prompts.
    pub async fn embed<F: Send + 'static>(
        &self,
        request: HttpRequest,
        translate: Translate<F>,
    ) -> Result<(Embeddings, F), ApiError> {
        let _open = self.open()?;
        let body = self.bodies.read(request).await?;
        let (submits, format) = self.prepare(body, translate, embedding::prepare).await?;
        Ok((Embeddings::compute(submits, &self.gateway).await?, format))
    }

    fn open(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        self.open.clone().try_acquire_owned().map_err(|_| {
            let message = format!("this node has {MAX_OPEN_REQUESTS} requests open; try again");
            ApiError::new(ErrorKind::Overloaded, message)
        })
    }

    /// The length of a request's prompt. Nothing is submitted.
    pub async fn count<F: Send + 'static>(
        &self,
        request: HttpRequest,
        translate: Translate<F>,
    ) -> Result<usize, ApiError> {
        Ok(self.prepare(self.bodies.read(request).await?, translate, count).await?.0)
    }

    /// Reads a body that holds no prompt.
    pub async fn read<T: Send + 'static>(
        &self,
        request: HttpRequest,
        take: fn(Fields) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        let body = self.bodies.read(request).await?;
        self.off_thread(move || take(Fields::parse(&body)?)).await
    }

    /// A parsed body is many times its size, so it exists only under a permit. A request that must
    /// wait for a tokenizer gives the permit back and is parsed again, and so delays no other model.
    async fn prepare<T: Send + 'static, F: Send + 'static>(
        &self,
        body: Bytes,
        translate: Translate<F>,
        work: Work<T>,
    ) -> Result<(T, F), ApiError> {
        loop {
            let (body, models) = (body.clone(), self.models.clone());
            let attempt = self.off_thread(move || {
                let (request, format) = translate(Fields::parse(&body)?)?;
                let model = models.find_ready(request.model.as_deref(), request.fallback)?;
                let build = models.text(&model);
                Ok(match build.peek().cloned() {
                    Some(text) => Attempt::Prepared(work(&request, &model, &text?)?, format),
                    None => Attempt::Wait(build),
                })
            });
            match attempt.await? {
                Attempt::Prepared(job, format) => return Ok((job, format)),
                Attempt::Wait(build) => drop(build.await?),
            }
        }
    }

    /// Runs work whose time grows with a request's size where it delays no socket and no actor.
    /// The permit goes with the work, which a hang-up does not interrupt.
    pub async fn off_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let permit = self.preparing.clone().acquire_owned().await;
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work()
        });
        task.await.map_err(|cause| ApiError::new(ErrorKind::Internal, cause))?
    }
}

pub(crate) fn unix_time_s() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
