//! Measures any OpenAI-compatible server from the client's side. It trusts the server's token
//! counts, and none of its clocks.
//!
//! - `gpu`: measures this machine's GPU against its roofline instead.
//! - `prompt`: prompts that no prefix cache has seen.
//! - `timing`: speeds from the times at which replies arrived.

pub mod gpu;
mod prompt;
#[cfg(test)]
mod tests;
mod timing;

use std::{fmt, time::Instant};

use anyhow::{Context, Result};
use clap::{Args, value_parser};
use futures::{TryStreamExt, future::try_join_all};
use prompt::{PromptCalibration, PromptLength};
use serde::Serialize;
use serde_json::json;
use timing::{Sample, Summary, Timing};

use crate::{
    client::Api,
    terminal::{Table, text},
};

/// The words of the two prompts that measure the server's tokens per word. They also warm it up.
const SHORT_CALIBRATION_WORDS: u32 = 8;
const LONG_CALIBRATION_WORDS: u32 = 72;

/// What to measure.
#[derive(Args, Clone)]
pub struct Workload {
    /// The prompt of the prefill test
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = value_parser!(u32).range(1..=1 << 22))]
    prompt_tokens: u32,

    /// The tokens that each stream of the decode and concurrent tests writes
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = value_parser!(u32).range(2..=1 << 20))]
    output_tokens: u32,

    /// The prompt of the decode and concurrent tests
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u32).range(1..=1 << 22))]
    depth: u32,

    /// The streams of the concurrent test; 1 leaves that test out
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u32).range(1..=1024))]
    streams: u32,

    /// How many times each test runs
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..=1000))]
    repeats: u32,

    /// Use /v1/chat/completions, for a server that has no /v1/completions
    #[arg(long)]
    chat: bool,
}

#[derive(Debug, Serialize)]
pub struct Report {
    model: String,
    prefill: Summary,
    decode: Summary,
    concurrent: Option<Summary>,
}

/// Runs the tests in turn within each repeat, so that a machine whose speed drifts affects them
/// alike.
pub async fn measure(
    api: &Api,
    model: &str,
    workload: &Workload,
    mut progress: impl FnMut(String),
) -> Result<Report> {
    let server = Server { api, model, chat: workload.chat };
    progress("warming up".into());
    let calibration = server.calibrate().await?;
    let streams = async |count| {
        let requests = (0..count)
            .map(|_| server.time(calibration.words(workload.depth), workload.output_tokens));
        Sample::decode(&try_join_all(requests).await?)
    };

    let mut prefill = Vec::new();
    let mut decode = Vec::new();
    let mut concurrent = Vec::new();
    for repeat in 1..=workload.repeats {
        progress(format!("repeat {repeat} of {}", workload.repeats));
        prefill.push(Sample::prefill(
            &server.time(calibration.words(workload.prompt_tokens), 1).await?,
        ));
        decode.push(streams(1).await?);
        if workload.streams > 1 {
            concurrent.push(streams(workload.streams).await?);
        }
    }
    Ok(Report {
        model: model.into(),
        prefill: Summary::new(1, &prefill),
        decode: Summary::new(1, &decode),
        concurrent: (workload.streams > 1).then(|| Summary::new(workload.streams, &concurrent)),
    })
}

struct Server<'a> {
    api: &'a Api,
    model: &'a str,
    chat: bool,
}

impl Server<'_> {
    async fn calibrate(&self) -> Result<PromptCalibration> {
        let point = async |words| {
            anyhow::Ok(PromptLength {
                words,
                tokens: self.time(words, 2).await?.usage.prompt_tokens,
            })
        };
        PromptCalibration::through(
            point(SHORT_CALIBRATION_WORDS).await?,
            point(LONG_CALIBRATION_WORDS).await?,
        )
        .context("the server's prompt_tokens does not grow with the prompt, so it cannot be used")
    }

    async fn time(&self, words: u32, max_tokens: u32) -> Result<Timing> {
        let prompt = prompt::random(words, &mut rand::rng());
        let mut request = json!({
            "model": self.model, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": true,
        });
        let route = if self.chat {
            request["messages"] = json!([{"role": "user", "content": prompt}]);
            "chat/completions"
        } else {
            request["prompt"] = prompt.into();
            "completions"
        };

        let sent = Instant::now();
        let mut chunks = self.api.stream(route, request).await?;
        let mut span = None;
        let mut usage = None;
        while let Some(chunk) = chunks.try_next().await? {
            // A chat stream opens with its role before any token has been computed.
            if chunk.has_output() || chunk.finish_reason.is_some() {
                let now = Instant::now();
                span.get_or_insert((now, now)).1 = now;
            }
            usage = chunk.usage.or(usage);
        }
        let ((first_token, last_token), usage) = span.zip(usage).context(
            "the server's streams carry no token counts; it must honour stream_options.include_usage",
        )?;
        Ok(Timing { sent, first_token, last_token, usage })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let titles = [
            "TEST",
            "STREAMS",
            "PROMPT",
            "OUTPUT",
            "TOKENS/S",
            "SLOWEST",
            "FASTEST",
            "FIRST TOKEN",
        ];
        let mut table = Table::new(&titles).figures(1..titles.len());
        let tests = [("prefill", &self.prefill), ("decode", &self.decode)];
        for (name, test) in
            tests.into_iter().chain(self.concurrent.iter().map(|test| ("concurrent", test)))
        {
            let extreme = |pick: fn(f64, f64) -> f64| {
                text::figure(test.samples.iter().copied().fold(test.tokens_per_second, pick))
            };
            table.row(&[
                &name,
                &test.streams,
                &test.prompt_tokens,
                &test.output_tokens,
                &text::figure(test.tokens_per_second),
                &extreme(f64::min),
                &extreme(f64::max),
                &format!("{} ms", text::figure(test.first_token_ms)),
            ]);
        }
        let repeats = self.decode.samples.len();
        write!(f, "{}, median of {repeats}\n{table}", text::line(&self.model))
    }
}
