//! The load flags, and the request that they make.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum, value_parser};
use covey_actors::{default_name, parse_source};
use covey_backend::KvType;
use covey_proto::{
    admin::LoadRequest,
    peer::{self, Drafting, LayerCount, LoadOptions, Manners},
};
use covey_text::ChatTemplate;

use super::values;

/// The longest part of `--layers` names the most ranks, each with the longest name and a share.
const MAX_GROUP_BYTES: usize = covey_model::MAX_RANKS * (values::MAX_NAME_BYTES + 16);

#[derive(Args, Clone, Default, PartialEq)]
#[command(next_help_heading = "Load flags")]
pub struct LoadFlags {
    /// The name that clients use [default: the file's stem, the folder's name or the hub name]
    #[arg(id = "as", long = "as", value_name = "NAME", value_parser = values::text)]
    name: Option<String>,

    /// Also answer for unknown model names
    #[arg(long)]
    default: bool,

    /// A Jinja file, in place of the model's own template
    #[arg(long, value_name = "FILE", value_parser = values::path)]
    chat_template: Option<PathBuf>,

    /// How tool calls are written
    #[arg(long, value_enum, default_value_t)]
    tool_format: ToolFormat,

    /// The longest sequence [default: the trained length, at most 65536, lowered to what fits]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    context: Option<u32>,

    /// Sequences decoded at once [default: 8]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    parallel: Option<u32>,

    /// The tokens of KV cache that they share [default: twice --context where that fits]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    kv_tokens: Option<u32>,

    /// What a checkpoint is converted to: f16, bf16, q8_0 or q4_0 [default: q8_0]
    #[arg(long, value_name = "TYPE")]
    pub quant: Option<String>,

    /// How to split the model across nodes
    #[arg(long, value_enum, default_value_t)]
    split: Split,

    /// Place the layers by hand, on these nodes in this order; NODE may be a tensor group, like a+b or a:3+b:2
    #[arg(long, value_name = "NODE=COUNT,...", value_delimiter = ',', value_parser = layer_count)]
    layers: Vec<LayerCount>,

    /// Fetch no spare copies of the weights
    #[arg(long)]
    no_protect: bool,

    /// Keep IQ1 to IQ3 weights at the file's size, even where spare memory would make them faster
    #[arg(long)]
    compact: bool,

    /// What the planner minimises
    #[arg(long, value_enum, default_value_t)]
    goal: Goal,

    /// How keys and values are cached: f16, f32, q8_0, q4_0, kvarn2 to kvarn6, kvarn8, or K/V [default: f16]
    #[arg(long, value_name = "TYPE")]
    kv_type: Option<KvType>,

    /// Compute every prompt from its start
    #[arg(long)]
    no_prefix_cache: bool,

    /// What drafts tokens: auto (earlier text and the model's MTP head), off, or a small model too
    #[arg(long, value_name = "auto|off|MODEL", value_parser = values::text)]
    draft: Option<String>,

    /// Fix how many drafts a step verifies at once [default: chosen by measurement]
    #[arg(long, value_name = "N")]
    draft_depth: Option<u32>,

    /// Fix how many steps of a stream's drafts are in flight [default: chosen by measurement]
    #[arg(long, value_name = "N")]
    draft_windows: Option<u32>,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
enum ToolFormat {
    /// As the template has them; without a format there, requests with tools are refused
    #[default]
    Auto,
    /// As auto, but a template with no format is given a generic one
    Generic,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
enum Split {
    /// The best plan, which may be one node
    #[default]
    Auto,
    /// A pipeline over as many ready nodes as the model's cuts allow
    Pipeline,
    /// Every layer shared between as many ready nodes as the model's shapes allow
    Tensor,
    /// As few stages as fit, with every other ready node computing experts for them
    Experts,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
enum Goal {
    /// The time of one stream's tokens
    #[default]
    Latency,
    /// The time of all streams' tokens together
    Throughput,
}

impl LoadFlags {
    /// Builds the admin request that loads `model` with these flags.
    pub fn request(&self, model: &str) -> Result<LoadRequest> {
        let source = parse_source(model, self.quant.as_deref())?;
        let name = default_name(&source);
        self.request_for(source, &name)
    }

    /// Builds the request for a source, which is loaded under `name` unless `--as` gives another.
    pub fn request_for(&self, source: peer::ModelSource, name: &str) -> Result<LoadRequest> {
        let name = self.name.as_deref().unwrap_or(name).to_owned();
        let manners = Manners {
            is_default: self.default,
            chat_template: self
                .chat_template
                .as_deref()
                .map(read_template)
                .transpose()?
                .unwrap_or_default(),
            generic_tools: self.tool_format == ToolFormat::Generic,
        };
        let mut options = LoadOptions {
            context: self.context,
            parallel: self.parallel,
            kv_tokens: self.kv_tokens,
            layers: self.layers.clone(),
            no_prefix_cache: self.no_prefix_cache,
            no_protect: self.no_protect,
            is_compact: self.compact,
            kv_type: self
                .kv_type
                .filter(|&ty| ty != KvType::F16)
                .map(|ty| ty.to_string())
                .unwrap_or_default(),
            drafting: Some(self.drafting()?).filter(|drafting| *drafting != Drafting::default()),
            manners: Some(manners).filter(|manners| *manners != Manners::default()),
            ..LoadOptions::default()
        };
        options.set_split(match self.split {
            Split::Auto => peer::Split::Auto,
            Split::Pipeline => peer::Split::Pipeline,
            Split::Tensor => peer::Split::Tensor,
            Split::Experts => peer::Split::Experts,
        });
        options.set_goal(match self.goal {
            Goal::Latency => peer::Goal::Latency,
            Goal::Throughput => peer::Goal::Throughput,
        });
        Ok(LoadRequest { name, source: Some(source), options: Some(options) })
    }

    fn drafting(&self) -> Result<Drafting> {
        let depth = self.draft_depth;
        let windows = self.draft_windows;
        let is_off = self.draft.as_deref() == Some("off");
        ensure!(
            !is_off || depth.or(windows).is_none(),
            "--draft off takes no --draft-depth or --draft-windows"
        );
        let model = self.draft.as_deref().filter(|&draft| !matches!(draft, "auto" | "off"));
        let model = model
            .map(|model| parse_source(model, None))
            .transpose()
            .context("--draft is not auto, off or a model")?;
        Ok(Drafting { is_off, model, depth, windows, ..Drafting::default() })
    }
}

/// Reads a `--chat-template` file, and checks that it is a template.
pub fn read_template(path: &Path) -> Result<String> {
    let shown = path.display();
    let source =
        fs::read_to_string(path).with_context(|| format!("cannot read --chat-template {shown}"))?;
    let is_empty = source.trim_start_matches('\u{feff}').trim().is_empty();
    ensure!(!is_empty, "--chat-template {shown} is empty; give a Jinja template");
    ChatTemplate::new(&source, "", "")?;
    Ok(ChatTemplate::strip_settings(&source))
}

fn layer_count(text: &str) -> Result<LayerCount, String> {
    let parsed = text.rsplit_once('=').and_then(|(node, count)| {
        // The coordinator reads a group, since only it knows whether a node has that very name.
        let node = node.trim();
        let is_named =
            (1..=MAX_GROUP_BYTES).contains(&node.len()) && node.chars().all(values::fits_name);
        let count = count.trim().parse().ok()?;
        is_named.then(|| LayerCount { node: node.into(), count })
    });
    parsed.ok_or_else(|| {
        "write each node's name and its layers, like desk=20,laptop=12, or a group's, like \
         desk+laptop=32"
            .into()
    })
}
