//! The commands and their arguments.

mod examples;

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use reqwest::Url;

use covey_backend::KvType;

use crate::{
    bench::Workload,
    client::base_url,
    settings::{LoadFlags, LocationFlags, MachineFlags, NodeFlags, PeerFlags},
};

const MODEL_HELP: &str =
    "A .gguf file, a folder, a hub name (owner/repo[:quant]) or address, or a loaded model's name";

#[derive(Parser)]
#[command(name = "covey", version, about, after_help = examples::COVEY, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,

    #[command(flatten)]
    pub location: LocationFlags,
}

#[derive(Subcommand)]
pub enum Command {
    /// Answer a prompt, or chat. Uses this machine's node if one runs, and otherwise opens no port
    #[command(after_help = examples::RUN)]
    Run(Run),
    /// Run a node, or invite others to its cluster
    #[command(subcommand)]
    Node(NodeCommand),
    /// Show the nodes, the links, the models and who holds what
    Status(Format),
    /// Show where a model would go and how fast it would be, from its header alone
    #[command(after_help = examples::PLAN)]
    Plan(Plan),
    /// Load, list and examine models
    #[command(subcommand)]
    Model(ModelCommand),
    /// Examine how a model's experts are used
    #[command(subcommand)]
    Experts(ExpertsCommand),
    /// Measure the prefill, decode and concurrent speed of any OpenAI-compatible server
    #[command(after_help = examples::BENCH)]
    Bench(Bench),
    /// Measure how well a model predicts a text, and what a KV type changes. Needs no node
    Perplexity(Perplexity),
    /// Check this machine, its network and its peers, and give the remedy for each finding
    #[command(after_help = examples::DOCTOR)]
    Doctor(Doctor),
    /// Print a completion script for a shell
    #[command(after_help = examples::COMPLETIONS)]
    Completions { shell: clap_complete::Shell },
}

impl Command {
    /// The command's MODEL argument, if it opens a model.
    pub fn model(&self) -> Option<&str> {
        match self {
            Self::Run(Run { model, .. })
            | Self::Plan(Plan { load: Load { model, .. }, .. })
            | Self::Perplexity(Perplexity { model, .. })
            | Self::Model(
                ModelCommand::Load(Load { model, .. })
                | ModelCommand::Pull(Pull { model, .. })
                | ModelCommand::Inspect(Inspect { model, .. })
                | ModelCommand::Convert(Convert { model, .. })
                | ModelCommand::Render(Render { model, .. })
                | ModelCommand::Tokenize { model },
            ) => Some(model),
            _ => None,
        }
    }
}

#[derive(Subcommand)]
#[expect(clippy::large_enum_variant, reason = "there is one for each run")]
pub enum NodeCommand {
    /// Run a node in the foreground. With no invite and no stored cluster, create a new cluster
    #[command(after_help = examples::JOIN)]
    Join(Join),
    /// Print the invite with which another machine joins this cluster
    Invite(Invite),
    /// Move this node's work to the others, and take no more until `resume`. It still serves
    /// clients
    Pause,
    /// Take work again
    Resume,
    /// Move this node's work to the others, and stop. It stays in the cluster
    Stop,
    /// Move this node's work to the others, forget the cluster's secret, and stop
    Leave,
    /// Drop a lost node from the cluster's status
    Forget {
        /// The name that `covey status` shows
        name: String,
    },
    /// Print the admin token, for the dashboard and the gRPC service
    Token,
}

#[derive(Subcommand)]
pub enum ModelCommand {
    /// Load a model, and wait until it is ready to serve
    #[command(after_help = examples::LOAD)]
    Load(Load),
    /// List the cluster's models
    List(Format),
    /// Stop serving a model. Its files stay
    Unload {
        /// The name that `covey model list` shows
        name: String,
    },
    /// Download and convert a model on this machine, without loading it
    Pull(Pull),
    /// Unload a model, and delete what every node has cached of it. Your own files stay
    Remove {
        /// A name that is or was loaded, or what was pulled
        model: String,
    },
    /// Describe a model from its header alone
    Inspect(Inspect),
    /// Write a Hugging Face checkpoint as a GGUF file
    Convert(Convert),
    /// Print the token ids of standard input as a JSON array, with no BOS added
    Tokenize {
        #[arg(help = MODEL_HELP)]
        model: String,
    },
    /// Print the exact prompt for the chat request on standard input
    Render(Render),
}

#[derive(Subcommand)]
pub enum ExpertsCommand {
    /// Show the share of the selections so far that each budget of memory for experts would serve
    Coverage {
        /// The name that `covey model list` shows
        name: String,

        #[command(flatten)]
        format: Format,
    },
}

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Join {
    /// What `covey node invite` prints on any node of the cluster
    pub invite: Option<String>,

    /// Leave the stored cluster for the invite's
    #[arg(long, requires = "invite")]
    pub replace: bool,

    #[command(flatten)]
    pub flags: NodeFlags,
}

#[derive(Args)]
pub struct Invite {
    /// First make a new secret. The running nodes are given it, and all others are shut out
    #[arg(long)]
    pub rotate: bool,

    /// A running node to shut out too. Repeatable
    #[arg(long, value_name = "NAME", requires = "rotate")]
    pub without: Vec<String>,
}

#[derive(Args)]
pub struct Doctor {
    /// Try this invite's secret and addresses, without joining
    pub invite: Option<String>,

    #[command(flatten)]
    pub format: Format,

    #[command(flatten)]
    pub flags: PeerFlags,
}

#[derive(Args)]
pub struct Perplexity {
    #[arg(help = MODEL_HELP)]
    pub model: String,

    /// A text file in UTF-8
    pub file: PathBuf,

    /// How keys and values are cached; a list with commas scores each
    #[arg(long = "kv-type", value_name = "TYPE", default_value = "f16", value_delimiter = ',')]
    pub kv_types: Vec<KvType>,

    /// Also give the KL divergence from this type's predictions
    #[arg(long, value_name = "TYPE")]
    pub against: Option<KvType>,

    /// The tokens of each passage [default: 4096, or the trained length if that is less]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..))]
    pub context: Option<u32>,

    /// Stop after this many passages
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub passages: Option<u32>,

    /// What a checkpoint is converted to [default: q8_0]
    #[arg(long, value_name = "TYPE")]
    pub quant: Option<String>,

    #[command(flatten)]
    pub format: Format,

    #[command(flatten)]
    pub machine: MachineFlags,
}

#[derive(Args)]
pub struct Pull {
    #[arg(help = MODEL_HELP)]
    pub model: String,

    /// What a checkpoint is converted to [default: q8_0]
    #[arg(long, value_name = "TYPE")]
    pub quant: Option<String>,

    #[command(flatten)]
    pub machine: MachineFlags,
}

#[derive(Args)]
pub struct Load {
    #[arg(help = MODEL_HELP)]
    pub model: String,

    #[command(flatten)]
    pub flags: LoadFlags,
}

#[derive(Args)]
pub struct Plan {
    #[command(flatten)]
    pub format: Format,

    /// Plan for the machines that this TOML file describes. Each [[node]] has `memory`, and may have
    /// `name`, `count`, `memory-gb-per-second`, `disk-gb-per-second` and `int8-tops`
    #[arg(long, value_name = "FILE")]
    pub cluster: Option<PathBuf>,

    #[command(flatten)]
    pub load: Load,

    #[command(flatten)]
    pub machine: MachineFlags,
}

#[derive(Args)]
pub struct Run {
    /// A .gguf file, a Hugging Face folder, a hub name (owner/repo[:quant]) or a loaded model's name
    pub model: String,

    /// Without it, a terminal starts a chat, and a pipe is read as the prompt
    pub prompt: Option<String>,

    /// A system message to begin with
    #[arg(long, value_name = "TEXT")]
    pub system: Option<String>,

    /// The longest answer [default: what the context has left]
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<u32>,

    /// 0 always takes the likeliest token [default: the model's own]
    #[arg(long, value_name = "T")]
    pub temperature: Option<f64>,

    /// Makes the answer repeatable
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,

    #[command(flatten)]
    pub flags: LoadFlags,

    #[command(flatten)]
    pub machine: MachineFlags,
}

#[derive(Args)]
pub struct Inspect {
    #[arg(help = MODEL_HELP)]
    pub model: String,

    /// What a checkpoint would be converted to [default: q8_0]
    #[arg(long, value_name = "TYPE")]
    pub quant: Option<String>,

    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Convert {
    /// A Hugging Face folder, or a hub name: owner/repo
    pub model: String,

    /// f16, bf16, q8_0 or q4_0 [default: q8_0]
    #[arg(long, value_name = "TYPE")]
    pub quant: Option<String>,

    /// The GGUF file to write
    #[arg(long, short, value_name = "FILE")]
    pub output: PathBuf,
}

#[derive(Args)]
pub struct Render {
    #[arg(help = MODEL_HELP)]
    pub model: String,

    /// A Jinja file, in place of the model's own template
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,

    /// The template's bos_token [default: the model's own]
    #[arg(long, value_name = "TEXT")]
    pub bos: Option<String>,

    /// The template's eos_token [default: the model's own]
    #[arg(long, value_name = "TEXT")]
    pub eos: Option<String>,
}

#[derive(Args)]
pub struct Bench {
    /// The server [default: this machine's node]
    #[arg(long, value_parser = base_url)]
    pub url: Option<Url>,

    /// The server's key
    #[arg(long, value_name = "KEY")]
    pub api_key: Option<String>,

    /// The model to measure [default: the server's only one]
    #[arg(long, value_name = "NAME")]
    pub model: Option<String>,

    /// Measure this machine's GPU instead, on random weights. Needs no node and no model
    #[arg(long, conflicts_with_all = ["url", "model", "Workload", "json"])]
    pub gpu: bool,

    #[command(flatten)]
    pub workload: Workload,

    #[command(flatten)]
    pub format: Format,
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_flags_that_find_the_node_go_anywhere_on_the_line() {
        Cli::command().debug_assert();
        for line in ["covey --admin 127.0.0.1:9 model list", "covey model list --admin 127.0.0.1:9"]
        {
            let cli = Cli::try_parse_from(line.split(' ')).unwrap();
            assert_eq!(cli.location.admin.unwrap().port(), 9);
        }
    }
}
