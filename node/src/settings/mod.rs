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

use anyhow::{Context, Result, ensure};
use covey_actors::{Secret, WeightsConfig};
use covey_cpu::Isa;
pub use description::Description;
pub use environment::Environment;
pub use flags::{MachineFlags, NodeFlags, PlaceFlags};
use layers::Layers;
pub use load::LoadFlags;

const LISTEN: (Ipv4Addr, u16) = (Ipv4Addr::UNSPECIFIED, 7470);
const API: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 7400);
const ADMIN: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 7401);

/// All that the user has set, with the defaults filled in. It has no `Debug`, since it holds keys.
pub struct Settings {
    pub data_dir: PathBuf,
    pub admin: SocketAddr,
    /// Whether the command line names a node, which must then be there.
    pub admin_given: bool,
    /// From `COVEY_SECRET`.
    pub secret: Option<Secret>,
    pub name: String,
    pub memory_cap_bytes: Option<u64>,
    pub threads: usize,
    pub isa: Isa,
    pub weights: WeightsConfig,
    pub listen: SocketAddr,
    pub peers: Vec<String>,
    pub mdns: bool,
    pub api: SocketAddr,
    pub api_keys: Vec<String>,
    pub no_auth: bool,
    pub model: Option<String>,
}

impl Settings {
    pub fn read(place: PlaceFlags, flags: NodeFlags, environment: &Environment) -> Result<Self> {
        let data_dir = (place.data_dir.map(|folder| environment.expand_home(&folder)))
            .or(environment.path("COVEY_DATA_DIR")?)
            .or_else(|| Some(environment.local_data.as_ref()?.join("covey")))
            .context("this user has no data folder; set --data-dir")?;
        let data_dir = path::absolute(data_dir)?;
        let secret = environment.text("COVEY_SECRET")?.map(str::parse).transpose();

        let mut layers = Layers::read(environment, &data_dir)?;
        let machine = flags.machine;
        let cache_dir = match layers.path("cache-dir", machine.cache_dir)? {
            Some((folder, base)) => path::absolute(base.join(folder))?,
            None => data_dir.join("cache"),
        };
        let settings = Self {
            admin: layers.one("admin", place.admin, values::address)?.unwrap_or(ADMIN.into()),
            admin_given: place.admin.is_some(),
            secret: secret.context("bad value in COVEY_SECRET")?,
            name: layers.one("name", machine.name, values::node_name)?.unwrap_or_else(host_name),
            memory_cap_bytes: layers.one("memory", machine.memory, values::memory)?,
            threads: (layers.one("threads", machine.threads, values::threads)?)
                .unwrap_or_else(covey_cpu::default_threads),
            isa: layers.one("isa", machine.isa, values::isa)?.unwrap_or_else(Isa::best),
            weights: hub::weights(
                environment,
                cache_dir,
                layers.one("disk", machine.disk, values::size)?,
            )?,
            listen: (layers.one("listen", flags.listen, values::listen_address)?)
                .unwrap_or(LISTEN.into()),
            peers: layers.many("peer", flags.peer, values::peer)?,
            mdns: layers.one("no-mdns", flags.no_mdns, values::switch)? != Some(true),
            api: layers.one("api", flags.api, values::address)?.unwrap_or(API.into()),
            api_keys: layers.many("api-key", flags.api_key, values::api_key)?,
            no_auth: layers.one("no-auth", flags.no_auth, values::switch)? == Some(true),
            model: layers.one("model", flags.model, values::text)?,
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
