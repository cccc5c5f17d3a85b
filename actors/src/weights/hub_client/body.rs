//! A range of one of the hub's files, read through cuts, stalls and rate limits.

use std::{ops::Range, time::Duration};

use bytes::Bytes;
use reqwest::{Response, StatusCode, Url, header::CONTENT_RANGE};
use tokio::time::Instant;

use super::{HubClient, Setback, tries::Tries, within};
use crate::weights::{Reporter, WeightsError, source::is_sha256};

/// The most that one request asks for. The hub's CDN does not send its largest files whole.
pub(in crate::weights) const MAX_REQUEST_BYTES: u64 = if cfg!(test) { 32 << 10 } else { 1 << 30 };

/// A response that has begun, and then sends nothing for this long, is asked for again.
const STALL: Duration = Duration::from_secs(10);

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
    /// The bytes that have yet to be given out.
    rest: Range<u64>,
    whole_file: WholeFile,
    transfer: Option<Transfer>,
    /// The file's SHA-256, if a response has named it.
    pub sha256: Option<String>,
}

/// One response.
struct Transfer {
    response: Response,
    /// The place in the file of its next byte, and of the end of what was asked for.
    rest: Range<u64>,
    /// How long its next bytes may take.
    patience: Duration,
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
    pub async fn next(&mut self, report: Reporter<'_>) -> Result<Option<Bytes>, WeightsError> {
        let mut tries = Tries::default();
        while !self.rest.is_empty() {
            let started = Instant::now();
            match self.try_next(tries.patience(), report).await {
                Ok(bytes) => return Ok(Some(bytes)),
                Err(setback) => self.client.recover(setback, started, &mut tries, report).await?,
            }
        }
        Ok(None)
    }

    async fn try_next(
        &mut self,
        patience: Duration,
        report: Reporter<'_>,
    ) -> Result<Bytes, Setback> {
        let mut transfer = match self.transfer.take().filter(|open| !open.rest.is_empty()) {
            Some(transfer) => transfer,
            None => self.request(patience, report).await?,
        };
        loop {
            let chunk = within(transfer.patience, transfer.response.chunk(), report).await?;
            let chunk = chunk.ok_or_else(|| Setback::Passing("a file ended early".into()))?;
            let start = transfer.rest.start;
            transfer.rest.start += chunk.len() as u64;
            transfer.patience = STALL;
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
        patience: Duration,
        report: Reporter<'_>,
    ) -> Result<Transfer, Setback> {
        let start = self.rest.start;
        let asked = start..self.rest.end.min(start.saturating_add(MAX_REQUEST_BYTES));
        let response = self.client.send(&self.url, Some(asked.clone()), patience, report).await?;
        let header = |name: &str| response.headers().get(name)?.to_str().ok();
        let refusal = |cause| Setback::Final(self.client.unavailable(cause));
        let rest = if response.status() == StatusCode::PARTIAL_CONTENT {
            let stated = header(CONTENT_RANGE.as_str());
            if stated.is_some_and(|stated| !stated.starts_with(&format!("bytes {start}-"))) {
                return Err(refusal("it sent another range than the one asked for"));
            }
            asked
        } else if start == 0 || self.whole_file == WholeFile::Skip {
            0..self.rest.end
        } else {
            return Err(refusal("it ignores ranges, so run `covey model pull` first"));
        };
        // The tag of a CDN that the hub redirects to is a hash of another kind.
        let own_tag = header("etag").filter(|_| *response.url() == self.url);
        let tag = header("x-linked-etag").or(own_tag).map(|tag| tag.trim_matches('"'));
        self.sha256 = tag.filter(|tag| is_sha256(tag)).map(str::to_lowercase);
        Ok(Transfer { response, rest, patience })
    }
}
