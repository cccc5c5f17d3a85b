//! Checks multicast, and the two ports and the version of every node that this machine knows of.
//!
//! A firewall lets a machine's own packets in, so a node's ports can be checked only from another
//! machine.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::SocketAddr,
    time::Duration,
};

use covey_actors::{
    Identity, Invite, Refusal, Secret, Version,
    diagnostics::{self, NodeAddr, ProbeAnswer, ProbeResult, Scan},
};
use covey_proto::NodeId;
use futures::{StreamExt, future::join_all, stream};
use tokio::{net::lookup_host, time::timeout};

use super::{Finding, firewall};
use crate::settings::Settings;

const LOOKUP_LIMIT: Duration = Duration::from_secs(5);

/// How many peers are probed at once. Each takes a socket for each of its addresses.
const PEERS_AT_ONCE: usize = 16;
const MAX_ADDRESSES: usize = 8;

const UPGRADE: &str = "Install the same release on every node.";
const REJOIN: &str =
    "Run `covey node invite` on one side, and `covey node join --replace INVITE` on the other.";
const LOOPBACK: &str = "If the node runs on another, connect that one to the network, start it \
                        without a loopback --listen, and make a new invite.";

/// A node that may be reached at any of several addresses.
struct Peer {
    addresses: Vec<SocketAddr>,
    source: PeerSource,
}

/// How this machine knows of a peer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PeerSource {
    /// The peer was named by `--peer` or an invite, so it ought to answer.
    Named,
    /// The peer has been connected to this machine before, and may be off.
    Remembered,
    /// The peer was found by mDNS. It may well belong to another cluster.
    Mdns,
}

pub async fn examine(settings: &Settings, invite: Option<Invite>) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut peers = Vec::new();
    let (invited, inviter) = invite.map(|invite| (invite.secret, invite.addresses)).unzip();
    let secret = invited.or(settings.cluster_secret().ok().flatten());
    let named = |addresses| Peer { addresses, source: PeerSource::Named };
    peers.extend(inviter.map(named));
    for name in &settings.peers {
        match timeout(LOOKUP_LIMIT, lookup_host(name)).await {
            Ok(Ok(addresses)) => peers.push(named(addresses.collect())),
            _ => findings.push(
                Finding::ok("peer", format_args!("the name in {name} cannot be looked up"))
                    .fail("Check its spelling, or give --peer an IP address."),
            ),
        }
    }

    let remembered =
        secret.iter().flat_map(|secret| diagnostics::remembered_peers(&settings.data_dir, secret));
    let mut known: BTreeMap<NodeId, Peer> = (remembered.flatten())
        .map(|NodeAddr { node, addresses }| {
            (node, Peer { addresses, source: PeerSource::Remembered })
        })
        .collect();
    if settings.mdns && !settings.listen.ip().to_canonical().is_loopback() {
        let own = Identity::load(&settings.data_dir).ok().flatten().map(|own| own.id());
        let mut scan = diagnostics::scan().await;
        if let Ok(scan) = &mut scan {
            scan.nodes.retain(|&(id, _)| Some(id) != own);
        }
        findings.push(multicast(&scan));
        for (id, address) in scan.into_iter().flat_map(|scan| scan.nodes) {
            let new = || Peer { addresses: Vec::new(), source: PeerSource::Mdns };
            known.entry(id).or_insert_with(new).addresses.insert(0, address);
        }
    } else {
        findings.push(Finding::ok("multicast", "off, so nodes need an invite or --peer"));
    }
    peers.extend(known.into_values());

    let is_member = secret.is_some();
    let secret = secret.unwrap_or_else(Secret::generate);
    findings.extend(probe_all(peers, &secret, is_member, &Version::current()).await);
    findings
}

fn multicast(scan: &io::Result<Scan>) -> Finding {
    let remedy = format!(
        "Nodes still join by an invite or --peer. To find them without, let mDNS in here:\n{}",
        firewall::rules(5353, 5353)
    );
    match scan {
        Err(error) => Finding::ok("multicast", format_args!("unusable: {error}")).warn(remedy),
        Ok(scan) if !scan.multicast_works => {
            Finding::ok("multicast", "nothing is heard").warn(remedy)
        }
        Ok(scan) => {
            let count = BTreeSet::from_iter(scan.nodes.iter().map(|(id, _)| id)).len();
            let nodes = if count == 1 { "node is" } else { "nodes are" };
            Finding::ok("multicast", format_args!("it works, and {count} other {nodes} in sight"))
        }
    }
}

/// Probes the peers, and returns one finding for each node, however many ways it is known.
async fn probe_all(
    mut peers: Vec<Peer>,
    secret: &Secret,
    is_member: bool,
    ours: &Version,
) -> Vec<Finding> {
    peers.sort_by_key(|peer| peer.source);
    let best_answer = async |peer: Peer| {
        let addresses = BTreeSet::from_iter(peer.addresses.into_iter().take(MAX_ADDRESSES));
        let probes =
            addresses.into_iter().map(|address| diagnostics::probe(address, secret, ours.clone()));
        let best = join_all(probes)
            .await
            .into_iter()
            .flatten()
            .min_by_key(|probed| (probed.data.id().is_none(), !probed.is_control_open));
        best.map(|probed| (probed, peer.source))
    };
    let answers: Vec<_> =
        stream::iter(peers).map(best_answer).buffered(PEERS_AT_ONCE).collect().await;
    let mut ids = BTreeSet::new();
    let mut addresses = BTreeSet::new();
    let distinct = answers.into_iter().flatten().filter(|(probed, _)| {
        addresses.insert(probed.address) && probed.data.id().is_none_or(|id| ids.insert(id))
    });
    distinct.map(|(probed, source)| diagnose(probed, source, is_member, ours)).collect()
}

fn diagnose(probed: ProbeResult, source: PeerSource, is_member: bool, ours: &Version) -> Finding {
    let ProbeResult { address, data, is_control_open } = probed;
    let port = address.port();
    let control_port = address.port().saturating_add(1);
    let rules = firewall::rules(port, control_port);
    let open = |lead| format!("{lead} that machine's firewall:\n{rules}");
    let blocked = |port| format!("its UDP port {port} is blocked");
    let both_blocked = format!("its UDP ports {port} and {control_port} are blocked");
    let about = |found: String| Finding::ok("peer", found);
    match data {
        ProbeAnswer::Member { name, .. } if !is_control_open => {
            about(format!("{name} at {address} answers, but {}", blocked(control_port)))
                .fail(open("A node needs both ports. Open"))
        }
        ProbeAnswer::Member { name, version, .. } => {
            let found = format!("{name} at {address} answers on both ports, and runs {version}");
            if version == *ours { about(found) } else { about(found).warn(UPGRADE) }
        }
        ProbeAnswer::Refused { refusal: Refusal::Version { theirs, name, .. }, .. } => {
            about(format!("{name} at {address} runs {theirs}, and this is {ours}")).fail(UPGRADE)
        }
        ProbeAnswer::Refused { .. } if !is_member || source == PeerSource::Mdns => {
            let way_in = "`covey node invite` there lets you in";
            about(format!("a node of another cluster is at {address}; {way_in}"))
        }
        ProbeAnswer::Refused { .. } => {
            about(format!("the node at {address} has a different cluster secret")).fail(REJOIN)
        }
        ProbeAnswer::Failed(cause) => {
            about(format!("{address} is no node's --listen port: {cause}"))
                .fail("Give the lower of the node's two ports.")
        }
        ProbeAnswer::Silent if is_control_open => {
            about(format!("a node runs at {address}, but {}", blocked(port)))
                .fail(open("A node needs both ports. Open"))
        }
        ProbeAnswer::Silent if source == PeerSource::Mdns => {
            about(format!("a node is in sight at {address}, but {both_blocked}")).fail(open("Open"))
        }
        ProbeAnswer::Silent => {
            let (cause, remedy) = if address.ip().to_canonical().is_loopback() {
                ("that is this machine".into(), LOOPBACK.into())
            } else {
                let remedy = open("If `covey node join` runs there, open");
                (format!("it is off, or {both_blocked}"), remedy)
            };
            let finding = about(format!("nothing answers at {address}: {cause}"));
            match source {
                PeerSource::Named => finding.fail(remedy),
                _ => finding.warn(remedy),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use covey_actors::{Network, NetworkConfig};

    use super::{super::Grade, *};

    #[test]
    fn no_firewall_is_blamed_for_an_invite_from_a_machine_with_no_network() {
        let address = ([127, 0, 0, 1], 7470).into();
        let probed = ProbeResult { address, data: ProbeAnswer::Silent, is_control_open: false };
        let finding = diagnose(probed, PeerSource::Named, true, &Version::current());
        assert_eq!((finding.grade, finding.remedy.as_deref()), (Grade::Fail, Some(LOOPBACK)));
    }

    #[actix::test]
    async fn a_node_of_another_protocol_is_named_once_with_both_versions() {
        let folder = tempfile::tempdir().unwrap();
        let secret = Secret::generate();
        let config = NetworkConfig {
            identity: Identity::generate(),
            name: "attic".into(),
            secret: secret.clone(),
            listen: ([127, 0, 0, 1], 0).into(),
            peers: Vec::new(),
            mdns: false,
            data_dir: folder.path().into(),
        };
        let network = Network::start(config).await.unwrap();
        let peers = [PeerSource::Remembered, PeerSource::Named]
            .map(|source| Peer { addresses: network.addresses(), source });
        let theirs = Version::current();
        let ours = Version { protocol: theirs.protocol + 1, software: "9.0.0".into() };
        let findings = probe_all(peers.into(), &secret, true, &ours).await;
        let [Finding { grade: Grade::Fail, found, .. }] = &findings[..] else {
            panic!("{findings:?}")
        };
        assert!(found.starts_with("attic at 127.0.0.1:"), "{found}");
        assert!(found.ends_with(&format!("runs {theirs}, and this is {ours}")), "{found}");
    }
}
