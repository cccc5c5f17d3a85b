//! The file that `covey plan --cluster` takes.

use std::{collections::HashSet, fs, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use covey_model::Limits;
use covey_placement::ETHERNETS;
use covey_proto::peer::LinkReport;
use serde::Deserialize;

use super::{memory, values};

/// The most machines for which the planner is quick.
const MAX_NODES: usize = 64;

/// A described cluster, in which every pair of machines has the same link.
pub struct Description {
    pub nodes: Vec<Machine>,
    pub link: LinkReport,
}

pub struct Machine {
    pub name: String,
    /// The memory that the machine gives to models.
    pub free_bytes: u64,
    pub limits: Limits,
    pub disk_bytes_per_second: f64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct File {
    node: Vec<Node>,
    round_trip_ms: Option<f64>,
    gigabits_per_second: Option<f64>,
    #[serde(default)]
    wifi: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Node {
    name: Option<String>,
    count: Option<usize>,
    memory: String,
    memory_gb_per_second: Option<f64>,
    disk_gb_per_second: Option<f64>,
    int8_tops: Option<f64>,
}

impl Description {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || Self::from_file(toml::from_str(&fs::read_to_string(path)?)?);
        read().with_context(|| format!("cannot use --cluster {}", path.display()))
    }

    fn from_file(file: File) -> Result<Self> {
        let link = file.link()?;
        let mut nodes = Vec::new();
        let mut names = HashSet::new();
        for node in file.node {
            let cap =
                values::memory(&node.memory).map_err(|problem| anyhow!("memory: {problem}"))?;
            let limits = Limits {
                read_bytes_per_second: 1e9
                    * figure("memory-gb-per-second", node.memory_gb_per_second, 60.0)?,
                int8_operations_per_second: 1e12 * figure("int8-tops", node.int8_tops, 3.0)?,
            };
            let disk_bytes_per_second =
                1e9 * figure("disk-gb-per-second", node.disk_gb_per_second, 2.0)?;
            let free_bytes = memory::for_models(Some(cap))?;
            let count = node.count.unwrap_or(1);
            ensure!(count <= MAX_NODES - nodes.len(), "describe at most {MAX_NODES} machines");
            for number in 1..=count {
                let name = match &node.name {
                    Some(name) if count == 1 => name.clone(),
                    Some(name) => format!("{name}-{number}"),
                    None => format!("pc-{}", nodes.len() + 1),
                };
                let name =
                    values::node_name(&name).map_err(|problem| anyhow!("name: {problem}"))?;
                ensure!(names.insert(name.clone()), "two machines are named {name}; rename one");
                nodes.push(Machine { name, free_bytes, limits, disk_bytes_per_second });
            }
        }
        ensure!(!nodes.is_empty(), "it describes no machine; add a [[node]] with its memory");
        Ok(Self { nodes, link })
    }
}

impl File {
    /// A round trip that is given holds for all messages. Otherwise the ranks of a tensor group, which
    /// poll, get the one that is usual for the fastest Ethernet within the rate.
    fn link(&self) -> Result<LinkReport> {
        let (usual_ms, usual_gigabits) = if self.wifi { (4.0, 0.3) } else { (0.5, 1.0) };
        let round_trip_us = 1e3 * figure("round-trip-ms", self.round_trip_ms, usual_ms)?;
        let gigabits = figure("gigabits-per-second", self.gigabits_per_second, usual_gigabits)?;
        let ethernet = ETHERNETS.iter().rfind(|ethernet| ethernet.gigabits_per_second <= gigabits);
        let ethernet = ethernet.filter(|_| !self.wifi && self.round_trip_ms.is_none());
        Ok(LinkReport {
            round_trip_us,
            polled_round_trip_us: ethernet.map_or(round_trip_us, |own| own.round_trip_us),
            bytes_per_second: 125e6 * gigabits,
            is_wireless: self.wifi,
            ..LinkReport::default()
        })
    }
}

fn figure(key: &str, given: Option<f64>, default: f64) -> Result<f64> {
    let value = given.unwrap_or(default);
    ensure!((1e-3..=1e6).contains(&value), "{key} is {value}; give a number from 0.001 to 1000000");
    Ok(value)
}
