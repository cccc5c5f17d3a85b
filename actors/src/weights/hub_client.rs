//! Requests to the hub about one repository. Each is retried for as long as there is progress, and
//! each error names a remedy.
//!
//! - `body`: a byte range of a file.
//! - `retry`: when a request is made again.

mod body;
mod retry;

use std::{
    collections::BTreeMap,
    error::Error,
    fmt, fs,
    ops::Range,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use reqwest::{
    Client, Response, StatusCode, Url,
    header::{LINK, RANGE},
};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep, timeout};

pub(super) use self::body::{Body, WholeFile};
use self::retry::{Retries, asked_wait};
use super::{
    ProgressFn, REPORT_PERIOD, WeightsError,
    choice::Listing,
    names::{is_commit, is_sha256},
    progress,
};

/// The timeout of a call to the hub's API.
const MAX_ANSWER_TIME: Duration = Duration::from_secs(30);

/// A listing has a thousand entries a page.
const MAX_PAGES: usize = 100;

/// The time that a progress message shows moves in steps of this many seconds, so that logs are not
/// flooded.
const SHOWN_STEP_S: u64 = 10;

/// Where the Hugging Face hub and its cache are.
#[derive(Clone, Default)]
pub struct HubConfig {
    /// The hub's URL, as in `HF_ENDPOINT`.
    pub endpoint: String,
    /// The access token for private and gated repositories.
    pub token: Option<String>,
    /// The user's stored login, which is read whenever there is no `token`.
    pub token_file: Option<PathBuf>,
    /// The cache that Python's client uses too, as in `HF_HUB_CACHE`.
    pub cache_dir: PathBuf,
    /// The sizes of range requests.
    pub read_sizes: HubReadSizes,
}

/// The sizes of the range requests that are sent to the hub.
#[derive(Clone, Copy, Debug)]
pub struct HubReadSizes {
    /// The first read of a GGUF file's header. Each further read makes it four times as long.
    pub first_header_bytes: u64,
    /// The most that one request asks for. The hub's CDN does not send its largest files whole.
    pub max_request_bytes: u64,
}

impl Default for HubReadSizes {
    fn default() -> Self {
        Self { first_header_bytes: 4 << 20, max_request_bytes: 1 << 30 }
    }
}

impl fmt::Debug for HubConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HubConfig")
            .field("endpoint", &self.endpoint)
            .field("cache_dir", &self.cache_dir)
            .finish_non_exhaustive()
    }
}

/// The files of one commit.
#[derive(Default)]
pub(super) struct Tree {
    pub sizes: Listing,
    /// The hub lists a SHA-256 for each file that is stored in Git LFS.
    pub sha256s: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Revision {
    sha: Option<String>,
}

#[derive(Deserialize)]
struct TreeEntry {
    r#type: String,
    path: String,
    #[serde(default)]
    size: u64,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: Option<String>,
}

/// One answer of the API, and where its next page is.
struct Page<T> {
    content: T,
    next: Option<Url>,
}

/// Why one attempt at a request failed.
enum AttemptError {
    Fatal(WeightsError),
    /// Another attempt may succeed.
    Transient(String),
    /// The hub asks for a wait, and may have said how long.
    RateLimited(Option<Duration>),
}

pub(super) struct HubClient {
    http: Client,
    endpoint: Url,
    repo: String,
    token: Option<String>,
    max_request_bytes: u64,
    has_answered: AtomicBool,
}

impl HubClient {
    pub(super) fn new(config: &HubConfig, repo: &str) -> Result<Self, WeightsError> {
        let unusable = |cause: String| {
            let endpoint = &config.endpoint;
            WeightsError::Invalid(format!(
                "cannot use the hub at {endpoint}: {cause}; check HF_ENDPOINT"
            ))
        };
        let endpoint = Url::parse(&config.endpoint).map_err(|error| unusable(error.to_string()))?;
        if !matches!(endpoint.scheme(), "http" | "https") {
            return Err(unusable("it is not an HTTP address".into()));
        }
        // With HTTP/2, a retry after a stall would share the stalled connection.
        let builder = Client::builder().http1_only();
        let builder = builder.user_agent(concat!("covey/", env!("CARGO_PKG_VERSION")));
        let http = builder.build().map_err(|error| unusable(root_cause(&error)))?;
        let login =
            || Some(fs::read_to_string(config.token_file.as_ref()?).ok()?.trim().to_owned());
        let token = config.token.clone().or_else(login).filter(|token| !token.is_empty());
        Ok(Self {
            http,
            endpoint,
            repo: repo.to_owned(),
            token,
            max_request_bytes: config.read_sizes.max_request_bytes,
            has_answered: false.into(),
        })
    }

    /// The commit that a branch or a tag is at. An empty name means the default branch.
    pub(super) async fn commit(
        &self,
        branch: &str,
        report: ProgressFn<'_>,
    ) -> Result<String, WeightsError> {
        let url = match branch {
            "" => self.url(&["api/models", &self.repo]),
            _ => self.url(&["api/models", &self.repo, "revision", branch]),
        };
        let Revision { sha } = self.get_json(&url, report).await?.content;
        sha.filter(|sha| is_commit(sha)).ok_or_else(|| self.unavailable("it named no commit"))
    }

    pub(super) async fn tree(
        &self,
        commit: &str,
        report: ProgressFn<'_>,
    ) -> Result<Tree, WeightsError> {
        let mut url = self.url(&["api/models", &self.repo, "tree", commit]);
        url.set_query(Some("recursive=true"));
        let mut tree = Tree::default();
        for _ in 0..MAX_PAGES {
            let page: Page<Vec<TreeEntry>> = self.get_json(&url, report).await?;
            for TreeEntry { r#type, path, size, lfs } in page.content {
                if r#type == "file" && stays_inside(&path) {
                    let sha256 = lfs.and_then(|lfs| lfs.oid).filter(|oid| is_sha256(oid));
                    tree.sha256s.extend(sha256.map(|hash| (path.clone(), hash.to_lowercase())));
                    tree.sizes.insert(path, size);
                }
            }
            // Only the query is taken, since the token must not follow a link to another host.
            match page.next {
                Some(next) => url.set_query(next.query()),
                None => return Ok(tree),
            }
        }
        Err(self.unavailable("its list of files has no end"))
    }

    /// Returns a reader of a file's byte range. No request is made until it is read.
    pub(super) fn read(
        &self,
        commit: &str,
        name: &str,
        bytes: Range<u64>,
        whole_file: WholeFile,
    ) -> Body<'_> {
        Body::new(self, self.url(&[&self.repo, "resolve", commit, name]), bytes, whole_file)
    }

    fn url(&self, paths: &[&str]) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(paths.iter().flat_map(|path| path.split('/')));
        }
        url
    }

    async fn get_json<T: DeserializeOwned>(
        &self,
        url: &Url,
        report: ProgressFn<'_>,
    ) -> Result<Page<T>, WeightsError> {
        let mut retries = Retries::default();
        loop {
            let started = Instant::now();
            match self.try_get_json(url, retries.time_limit().min(MAX_ANSWER_TIME), report).await {
                Ok(page) => return Ok(page),
                Err(error) => self.back_off(error, started, &mut retries, report).await?,
            }
        }
    }

    async fn try_get_json<T: DeserializeOwned>(
        &self,
        url: &Url,
        time_limit: Duration,
        report: ProgressFn<'_>,
    ) -> Result<Page<T>, AttemptError> {
        let response = self.send(url, None, time_limit, report).await?;
        let links = response.headers().get(LINK).and_then(|links| links.to_str().ok());
        let next = links.unwrap_or_default().split('<').find_map(|link| {
            let (target, parameters) = link.split_once('>')?;
            if parameters.contains(r#"rel="next""#) { url.join(target).ok() } else { None }
        });
        let json = with_timeout(MAX_ANSWER_TIME, response.bytes(), report).await?;
        let unreadable = |error| self.unavailable(format!("its answer is not the hub's: {error}"));
        let content =
            serde_json::from_slice(&json).map_err(unreadable).map_err(AttemptError::Fatal)?;
        Ok(Page { content, next })
    }

    /// Sends one GET, and returns the response once its head shows success.
    async fn send(
        &self,
        url: &Url,
        bytes: Option<Range<u64>>,
        time_limit: Duration,
        report: ProgressFn<'_>,
    ) -> Result<Response, AttemptError> {
        let mut request = self.http.get(url.clone());
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        if let Some(bytes) = bytes {
            request = request.header(RANGE, format!("bytes={}-{}", bytes.start, bytes.end - 1));
        }
        let response = with_timeout(time_limit, request.send(), report).await?;
        if !response.status().is_success() {
            return Err(self.classify(&response));
        }
        self.has_answered.store(true, Relaxed);
        Ok(response)
    }

    fn classify(&self, response: &Response) -> AttemptError {
        let repo = &self.repo;
        let status = response.status();
        let wait = asked_wait(response.headers(), SystemTime::now());
        let cause = format!("it answered {status}");
        let absent = |message| AttemptError::Fatal(WeightsError::NotFound(message));
        match status {
            StatusCode::TOO_MANY_REQUESTS => AttemptError::RateLimited(wait),
            StatusCode::SERVICE_UNAVAILABLE if wait.is_some() => AttemptError::RateLimited(wait),
            StatusCode::REQUEST_TIMEOUT => AttemptError::Transient(cause),
            _ if status.is_server_error() => AttemptError::Transient(cause),
            StatusCode::NOT_FOUND if self.has_answered.load(Relaxed) => absent(format!(
                "the hub no longer has {}; load the model again",
                response.url().path()
            )),
            // The hub answers alike for a repository that is absent and one that is hidden.
            StatusCode::NOT_FOUND | StatusCode::UNAUTHORIZED => absent(format!(
                "{repo} is not on the hub, or is private or gated; check the name, or set HF_TOKEN \
                 to a token that may read it"
            )),
            StatusCode::FORBIDDEN => absent(format!(
                "the hub refuses access to {repo}; check the name, accept the model's terms at {}, \
                 and set HF_TOKEN",
                self.url(&[repo])
            )),
            _ => AttemptError::Fatal(self.unavailable(cause)),
        }
    }

    /// Waits until it is time for the next attempt, or fails if there is none.
    async fn back_off(
        &self,
        error: AttemptError,
        started: Instant,
        retries: &mut Retries,
        report: ProgressFn<'_>,
    ) -> Result<(), WeightsError> {
        match error {
            AttemptError::Fatal(error) => return Err(error),
            AttemptError::Transient(cause) => {
                let pause =
                    retries.after_failure(started.elapsed(), self.has_answered.load(Relaxed));
                let pause = pause.ok_or_else(|| self.unavailable(&cause))?;
                tracing::info!("asking the hub again for {}: {cause}", self.repo);
                sleep(pause).await;
            }
            AttemptError::RateLimited(asked) => {
                let wait = retries.after_limit(asked).ok_or_else(|| {
                    WeightsError::Unavailable(format!(
                        "the hub's rate limit keeps {} back for more than an hour; try again \
                         later, or set HF_TOKEN for a higher limit",
                        self.repo
                    ))
                })?;
                let wait_s = wait.as_secs_f64().ceil() as u64;
                tracing::warn!("waiting {wait_s} s for the hub's rate limit");
                let activity = |waited_s| {
                    let left_s = wait_s.saturating_sub(waited_s);
                    Some(format!("waiting {left_s} s for the hub's rate limit"))
                };
                timeout(wait, report_wait(activity, report)).await.ok();
            }
        }
        Ok(())
    }

    pub(super) fn unavailable(&self, cause: impl fmt::Display) -> WeightsError {
        WeightsError::Unavailable(format!(
            "cannot get {} from {}: {cause}; check the network and try again, or give a path",
            self.repo,
            self.endpoint.as_str().trim_end_matches('/')
        ))
    }
}

/// Awaits one network operation with a timeout, and reports progress if it takes long.
async fn with_timeout<T>(
    time_limit: Duration,
    step: impl Future<Output = reqwest::Result<T>>,
    report: ProgressFn<'_>,
) -> Result<T, AttemptError> {
    let activity = |waited_s| {
        (waited_s > 0)
            .then(|| format!("waiting for the hub, which has been silent for {waited_s} s"))
    };
    tokio::select! {
        biased;
        outcome = step => outcome.map_err(|error| AttemptError::Transient(root_cause(&error))),
        _ = timeout(time_limit, report_wait(activity, report)) => {
            Err(AttemptError::Transient(format!("nothing came for {} s", time_limit.as_secs())))
        }
    }
}

/// Reports a wait until it is dropped. `activity` is given the seconds that have passed.
async fn report_wait(activity: impl Fn(u64) -> Option<String>, report: ProgressFn<'_>) {
    let started = Instant::now();
    loop {
        if let Some(activity) = activity(started.elapsed().as_secs() / SHOWN_STEP_S * SHOWN_STEP_S)
        {
            report(progress(&activity, 0, 0));
        }
        sleep(REPORT_PERIOD).await;
    }
}

/// The innermost error's text. "Connection refused" says more than the "error sending request" that
/// wraps it.
fn root_cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

/// Whether a listed name is safe to use as a path inside the cache.
fn stays_inside(name: &str) -> bool {
    !name.contains(['\\', ':']) && name.split('/').all(|part| !matches!(part, "" | "." | ".."))
}
