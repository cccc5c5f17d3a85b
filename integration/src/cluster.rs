//! Several nodes, joined over loopback.

use anyhow::{Context, Result};

use crate::{Launch, Node};

/// Nodes that have all seen each other.
pub struct Cluster {
    /// The nodes, in the order of their launches.
    pub nodes: Vec<Node>,
}

impl Cluster {
    /// Starts the nodes, telling each only of the first, and waits until all have seen each other.
    pub async fn start(launches: impl IntoIterator<Item = Launch>) -> Result<Self> {
        let mut nodes: Vec<Node> = Vec::new();
        for launch in launches {
            let peer = nodes.first().map(|first| ["--peer", first.listen_address()]);
            let launch = launch.with(peer.as_ref().map_or(&[], |peer| peer));
            nodes.push(launch.start().await?);
        }
        for node in &nodes {
            node.await_nodes(nodes.len()).await?;
        }
        Ok(Self { nodes })
    }

    /// Starts nodes with these names and default settings.
    pub async fn named(names: &[&str]) -> Result<Self> {
        Self::start(names.iter().copied().map(Launch::named)).await
    }

    /// Takes the coordinator out of `nodes`. The node runs until it is dropped.
    pub fn take_coordinator(&mut self) -> Result<Node> {
        let status = self.nodes[0].status()?;
        let index = self.nodes.iter().position(|node| status["coordinator"] == node.name());
        Ok(self.nodes.remove(index.context("no node coordinates")?))
    }
}
