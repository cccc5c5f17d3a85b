//! Private networks between Linux namespaces. They need root, iproute2, nftables and VDE.

use std::{
    process::{Child, Command, Stdio},
    time::Duration,
};

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::{Launch, eventually, stdout_of};

const SWITCH: &str = "switch";

/// Hosts on bridges, which have a namespace of their own. No host has a route to anything else.
pub struct Namespaces {
    prefix: String,
    made: Vec<String>,
    hosts: usize,
    helpers: Vec<Child>,
    folder: TempDir,
}

/// What a host's link does to packets, in each direction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Impairment {
    /// The mean delay.
    pub delay: Duration,
    /// How far a packet's delay may be from that, either way.
    pub jitter: Duration,
    /// The share of packets that are lost, in percent.
    pub loss_percent: f64,
}

impl Namespaces {
    /// Creates this many hosts on LAN 0.
    pub fn new(hosts: usize) -> Result<Self> {
        let prefix = format!("covey-{:08x}", rand::random::<u32>());
        let folder = TempDir::new()?;
        let mut network = Self { prefix, made: Vec::new(), hosts, helpers: Vec::new(), folder };
        for name in (0..hosts).map(|host| host.to_string()).chain([SWITCH.into()]) {
            let name = format!("{}-{name}", network.prefix);
            stdout_of(Command::new("ip").args(["netns", "add", &name]))?;
            network.made.push(name);
        }
        network.add_lan(0)?;
        for host in 0..hosts {
            network.run(host, "ip link set lo up")?;
            network.run(host, "ip route add default dev eth0")?;
        }
        Ok(network)
    }

    /// Joins all hosts by one more bridge, on which host `n` is 10.77.`lan`.`n + 1` at eth`lan`.
    pub fn add_lan(&self, lan: u8) -> Result<()> {
        self.run(SWITCH, &format!("ip link add lan{lan} up type bridge mcast_snooping 0"))?;
        for host in 0..self.hosts {
            let port = format!("port{lan}-{host}");
            let far = format!("{}-{host}", self.prefix);
            self.run(
                SWITCH,
                &format!("ip link add {port} type veth peer name eth{lan} netns {far}"),
            )?;
            self.run(SWITCH, &format!("ip link set {port} master lan{lan} up"))?;
            self.run(host, &format!("ip address add 10.77.{lan}.{}/24 dev eth{lan}", host + 1))?;
            self.run(host, &format!("ip link set eth{lan} up"))?;
        }
        Ok(())
    }

    /// Puts a node on a host, with multicast on and the default `--listen`.
    pub fn host(&self, host: usize, launch: Launch) -> Launch {
        self.place(host, launch).with(&["--listen", "0.0.0.0:7470", "--no-mdns=false"])
    }

    /// Puts a node on a host, and changes none of its flags.
    pub fn place(&self, host: usize, launch: Launch) -> Launch {
        let inside = ["ip", "netns", "exec", &format!("{}-{host}", self.prefix)].map(String::from);
        Launch { wrapper: [&inside, &launch.wrapper[..]].concat(), ..launch }
    }

    /// Runs a command on a host, and returns its output. Spaces separate the command's words.
    pub fn run(&self, host: impl std::fmt::Display, words: &str) -> Result<String> {
        stdout_of(&mut self.command(host, words))
    }

    /// Has host `to` drop all that comes from host `from` on LAN 0.
    pub fn block(&self, from: usize, to: usize) -> Result<()> {
        self.drop_input(to, &format!("ip saddr 10.77.0.{}", from + 1))
    }

    /// Has a host drop what comes to a UDP port, or to a range such as `7470-7471`.
    pub fn close_udp(&self, host: usize, ports: &str) -> Result<()> {
        self.drop_input(host, &format!("udp dport {ports}"))
    }

    fn drop_input(&self, host: usize, packets: &str) -> Result<()> {
        self.run(host, "nft add table ip faults")?;
        self.run(host, "nft add chain ip faults in { type filter hook input priority 0 ; }")?;
        self.run(host, &format!("nft add rule ip faults in {packets} drop")).map(drop)
    }

    /// Routes a host's link to LAN 0 through VDE's `wirefilter`, which needs no kernel module.
    pub async fn impair(&mut self, host: usize, impairment: Impairment) -> Result<()> {
        self.run(SWITCH, &format!("ip link add side{host} up type bridge mcast_snooping 0"))?;
        self.run(SWITCH, &format!("ip link set port0-{host} master side{host}"))?;
        for (tap, bridge) in [("near", format!("side{host}")), ("far", "lan0".into())] {
            self.run(SWITCH, &format!("ip tuntap add {tap}{host} mode tap"))?;
            self.run(SWITCH, &format!("ip link set {tap}{host} master {bridge} up"))?;
        }
        let hub = self.folder.path().join(host.to_string());
        self.spawn(&format!("vde_switch --hub --tap near{host} --sock {}", hub.display()))?;
        eventually(async || {
            ensure!(hub.join("ctl").exists(), "vde_switch has not started");
            Ok(())
        })
        .await?;
        let Impairment { delay, jitter, loss_percent } = impairment;
        let [delay, jitter] = [delay, jitter].map(|time| time.as_secs_f64() * 1e3);
        let ends = format!("{}:tap://far{host}", hub.display());
        self.spawn(&format!("wirefilter -v {ends} -d {delay}+{jitter} -l {loss_percent}"))
    }

    /// Limits what every host sends on LAN 0 to this rate. The bucket holds two full packets, so that
    /// short bursts take their time as on a wire.
    pub fn limit_rate(&self, megabits_per_second: u32) -> Result<()> {
        for host in 0..self.hosts {
            let bucket = format!("tbf rate {megabits_per_second}mbit burst 3200 limit 4000000");
            self.run(host, &format!("tc qdisc replace dev eth0 root {bucket}"))?;
        }
        Ok(())
    }

    /// Starts a VDE program, which ends when its standard input closes.
    fn spawn(&mut self, words: &str) -> Result<()> {
        let helper =
            self.command(SWITCH, words).stdin(Stdio::piped()).stdout(Stdio::null()).spawn();
        self.helpers.push(helper?);
        Ok(())
    }

    fn command(&self, host: impl std::fmt::Display, words: &str) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &format!("{}-{host}", self.prefix)]).args(words.split(' '));
        command
    }
}

impl Drop for Namespaces {
    fn drop(&mut self) {
        for helper in &mut self.helpers {
            helper.kill().and_then(|()| helper.wait()).ok();
        }
        for name in &self.made {
            stdout_of(Command::new("ip").args(["netns", "delete", name])).ok();
        }
    }
}
