//! The node flags as the command line gives them. An absent flag is looked up in the environment
//! and then in `config.toml`, so none has a default here.

use std::{net::SocketAddr, path::PathBuf};

use clap::Args;
use covey_cpu::Isa;

use super::values::{self, DeviceChoice};

/// Flags that find this machine's node. Every command takes them, anywhere on the line.
#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Finding the node")]
pub struct LocationFlags {
    /// The node's identity, secret, catalog and config.toml [default: the platform's data folder]
    #[arg(long, global = true, value_name = "DIR", value_parser = values::path)]
    pub data_dir: Option<PathBuf>,

    /// The node's gRPC admin service [default: 127.0.0.1:7401]
    #[arg(long, global = true, value_name = "ADDR", value_parser = values::address)]
    pub admin: Option<SocketAddr>,
}

/// Flags for what a node gives to models.
#[derive(Args, Clone, Default, PartialEq)]
#[command(next_help_heading = "This machine")]
pub struct MachineFlags {
    /// The name that status shows [default: the host name]
    #[arg(long, value_parser = values::node_name)]
    pub name: Option<String>,

    /// A cap on the process's peak resident memory, such as 600MiB or 12GB [default: the free RAM
    /// less a tenth]
    #[arg(long, value_name = "SIZE", value_parser = values::memory)]
    pub memory: Option<u64>,

    /// Compute threads [default: the usable physical cores, or fewer if that measures faster]
    #[arg(long, value_name = "N", value_parser = values::threads)]
    pub threads: Option<usize>,

    /// Force an instruction set; all give the same answers [default: the best that this CPU has]
    #[arg(long, value_parser = values::isa)]
    pub isa: Option<Isa>,

    /// auto lets the planner choose; gpu gives the GPU every layer that it can run and hold, even
    /// when that is slower [default: auto]
    #[arg(long, value_name = "auto|cpu|gpu", value_parser = values::device)]
    pub device: Option<DeviceChoice>,

    /// A cap on what models take of each GPU's memory [default: what is free, less a reserve]
    #[arg(long, value_name = "SIZE", value_parser = values::gpu_memory)]
    pub gpu_memory: Option<u64>,

    /// A cap on cached weights, such as 50GB [default: the free space less a reserve]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub disk: Option<u64>,

    /// Where converted and fetched weights go [default: cache, in the data folder]
    #[arg(long, value_name = "DIR", value_parser = values::path)]
    pub cache_dir: Option<PathBuf>,
}

/// Flags for how other nodes are found.
#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Finding other nodes")]
pub struct PeerFlags {
    /// Another node's --listen address; one is enough to find them all. Repeatable
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', value_parser = values::peer)]
    pub peer: Vec<String>,

    /// Use no multicast to find other nodes
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = values::switch)]
    pub no_mdns: Option<bool>,
}

/// The flags of a node that opens ports.
#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Node flags (also COVEY_<FLAG>, or in config.toml)")]
pub struct NodeFlags {
    /// UDP, for other nodes: this port and the next one up [default: 0.0.0.0:7470]
    #[arg(long, value_name = "ADDR", value_parser = values::listen_address)]
    pub listen: Option<SocketAddr>,

    /// HTTP, for clients. Beyond loopback it needs --api-key or --no-auth [default: 127.0.0.1:7400]
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    pub api: Option<SocketAddr>,

    /// A key that clients must send. Repeatable
    #[arg(long, value_name = "KEY", value_parser = values::api_key)]
    pub api_key: Vec<String>,

    /// Serve whoever reaches --api, with no key
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = values::switch)]
    pub no_auth: Option<bool>,

    /// A name that clients may reach this node by, beside its own names and addresses. Repeatable
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = values::host)]
    pub allow_host: Vec<String>,

    /// A web page that may call the API, such as https://chat.example, or * for any. Repeatable
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',', value_parser = values::origin)]
    pub allow_origin: Vec<String>,

    /// Serve the API over HTTPS, with this PEM certificate chain
    #[arg(long, value_name = "FILE", value_parser = values::path)]
    pub tls_cert: Option<PathBuf>,

    /// The certificate's PEM key
    #[arg(long, value_name = "FILE", value_parser = values::path)]
    pub tls_key: Option<PathBuf>,

    /// Load this model after joining, unless the cluster already has one of its name
    #[arg(long, value_parser = values::text)]
    pub model: Option<String>,

    /// Let the machine fall asleep when its user is away, even while the node has work
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", value_parser = values::switch)]
    pub allow_sleep: Option<bool>,

    #[command(flatten)]
    pub peers: PeerFlags,

    #[command(flatten)]
    pub machine: MachineFlags,
}

impl From<&MachineFlags> for NodeFlags {
    fn from(machine: &MachineFlags) -> Self {
        Self { machine: machine.clone(), ..Self::default() }
    }
}
