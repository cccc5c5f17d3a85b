//! Covey as a contender: real nodes, timed by a client over HTTP.

use std::time::Instant;

use anyhow::{Context, Result};
use covey_cpu::Isa;
use covey_integration::{Api, Cluster, Launch};
use futures::{TryStreamExt, future::try_join_all};
use serde_json::json;

use tokio::{runtime::Handle, task::block_in_place};

use crate::race::{Rival, Speed};

/// The tokens that each stream decodes.
pub const OUTPUT_TOKENS: u32 = 64;

/// What every contender is asked to do.
#[derive(Clone, Copy, PartialEq)]
pub struct Work {
    /// The prompt whose prefill is timed; 0 for none.
    pub prefill: u32,
    /// The prompt of each stream whose decode is timed. When it equals `prefill`, one run gives both.
    pub depth: u32,
    pub streams: u32,
}

impl Work {
    pub const SINGLE: Self = Self { prefill: 512, depth: 1, streams: 1 };

    pub fn deep(depth: u32) -> Self {
        Self { prefill: depth, depth, streams: 1 }
    }

    /// A prefill, and no decode.
    pub fn prefill(tokens: u32) -> Self {
        Self { prefill: tokens, depth: 1, streams: 0 }
    }

    /// The `--context` that holds the work.
    pub fn context(self) -> u32 {
        self.depth.max(self.prefill).max(4096) + 256
    }

    pub fn streams(streams: u32) -> Self {
        Self { prefill: 0, depth: 1, streams }
    }

    /// Makes another Covey cluster the rival.
    pub fn rival(self, name: &str, api: Api) -> Rival<'static> {
        let run = move || block_in_place(|| Handle::current().block_on(self.time(&api)));
        Rival { name: name.into(), run: Box::new(run) }
    }

    pub async fn time(self, api: &Api) -> Result<Speed> {
        if self.streams == 0 {
            let seconds = Reply::time(api, prompt(self.prefill), 1).await?.first_token_seconds();
            return Ok(Speed { prefill: f64::from(self.prefill) / seconds, decode: 0.0 });
        }
        let streams =
            (0..self.streams).map(|_| Reply::time(api, prompt(self.depth), OUTPUT_TOKENS + 1));
        let replies = try_join_all(streams).await?;
        let first = replies.iter().map(|reply| reply.first).min().context("no streams")?;
        let last = replies.iter().map(|reply| reply.last).max().context("no streams")?;
        let prefill_seconds = match self.prefill {
            0 => f64::INFINITY,
            tokens if tokens == self.depth => replies[0].first_token_seconds(),
            tokens => Reply::time(api, prompt(tokens), 1).await?.first_token_seconds(),
        };
        Ok(Speed {
            prefill: f64::from(self.prefill) / prefill_seconds,
            decode: f64::from(self.streams * OUTPUT_TOKENS) / (last - first).as_secs_f64(),
        })
    }
}

/// Returns a prompt of tokens that every vocabulary has, in an order that no cache has seen.
pub fn prompt(tokens: u32) -> Vec<u32> {
    (0..tokens).map(|_| rand::random_range(1000..4096)).collect()
}

/// When a streamed reply's tokens came.
pub struct Reply {
    sent: Instant,
    first: Instant,
    last: Instant,
}

impl Reply {
    pub async fn time(api: &Api, prompt: Vec<u32>, max_tokens: u32) -> Result<Self> {
        Self::sample(api, prompt, max_tokens, 0.0).await
    }

    pub async fn sample(
        api: &Api,
        prompt: Vec<u32>,
        max_tokens: u32,
        temperature: f64,
    ) -> Result<Self> {
        let request = json!({
            "model": "m", "prompt": prompt, "max_tokens": max_tokens, "temperature": temperature,
            "top_k": 0, "top_p": 1, "min_p": 0, "ignore_eos": true,
        });
        let sent = Instant::now();
        let mut events = api.stream("/v1/completions", request).await?;
        let mut span = None;
        while let Some(event) = events.try_next().await? {
            anyhow::ensure!(event["error"].is_null(), "{event}");
            let now = Instant::now();
            span.get_or_insert((now, now)).1 = now;
        }
        let (first, last) = span.context("the stream was empty")?;
        Ok(Self { sent, first, last })
    }

    pub fn first_token_seconds(&self) -> f64 {
        (self.first - self.sent).as_secs_f64()
    }

    pub fn decode_seconds(&self) -> f64 {
        (self.last - self.first).as_secs_f64()
    }
}

/// The command prefix that runs a program on these cores only.
pub fn pinned(cores: std::ops::Range<usize>) -> Vec<String> {
    ["taskset", "-c", &format!("{}-{}", cores.start, cores.end - 1)].map(String::from).into()
}

/// Starts a warm pipeline of `nodes` nodes, each with `threads` cores of its own.
pub async fn serve(model: &str, nodes: usize, threads: usize, isa: Isa) -> Result<Cluster> {
    let goal = if nodes > 1 { "throughput" } else { "latency" };
    serve_with(model, nodes, threads, isa, &["--split", "pipeline", "--goal", goal]).await
}

/// Like [`serve`], but the model is loaded with the flags `own`.
pub async fn serve_with(
    model: &str,
    nodes: usize,
    threads: usize,
    isa: Isa,
    own: &[&str],
) -> Result<Cluster> {
    let cluster = Cluster::start(pinned_launches(nodes, threads, isa)).await?;
    load(&cluster, model, own).await?;
    Ok(cluster)
}

/// Returns the launches of `nodes` nodes, each with `threads` cores of its own.
pub fn pinned_launches(nodes: usize, threads: usize, isa: Isa) -> Vec<Launch> {
    let launches = (0..nodes).map(|index| {
        let wrapper = pinned(index * threads..(index + 1) * threads);
        Launch { wrapper, ..Launch::named(&format!("node{index}")) }.with(&[
            "--threads",
            &threads.to_string(),
            "--isa",
            isa.name(),
        ])
    });
    launches.collect()
}

/// Loads a model with the usual flags, where `own` has no others, and warms it up.
pub async fn load(cluster: &Cluster, model: &str, own: &[&str]) -> Result<()> {
    let usual = [["--context", "4352"], ["--parallel", "16"], ["--draft", "off"]];
    let flags: Vec<_> =
        usual.into_iter().filter(|flag| !own.contains(&flag[0])).flatten().collect();
    cluster.nodes[0].load(model, &[&flags, own].concat())?;
    Reply::time(&cluster.nodes[0].api(), prompt(64), 8).await.map(drop)
}
