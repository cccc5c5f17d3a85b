//! Requests to the hub about one repository. Each has a deadline, and each error a remedy.

use std::{
    error::Error,
    fmt,
    fs::{self, File},
    io::Write,
    ops::Range,
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use hf_hub::{
    HFClient, HFError, HFRepository, RepoTypeModel,
    progress::{DownloadEvent, ProgressEvent, ProgressHandler},
    repository::RepoTreeEntry,
};
use tokio::{sync::watch, time::timeout};

use super::{WeightsError, choice::Listing, source::is_commit};

/// For a question to the hub's API.
const ANSWER: Duration = Duration::from_secs(30);
/// For the next bytes of a file. A mirror may fetch all of it before it sends any.
const STALL: Duration = Duration::from_secs(300);

/// The most that one request fetches. Given a whole file in the hub's Xet storage, hf-hub buffers
/// gigabytes of it, which would pass a node's memory cap; and it cannot resume.
pub(super) const PIECE_BYTES: u64 = if cfg!(test) { 32 << 10 } else { 64 << 20 };

/// Where the Hugging Face hub and its cache are.
#[derive(Clone)]
pub struct HubConfig {
    /// The hub's URL, as in `HF_ENDPOINT`.
    pub endpoint: String,
    /// For private and gated repositories. Without one, hf-hub uses the user's stored login.
    pub token: Option<String>,
    /// The cache that Python's client uses too, as in `HF_HUB_CACHE`.
    pub cache_dir: PathBuf,
}

impl fmt::Debug for HubConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HubConfig")
            .field("endpoint", &self.endpoint)
            .field("cache_dir", &self.cache_dir)
            .finish_non_exhaustive()
    }
}

pub(super) struct HubClient {
    repository: HFRepository<RepoTypeModel>,
    repo: String,
    endpoint: String,
}

impl HubClient {
    pub(super) fn new(config: &HubConfig, repo: &str) -> Result<Self, WeightsError> {
        let mut builder =
            HFClient::builder().endpoint(&config.endpoint).cache_dir(&config.cache_dir);
        if let Some(token) = &config.token {
            builder = builder.token(token);
        }
        let client = builder.build().map_err(|error| {
            let (endpoint, cause) = (&config.endpoint, root_cause(&error));
            WeightsError::Invalid(format!(
                "cannot use the hub at {endpoint}: {cause}; check HF_ENDPOINT"
            ))
        })?;
        let (owner, name) = hf_hub::split_id(repo);
        let repository = client.model(owner, name);
        Ok(Self { repository, repo: repo.to_owned(), endpoint: config.endpoint.clone() })
    }

    /// The commit that `main` is at.
    pub(super) async fn main(&self) -> Result<String, WeightsError> {
        // With a revision named, hf-hub would blame that for a repository that does not exist.
        let info = self.within(ANSWER, self.repository.info().send()).await?;
        info.sha.filter(|sha| is_commit(sha)).ok_or_else(|| self.unavailable("it named no commit"))
    }

    pub(super) async fn listing(&self, commit: &str) -> Result<Listing, WeightsError> {
        let list = async {
            let entries = self.repository.list_tree().revision(commit).recursive(true).send()?;
            let files = entries.try_filter_map(async |entry| match entry {
                RepoTreeEntry::File { path, size, .. } if stays_inside(&path) => {
                    Ok(Some((path, size)))
                }
                _ => Ok(None),
            });
            files.try_collect().await
        };
        self.within(ANSWER, list).await
    }

    /// A file's first bytes, of which there are more than `bytes` if the server ignores ranges.
    pub(super) async fn start_of(
        &self,
        commit: &str,
        name: &str,
        bytes: u64,
    ) -> Result<Vec<u8>, WeightsError> {
        let (mut body, mut start) = (self.range(commit, name, 0..bytes).await?, Vec::new());
        while start.len() as u64 <= bytes
            && let Some(chunk) = self.within(STALL, body.try_next()).await?
        {
            start.extend_from_slice(&chunk);
        }
        if (start.len() as u64) < bytes { Err(self.cut_short(name)) } else { Ok(start) }
    }

    /// Some bytes of a file, from a server that honours ranges.
    pub(super) async fn exactly(
        &self,
        commit: &str,
        name: &str,
        range: Range<u64>,
    ) -> Result<Bytes, WeightsError> {
        let len = (range.end - range.start) as usize;
        let (mut body, mut bytes) = (self.range(commit, name, range).await?, Vec::new());
        while let Some(chunk) = self.within(STALL, body.try_next()).await? {
            bytes.extend_from_slice(&chunk);
            if bytes.len() > len {
                return Err(self.unavailable("it ignores ranges, so run `covey model pull` first"));
            }
        }
        if bytes.len() < len { Err(self.cut_short(name)) } else { Ok(bytes.into()) }
    }

    /// Fills `partial` up to `size`, a piece at a time, from wherever an earlier try stopped. A
    /// server that ignores ranges sends the whole file as the first piece.
    pub(super) async fn resume(
        &self,
        commit: &str,
        name: &str,
        size: u64,
        partial: &Path,
        progress: impl Fn(u64),
    ) -> Result<(), WeightsError> {
        let unstored = |error| self.explain(HFError::Io(error));
        let mut done = partial.metadata().map_or(0, |found| found.len());
        if done > 0 && self.start_of(commit, name, 1).await?.len() > 1 {
            fs::remove_file(partial).map_err(unstored)?;
            done = 0;
        }
        let mut file = File::options().create(true).append(true).open(partial).map_err(unstored)?;
        while done < size {
            let end = size.min(done + PIECE_BYTES);
            let mut body = self.range(commit, name, done..end).await?;
            while done <= size
                && let Some(chunk) = self.within(STALL, body.try_next()).await?
            {
                file.write_all(&chunk).map_err(unstored)?;
                done += chunk.len() as u64;
                progress(done);
            }
            if done < end {
                return Err(self.cut_short(name));
            }
        }
        file.sync_all().map_err(unstored)
    }

    async fn range(
        &self,
        commit: &str,
        name: &str,
        range: Range<u64>,
    ) -> Result<BoxStream<'static, Result<Bytes, HFError>>, WeightsError> {
        let request = self.repository.download_file_stream().filename(name).revision(commit);
        let (_, body) = self.within(STALL, request.range(range).send()).await?;
        Ok(body.boxed())
    }

    fn cut_short(&self, name: &str) -> WeightsError {
        self.unavailable(format!("{name} ended early"))
    }

    /// Puts a file in the cache. `progress` gets the bytes so far.
    pub(super) async fn download(
        &self,
        commit: &str,
        name: &str,
        progress: impl Fn(u64),
    ) -> Result<(), WeightsError> {
        let (sender, mut done) = watch::channel(0);
        let request = self.repository.download_file().filename(name).revision(commit);
        let mut download = Box::pin(request.progress(Meter(sender)).send());
        loop {
            tokio::select! {
                biased;
                result = &mut download => return result.map(drop).map_err(|e| self.explain(e)),
                moved = timeout(STALL, done.changed()) => match moved {
                    Ok(_) => progress(*done.borrow_and_update()),
                    Err(_) => return Err(self.silent(STALL)),
                },
            }
        }
    }

    async fn within<T>(
        &self,
        limit: Duration,
        request: impl Future<Output = Result<T, HFError>>,
    ) -> Result<T, WeightsError> {
        let result = timeout(limit, request).await.map_err(|_| self.silent(limit))?;
        result.map_err(|error| self.explain(error))
    }

    fn explain(&self, error: HFError) -> WeightsError {
        let repo = &self.repo;
        match error {
            // The hub answers alike for a repository that is absent and one that is hidden.
            HFError::RepoNotFound { .. } | HFError::AuthRequired { .. } => {
                WeightsError::NotFound(format!(
                    "{repo} is not on the hub, or is private or gated; check the name, or set \
                     HF_TOKEN to a token that may read it"
                ))
            }
            HFError::Forbidden { .. } => WeightsError::NotFound(format!(
                "the hub refuses access to {repo}; check the name, accept the model's terms at \
                 {}/{repo}, and set HF_TOKEN",
                self.endpoint
            )),
            HFError::RevisionNotFound { .. } | HFError::EntryNotFound { .. } => {
                WeightsError::NotFound(format!("{error}; load the model again"))
            }
            HFError::CacheLockTimeout { .. } => WeightsError::Unavailable(format!(
                "another program is downloading {repo}; try again when it has finished"
            )),
            HFError::Io(error) => WeightsError::Unavailable(format!(
                "cannot store {repo} in the hub cache: {error}; make room, or set HF_HUB_CACHE"
            )),
            error => self.unavailable(root_cause(&error)),
        }
    }

    fn silent(&self, limit: Duration) -> WeightsError {
        self.unavailable(format!("nothing came for {} s", limit.as_secs()))
    }

    pub(super) fn unavailable(&self, cause: impl fmt::Display) -> WeightsError {
        WeightsError::Unavailable(format!(
            "cannot get {} from {}: {cause}; check the network and try again, or give a path",
            self.repo, self.endpoint
        ))
    }
}

/// "Connection refused" says more than the "error sending request" that wraps it.
fn root_cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

/// A listed name becomes a path in the cache.
fn stays_inside(name: &str) -> bool {
    !name.contains(['\\', ':']) && name.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

struct Meter(watch::Sender<u64>);

impl ProgressHandler for Meter {
    fn on_progress(&self, event: &ProgressEvent) {
        let done = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().map(|file| file.bytes_completed).sum()
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed, ..
            }) => *bytes_completed,
            _ => return,
        };
        self.0.send_if_modified(|before| {
            let moved = done > *before;
            *before = done.max(*before);
            moved
        });
    }
}
