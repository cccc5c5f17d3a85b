//! Requests to the hub about one repository. Each is repeated for as long as there is progress, and
//! each error has a remedy.
//!
//! - `body`: a range of a file.
//! - `tries`: when a request is made again.

mod body;
mod tries;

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

#[cfg(test)]
pub(super) use self::body::MAX_REQUEST_BYTES;
pub(super) use self::body::{Body, WholeFile};
use self::tries::{Tries, asked_wait};
use super::{
    REPORT_PERIOD, Reporter, WeightsError,
    choice::Listing,
    progress,
    source::{is_commit, is_sha256},
};

/// A question to the hub's API waits no longer than this for its answer.
const MAX_ANSWER_TIME: Duration = Duration::from_secs(30);

/// A listing has a thousand entries a page.
const MAX_PAGES: usize = 100;

/// The time that a wait shows moves in steps of this many seconds, so that logs are not flooded.
const SHOWN_STEP_S: u64 = 10;

/// Where the Hugging Face hub and its cache are.
#[derive(Clone, Default)]
pub struct HubConfig {
    /// The hub's URL, as in `HF_ENDPOINT`.
    pub endpoint: String,
    /// For private and gated repositories.
    pub token: Option<String>,
    /// The user's stored login, which is read whenever there is no `token`.
    pub token_file: Option<PathBuf>,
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

/// The files of one commit.
#[derive(Default)]
pub(super) struct Tree {
    pub sizes: Listing,
    /// The hub has this hash of each file that is not kept in Git itself.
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

/// Why one try brought nothing.
enum Setback {
    Final(WeightsError),
    /// Another try may succeed.
    Passing(String),
    /// The hub wants a wait, and may have said how long.
    Limited(Option<Duration>),
}

pub(super) struct HubClient {
    http: Client,
    endpoint: Url,
    repo: String,
    token: Option<String>,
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
        // With HTTP/2, the try that follows a stall would share the stalled connection.
        let builder = Client::builder().http1_only();
        let builder = builder.user_agent(concat!("covey/", env!("CARGO_PKG_VERSION")));
        let http = builder.build().map_err(|error| unusable(root_cause(&error)))?;
        let login =
            || Some(fs::read_to_string(config.token_file.as_ref()?).ok()?.trim().to_owned());
        let token = config.token.clone().or_else(login).filter(|token| !token.is_empty());
        Ok(Self { http, endpoint, repo: repo.to_owned(), token, has_answered: false.into() })
    }

    /// The commit that a branch or a tag is at. An empty name means the default branch.
    pub(super) async fn commit(
        &self,
        branch: &str,
        report: Reporter<'_>,
    ) -> Result<String, WeightsError> {
        let url = match branch {
            "" => self.url(&["api/models", &self.repo]),
            _ => self.url(&["api/models", &self.repo, "revision", branch]),
        };
        let Revision { sha } = self.ask(&url, report).await?.content;
        sha.filter(|sha| is_commit(sha)).ok_or_else(|| self.unavailable("it named no commit"))
    }

    pub(super) async fn tree(
        &self,
        commit: &str,
        report: Reporter<'_>,
    ) -> Result<Tree, WeightsError> {
        let mut url = self.url(&["api/models", &self.repo, "tree", commit]);
        url.set_query(Some("recursive=true"));
        let mut tree = Tree::default();
        for _ in 0..MAX_PAGES {
            let page: Page<Vec<TreeEntry>> = self.ask(&url, report).await?;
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

    /// Some bytes of a file. No request is made until they are read.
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

    async fn ask<T: DeserializeOwned>(
        &self,
        url: &Url,
        report: Reporter<'_>,
    ) -> Result<Page<T>, WeightsError> {
        let mut tries = Tries::default();
        loop {
            let started = Instant::now();
            match self.try_asking(url, tries.patience().min(MAX_ANSWER_TIME), report).await {
                Ok(page) => return Ok(page),
                Err(setback) => self.recover(setback, started, &mut tries, report).await?,
            }
        }
    }

    async fn try_asking<T: DeserializeOwned>(
        &self,
        url: &Url,
        patience: Duration,
        report: Reporter<'_>,
    ) -> Result<Page<T>, Setback> {
        let response = self.send(url, None, patience, report).await?;
        let links = response.headers().get(LINK).and_then(|links| links.to_str().ok());
        let next = links.unwrap_or_default().split('<').find_map(|link| {
            let (target, parameters) = link.split_once('>')?;
            url.join(target).ok().filter(|_| parameters.contains(r#"rel="next""#))
        });
        let json = within(MAX_ANSWER_TIME, response.bytes(), report).await?;
        let unreadable = |error| self.unavailable(format!("its answer is not the hub's: {error}"));
        let content = serde_json::from_slice(&json).map_err(unreadable).map_err(Setback::Final)?;
        Ok(Page { content, next })
    }

    /// One GET, up to the head of a response that is a success.
    async fn send(
        &self,
        url: &Url,
        bytes: Option<Range<u64>>,
        patience: Duration,
        report: Reporter<'_>,
    ) -> Result<Response, Setback> {
        let mut request = self.http.get(url.clone());
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        if let Some(bytes) = bytes {
            request = request.header(RANGE, format!("bytes={}-{}", bytes.start, bytes.end - 1));
        }
        let response = within(patience, request.send(), report).await?;
        if !response.status().is_success() {
            return Err(self.explain(&response));
        }
        self.has_answered.store(true, Relaxed);
        Ok(response)
    }

    fn explain(&self, response: &Response) -> Setback {
        let repo = &self.repo;
        let status = response.status();
        let wait = asked_wait(response.headers(), SystemTime::now());
        let cause = format!("it answered {status}");
        let absent = |message| Setback::Final(WeightsError::NotFound(message));
        match status {
            StatusCode::TOO_MANY_REQUESTS => Setback::Limited(wait),
            StatusCode::SERVICE_UNAVAILABLE if wait.is_some() => Setback::Limited(wait),
            StatusCode::REQUEST_TIMEOUT => Setback::Passing(cause),
            _ if status.is_server_error() => Setback::Passing(cause),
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
            _ => Setback::Final(self.unavailable(cause)),
        }
    }

    /// Returns when it is time for the next try, or else fails.
    async fn recover(
        &self,
        setback: Setback,
        started: Instant,
        tries: &mut Tries,
        report: Reporter<'_>,
    ) -> Result<(), WeightsError> {
        match setback {
            Setback::Final(error) => return Err(error),
            Setback::Passing(cause) => {
                let pause = tries.after_failure(started.elapsed(), self.has_answered.load(Relaxed));
                let pause = pause.ok_or_else(|| self.unavailable(&cause))?;
                tracing::info!("asking the hub again for {}: {cause}", self.repo);
                sleep(pause).await;
            }
            Setback::Limited(asked) => {
                let wait = tries.after_limit(asked).ok_or_else(|| {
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
                timeout(wait, show(activity, report)).await.ok();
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

/// Waits for the network, and says so if that takes long.
async fn within<T>(
    patience: Duration,
    step: impl Future<Output = reqwest::Result<T>>,
    report: Reporter<'_>,
) -> Result<T, Setback> {
    let activity = |waited_s| {
        (waited_s > 0)
            .then(|| format!("waiting for the hub, which has been silent for {waited_s} s"))
    };
    tokio::select! {
        biased;
        outcome = step => outcome.map_err(|error| Setback::Passing(root_cause(&error))),
        _ = timeout(patience, show(activity, report)) => {
            Err(Setback::Passing(format!("nothing came for {} s", patience.as_secs())))
        }
    }
}

/// Reports a wait until it is dropped. `activity` is given the seconds that have passed.
async fn show(activity: impl Fn(u64) -> Option<String>, report: Reporter<'_>) {
    let started = Instant::now();
    loop {
        if let Some(activity) = activity(started.elapsed().as_secs() / SHOWN_STEP_S * SHOWN_STEP_S)
        {
            report(progress(&activity, 0, 0));
        }
        sleep(REPORT_PERIOD).await;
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
