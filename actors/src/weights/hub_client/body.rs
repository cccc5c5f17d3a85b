//! A byte range of one of the hub's files, read despite dropped connections, stalls and rate
//! limits.

use std::{ops::Range, time::Duration};

use bytes::Bytes;
use reqwest::{Response, StatusCode, Url, header::CONTENT_RANGE};
use tokio::time::Instant;

use super::{AttemptError, HubClient, retry::Retries, with_timeout};
use crate::weights::{ProgressFn, WeightsError, names::is_sha256};

/// A response that has begun, and then sends nothing for this long, is asked for again.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);

/// What to do about a server that answers a range with the whole file.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::weights) enum WholeFile {
    /// Read past what precedes the range.
    Skip,
    /// Fail, since the caller wants many ranges, and each would cost the whole file.
    Refuse,
}

/// The bytes of a range, in order.
pub(in crate::weights) struct Body<'a> {
    client: &'a HubClient,
    url: Url,
    /// The range that has yet to be returned.
    rest: Range<u64>,
    whole_file: WholeFile,
    transfer: Option<Transfer>,
    /// The file's SHA-256, if a response has named it.
    pub sha256: Option<String>,
}

/// One response.
struct Transfer {
    response: Response,
    /// The file offsets of the response's next byte, and of the end of what was asked for.
    rest: Range<u64>,
    /// How long the response's next bytes may take.
    time_limit: Duration,
}

impl<'a> Body<'a> {
    pub(super) fn new(
        client: &'a HubClient,
        url: Url,
        rest: Range<u64>,
        whole_file: WholeFile,
    ) -> Self {
        Self { client, url, rest, whole_file, transfer: None, sha256: None }
    }

    /// The next bytes, or `None` at the end of the range.
    pub async fn next(&mut self, report: ProgressFn<'_>) -> Result<Option<Bytes>, WeightsError> {
        let mut retries = Retries::default();
        while !self.rest.is_empty() {
            let started = Instant::now();
            match self.try_next(retries.time_limit(), report).await {
                Ok(bytes) => return Ok(Some(bytes)),
                Err(error) => self.client.back_off(error, started, &mut retries, report).await?,
            }
        }
        Ok(None)
    }

    async fn try_next(
        &mut self,
        time_limit: Duration,
        report: ProgressFn<'_>,
    ) -> Result<Bytes, AttemptError> {
        let mut transfer = match self.transfer.take().filter(|open| !open.rest.is_empty()) {
            Some(transfer) => transfer,
            None => self.request(time_limit, report).await?,
        };
        loop {
            let chunk =
                with_timeout(transfer.time_limit, transfer.response.chunk(), report).await?;
            let chunk =
                chunk.ok_or_else(|| AttemptError::Transient("a file ended early".into()))?;
            let start = transfer.rest.start;
            transfer.rest.start += chunk.len() as u64;
            transfer.time_limit = STALL_TIMEOUT;
            let end = transfer.rest.start.min(self.rest.end);
            if end > self.rest.start {
                let own = chunk.slice((self.rest.start - start) as usize..(end - start) as usize);
                self.rest.start = end;
                self.transfer = Some(transfer);
                return Ok(own);
            }
        }
    }

    async fn request(
        &mut self,
        time_limit: Duration,
        report: ProgressFn<'_>,
    ) -> Result<Transfer, AttemptError> {
        let start = self.rest.start;
        let asked = start..self.rest.end.min(start.saturating_add(self.client.max_request_bytes));
        let response = self.client.send(&self.url, Some(asked.clone()), time_limit, report).await?;
        let header = |name: &str| response.headers().get(name)?.to_str().ok();
        let fatal = |cause| AttemptError::Fatal(self.client.unavailable(cause));
        let rest = if response.status() == StatusCode::PARTIAL_CONTENT {
            let stated = header(CONTENT_RANGE.as_str());
            if stated.is_some_and(|stated| !stated.starts_with(&format!("bytes {start}-"))) {
                return Err(fatal("it sent another range than the one asked for"));
            }
            asked
        } else if start == 0 || self.whole_file == WholeFile::Skip {
            0..self.rest.end
        } else {
            return Err(fatal("it ignores ranges, so run `covey model pull` first"));
        };
        // The ETag of a CDN that the hub redirects to is a hash of another kind.
        let own_tag = if *response.url() == self.url { header("etag") } else { None };
        let tag = header("x-linked-etag").or(own_tag).map(|tag| tag.trim_matches('"'));
        self.sha256 = tag.filter(|tag| is_sha256(tag)).map(str::to_lowercase);
        Ok(Transfer { response, rest, time_limit })
    }
}
