//! Measures Covey against the machine's limits and against other engines, in one run, and prints
//! Markdown tables. It needs Linux and an idle machine. `docs/performance.md` gives the method.
//!
//! - `race`: runs contenders in turn, and takes medians of their ratios.
//! - `ours`, `peers`, `distributed_llama`: the contenders.
//! - `tasks`: chat requests on real text.
//! - `tensor`: the suites for tensor parallelism.
//! - `gpu`: the one-node suites, with `--device gpu`.
//! - `one_node`, `two_nodes`, `serving`, `grammar`, `experts`, `disk`, `failover`, `weather`,
//!   `drafts`, `kv`, `watched`, `memory`, `baseline`, `types`, `loading`, `predictions`, `rates`: the suites.

#![forbid(unsafe_code)]

mod baseline;
mod disk;
mod distributed_llama;
mod drafts;
mod experts;
mod failover;
mod gpu;
mod grammar;
mod kv;
mod loading;
mod memory;
mod one_node;
mod ours;
mod peers;
mod predictions;
mod race;
mod rates;
mod serving;
mod tasks;
mod tensor;
mod two_nodes;
mod types;
mod watched;
mod weather;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Parser, ValueEnum};
use covey_cpu::Isa;

#[derive(Parser)]
#[command(about)]
struct Arguments {
    suite: Suite,

    /// GGUF files. The memory suite has a small seeded model of its own
    models: Vec<String>,

    /// The folder of ik_llama.cpp's programs
    #[arg(long, value_name = "DIR")]
    ik: Option<PathBuf>,

    /// The folder of llama.cpp's programs
    #[arg(long, value_name = "DIR")]
    llama_cpp: Option<PathBuf>,

    /// A folder with distributed-llama's `dllama`, and the same model as `model.m` and `tokenizer.t`
    #[arg(long, value_name = "DIR")]
    distributed_llama: Option<PathBuf>,

    /// Runs the peers only at these settings, named as in the tables, such as "ik -rtr"
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    peer_settings: Vec<String>,

    /// The tokens before the decode, in the deep suite (default: 4096) and the kv suite (8000)
    #[arg(long, value_parser = clap::value_parser!(u32).range(2..))]
    depth: Option<u32>,

    /// Leaves the figures at depth out of the predictions suite
    #[arg(long)]
    shallow: bool,

    /// Another build of covey, for the baseline and record suites
    #[arg(long, value_name = "PROGRAM")]
    baseline: Option<PathBuf>,

    /// A control group with the memory controller, in which the disk suite may make its own
    #[arg(long, value_name = "DIR")]
    cgroup: Option<PathBuf>,

    /// With gpu, a one-node suite measures the GPU against the CPU's most threads
    #[arg(long, default_value = "cpu")]
    device: Device,

    /// The thread counts of the one-node suites
    #[arg(long, value_delimiter = ',', default_value = "1,2")]
    threads: Vec<usize>,

    /// Covey's instruction set
    #[arg(long, default_value_t = Isa::best())]
    isa: Isa,

    /// How often each contender runs
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,

    /// How often they run when a ratio is within a tenth of 1
    #[arg(long, default_value_t = 15)]
    close_rounds: u32,

    /// The tokens of each fresh answer in the drafts suite
    #[arg(long, default_value_t = 96, value_parser = clap::value_parser!(u32).range(2..))]
    answer_tokens: u32,
}

impl Arguments {
    /// Lists each model with each thread count.
    fn models_and_threads(&self) -> impl Iterator<Item = (&str, usize)> {
        let models = self.models.iter().map(String::as_str);
        models.flat_map(|model| self.threads.iter().map(move |&threads| (model, threads)))
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Device {
    Cpu,
    Gpu,
}

#[derive(Clone, Copy, ValueEnum)]
enum Suite {
    /// One stream: a prefill of 512 tokens, and decode
    Single,
    /// One stream's decode alone, whose rounds are short
    Decode,
    /// Short runs for many weight types: a prefill of 256 tokens, and decode in each weight layout
    Types,
    /// The time from `model load` to the first token: the first time, from disk, and warm
    Loading,
    /// The predictions of a node and of `plan --cluster`, at the start of a sequence and at depth
    Predictions,
    /// The kernels' speeds, as the table on which `plan --cluster` rests. It takes no model
    Rates,
    /// A prefill of --depth tokens, and decode at that depth
    Deep,
    /// Eight streams on one node
    Batch,
    /// Two one-core nodes, against one and against llama.cpp's RPC
    Cluster,
    /// One stream's decode on two one-core nodes, against one node with two threads and with one
    Tensor,
    /// The same for a prefill of 512 tokens
    TensorPrefill,
    /// The second model's drafts for the first, on two one-core nodes against one
    TensorDrafts,
    /// Two one-core nodes of which one is busy or 5 ms away, against the other alone. It needs root
    TensorUneven,
    /// Predicted over measured speed of two ranks, on links of limited rate. It needs root
    TensorLinks,
    /// The prefix cache, memory, idling and the planner's predictions
    Serving,
    /// Decode under a JSON schema, against free decode
    Grammar,
    /// Two one-core nodes that share each layer's experts, against one
    Experts,
    /// Memory for half of the file, against llama.cpp
    Disk,
    /// A stream's longest gap when a node is killed or frozen
    Failover,
    /// A stream's longest gap when a node is paused at depth 4,096
    Pause,
    /// Ten minutes of loss and jitter, with every core busy. It needs root
    Weather,
    /// Suffix drafts, which needs root; or the second model's drafts for the first
    Drafts,
    /// Decode at --depth with packed KV
    Kv,
    /// Decode while a dashboard and Prometheus ask, against decode unwatched
    Watched,
    /// Requests up to every limit under a small --memory: their cost, the peak, and a chat beside them
    Memory,
    /// Decode, prefill and 16 streams on one node and on two, against another build
    Baseline,
    /// Digests of the answers of every family in every weight type
    Record,
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let needs_models = !matches!(arguments.suite, Suite::Memory | Suite::Record | Suite::Rates);
    anyhow::ensure!(!needs_models || !arguments.models.is_empty(), "name at least one GGUF file");
    match arguments.suite {
        Suite::Single => one_node::run(&arguments, ours::Work::SINGLE).await,
        Suite::Decode => one_node::run(&arguments, ours::Work::streams(1)).await,
        Suite::Deep => {
            one_node::run(&arguments, ours::Work::deep(arguments.depth.unwrap_or(4096))).await
        }
        Suite::Batch => one_node::run(&arguments, ours::Work::streams(8)).await,
        _ if arguments.device == Device::Gpu => {
            anyhow::bail!("--device gpu goes with single, decode, deep or batch")
        }
        Suite::Types => types::run(&arguments).await,
        Suite::Loading => loading::run(&arguments).await,
        Suite::Predictions => predictions::run(&arguments).await,
        Suite::Rates => rates::run(&arguments),
        Suite::Cluster => two_nodes::run(&arguments).await,
        Suite::Tensor => tensor::decode(&arguments).await,
        Suite::TensorPrefill => tensor::prefill(&arguments).await,
        Suite::TensorDrafts => tensor::drafts(&arguments).await,
        Suite::TensorUneven => tensor::uneven(&arguments).await,
        Suite::TensorLinks => tensor::links(&arguments).await,
        Suite::Serving => serving::run(&arguments).await,
        Suite::Grammar => grammar::run(&arguments).await,
        Suite::Experts => experts::run(&arguments).await,
        Suite::Disk => disk::run(&arguments).await,
        Suite::Failover => failover::run(&arguments).await,
        Suite::Pause => failover::run_pause(&arguments).await,
        Suite::Weather => weather::run(&arguments).await,
        Suite::Drafts => drafts::run(&arguments).await,
        Suite::Watched => watched::run(&arguments).await,
        Suite::Memory => memory::run(&arguments).await,
        Suite::Baseline => baseline::run(&arguments).await,
        Suite::Record => baseline::record(&arguments).await,
        Suite::Kv => kv::run(&arguments).await,
    }
}

fn stem(model: &str) -> String {
    Path::new(model).file_stem().unwrap_or_default().to_string_lossy().into()
}

/// Starts a Markdown table.
fn print_titles(titles: &[&str]) {
    println!("| {} |\n|{}", titles.join(" | "), "---|".repeat(titles.len()));
}
