//! The file that `covey plan --cluster` takes.

use std::{collections::HashSet, fs, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use covey_cpu::Roofline;
use serde::Deserialize;

use super::{memory, values};

/// The most machines for which the planner is quick.
const MAX_NODES: usize = 64;

/// A described cluster, in which every pair of machines has the same link.
pub struct Description {
    pub nodes: Vec<Machine>,
    pub round_trip_us: f64,
    pub bytes_per_second: f64,
}

pub struct Machine {
    pub name: String,
    /// The memory that the machine gives to models.
    pub free_bytes: u64,
    pub limits: Roofline,
    pub disk_bytes_per_second: f64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct File {
    node: Vec<Node>,
    round_trip_ms: Option<f64>,
    gigabits_per_second: Option<f64>,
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
        let mut nodes = Vec::new();
        let mut names = HashSet::new();
        for node in file.node {
            let cap =
                values::memory(&node.memory).map_err(|problem| anyhow!("memory: {problem}"))?;
            let limits = Roofline {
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
        Ok(Self {
            nodes,
            round_trip_us: 1e3 * figure("round-trip-ms", file.round_trip_ms, 0.5)?,
            bytes_per_second: 125e6 * figure("gigabits-per-second", file.gigabits_per_second, 1.0)?,
        })
    }
}

fn figure(key: &str, given: Option<f64>, default: f64) -> Result<f64> {
    let value = given.unwrap_or(default);
    ensure!((1e-3..=1e6).contains(&value), "{key} is {value}; give a number from 0.001 to 1000000");
    Ok(value)
}
