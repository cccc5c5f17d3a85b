//! A private network between Linux namespaces. It needs root and iproute2.

use std::process::Command;

use anyhow::Result;

use crate::{Launch, stdout_of};

/// Hosts on one bridge, which has a namespace of its own. None has a route to anything else.
pub struct Namespaces {
    prefix: String,
    made: Vec<String>,
}

impl Namespaces {
    /// Host `n` has the address 10.77.0.`n + 1`.
    pub fn new(hosts: usize) -> Result<Self> {
        let prefix = format!("covey-{:08x}", rand::random::<u32>());
        let mut network = Self { prefix, made: Vec::new() };
        let switch = network.add("switch")?;
        ip(&format!("-n {switch} link add lan up type bridge mcast_snooping 0"))?;
        for index in 0..hosts {
            let host = network.add(&index.to_string())?;
            let port = format!("port{index}");
            ip(&format!("-n {switch} link add {port} type veth peer name eth0 netns {host}"))?;
            ip(&format!("-n {switch} link set {port} master lan up"))?;
            ip(&format!("-n {host} address add 10.77.0.{}/24 dev eth0", index + 1))?;
            ip(&format!("-n {host} link set eth0 up"))?;
            ip(&format!("-n {host} link set lo up"))?;
            ip(&format!("-n {host} route add default dev eth0"))?;
        }
        Ok(network)
    }

    /// Puts a node on a host, with multicast on and the default `--listen`.
    pub fn host(&self, index: usize, launch: Launch) -> Launch {
        let wrapper =
            ["ip", "netns", "exec", &format!("{}-{index}", self.prefix)].map(String::from);
        Launch { wrapper: wrapper.into(), ..launch }.with(&[
            "--listen",
            "0.0.0.0:7470",
            "--no-mdns=false",
        ])
    }

    fn add(&mut self, suffix: &str) -> Result<String> {
        let name = format!("{}-{suffix}", self.prefix);
        ip(&format!("netns add {name}"))?;
        self.made.push(name.clone());
        Ok(name)
    }
}

impl Drop for Namespaces {
    fn drop(&mut self) {
        for name in &self.made {
            ip(&format!("netns delete {name}")).ok();
        }
    }
}

fn ip(arguments: &str) -> Result<String> {
    stdout_of(Command::new("ip").args(arguments.split(' ')))
}
