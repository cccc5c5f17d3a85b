//! Flags, the environment and `config.toml`, read once into typed values.
//!
//! - `description`: machines that a file describes.
//! - `flags`, `load`: the node flags and the load flags.
//! - `environment`, `file`: the other two places where a node flag can be set.
//! - `layers`: their order of precedence.
//! - `values`: a parser for each kind of value.
//! - `memory`: what `--memory` leaves for models.
//! - `hub`: the variables that Hugging Face's clients share.

mod description;
mod environment;
mod file;
mod flags;
mod hub;
mod layers;
mod load;
pub mod memory;
#[cfg(test)]
mod tests;
mod values;

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{self, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use covey_actors::{Secret, WeightsConfig};
use covey_cpu::Isa;
pub use description::Description;
pub use environment::Environment;
pub use flags::{LocationFlags, MachineFlags, NodeFlags, PeerFlags};
use layers::Layers;
pub use load::{LoadFlags, read_template};
pub use values::DeviceChoice;

const LISTEN: (Ipv4Addr, u16) = (Ipv4Addr::UNSPECIFIED, 7470);
const API: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 7400);
const ADMIN: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 7401);

/// All that the user has set, with the defaults filled in. It has no `Debug`, since it holds keys.
pub struct Settings {
    pub data_dir: PathBuf,
    pub admin: SocketAddr,
    /// Whether the command line names a node, which must then be there.
    pub admin_given: bool,
    /// The secret from `COVEY_SECRET`.
    pub secret: Option<Secret>,
    pub name: String,
    pub memory_cap_bytes: Option<u64>,
    /// The count of `--threads`. Without it, the count is measured.
    pub threads: Option<usize>,
    pub isa: Isa,
    pub device: DeviceChoice,
    pub gpu_memory_cap_bytes: Option<u64>,
    pub weights: WeightsConfig,
    pub listen: SocketAddr,
    pub peers: Vec<String>,
    pub mdns: bool,
    pub api: SocketAddr,
    pub api_keys: Vec<String>,
    pub no_auth: bool,
    /// The node's own names, and then those of `--allow-host`.
    pub allowed_hosts: Vec<String>,
    pub allowed_origins: Vec<String>,
    /// The files with which the API is served over HTTPS.
    pub tls: Option<TlsFiles>,
    pub model: Option<String>,
    pub may_sleep: bool,
}

/// A PEM certificate chain and its key.
#[derive(Debug, PartialEq)]
pub struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl Settings {
    pub fn read(
        location: LocationFlags,
        flags: NodeFlags,
        environment: &Environment,
    ) -> Result<Self> {
        let data_dir = (location.data_dir.map(|folder| environment.expand_home(&folder)))
            .or(environment.path("COVEY_DATA_DIR")?)
            .or_else(|| Some(environment.local_data.as_ref()?.join("covey")))
            .context("this user has no data folder; set --data-dir")?;
        let data_dir = path::absolute(data_dir)?;
        let secret = environment.text("COVEY_SECRET")?.map(str::parse).transpose();

        let mut layers = Layers::read(environment, &data_dir)?;
        let machine = flags.machine;
        let mut file = |name, flag| -> Result<_> {
            let found = layers.path(name, flag)?;
            Ok(found.map(|(path, base)| path::absolute(base.join(path))).transpose()?)
        };
        let cache_dir = file("cache-dir", machine.cache_dir)?.unwrap_or(data_dir.join("cache"));
        let tls = match (file("tls-cert", flags.tls_cert)?, file("tls-key", flags.tls_key)?) {
            (Some(certificate), Some(key)) => Some(TlsFiles { certificate, key }),
            (None, None) => None,
            _ => bail!("--tls-cert and --tls-key go together; give both or neither"),
        };
        let name = layers.one("name", machine.name, values::node_name)?.unwrap_or_else(host_name);
        let own_names = [name.clone(), host_name()]
            .into_iter()
            .flat_map(|host| [format!("{host}.local"), host]);
        let allowed_hosts = layers.many("allow-host", flags.allow_host, values::host)?;
        let settings = Self {
            admin: layers.one("admin", location.admin, values::address)?.unwrap_or(ADMIN.into()),
            admin_given: location.admin.is_some(),
            secret: secret.context("bad value in COVEY_SECRET")?,
            name,
            memory_cap_bytes: layers.one("memory", machine.memory, values::memory)?,
            threads: layers.one("threads", machine.threads, values::threads)?,
            isa: layers.one("isa", machine.isa, values::isa)?.unwrap_or_else(Isa::best),
            device: layers.one("device", machine.device, values::device)?.unwrap_or_default(),
            gpu_memory_cap_bytes: layers.one(
                "gpu-memory",
                machine.gpu_memory,
                values::gpu_memory,
            )?,
            weights: hub::weights(
                environment,
                cache_dir,
                layers.one("disk", machine.disk, values::size)?,
            )?,
            listen: (layers.one("listen", flags.listen, values::listen_address)?)
                .unwrap_or(LISTEN.into()),
            peers: layers.many("peer", flags.peers.peer, values::peer)?,
            mdns: layers.one("no-mdns", flags.peers.no_mdns, values::switch)? != Some(true),
            api: layers.one("api", flags.api, values::address)?.unwrap_or(API.into()),
            api_keys: layers.many("api-key", flags.api_key, values::api_key)?,
            no_auth: layers.one("no-auth", flags.no_auth, values::switch)? == Some(true),
            allowed_hosts: own_names.chain(allowed_hosts).collect(),
            allowed_origins: layers.many("allow-origin", flags.allow_origin, values::origin)?,
            tls,
            model: layers.one("model", flags.model, values::text)?,
            may_sleep: layers.one("allow-sleep", flags.allow_sleep, values::switch)? == Some(true),
            data_dir: data_dir.clone(),
        };
        layers.finish()?;
        Ok(settings)
    }

    /// Refuses to open the API to other machines unless the user has said who may use it.
    pub fn check_access(&self) -> Result<()> {
        ensure!(
            !self.no_auth || self.api_keys.is_empty(),
            "--no-auth and --api-key contradict each other; keep one"
        );
        ensure!(
            self.api.ip().to_canonical().is_loopback() || self.no_auth || !self.api_keys.is_empty(),
            "--api {} can be reached from other machines; add --api-key KEY, or --no-auth to serve \
             anyone",
            self.api
        );
        Ok(())
    }

    /// The secret of this machine's cluster, if it has one.
    pub fn cluster_secret(&self) -> Result<Option<Secret>> {
        match &self.secret {
            Some(secret) => Ok(Some(secret.clone())),
            None => Ok(Secret::load(&self.data_dir)?),
        }
    }
}

fn host_name() -> String {
    let host =
        sysinfo::System::host_name().unwrap_or_default().replace(|c| !values::fits_name(c), "");
    let host = &host[..host.floor_char_boundary(values::MAX_NAME_BYTES)];
    values::node_name(host).unwrap_or_else(|_| "node".into())
}
