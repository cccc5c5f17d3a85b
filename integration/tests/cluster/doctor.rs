//! What `covey doctor` makes of networks that are broken in known ways.

use std::process::Command;

use covey_integration::{Cluster, Launch, Namespaces, covey};
use serde_json::Value;

/// Runs the doctor, and returns whether it passed, and its findings about peers with their
/// remedies.
fn peers(doctor: &mut Command) -> (bool, Vec<String>) {
    let output = doctor.arg("--json").output().unwrap();
    let findings: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    let peers = findings.iter().filter(|finding| finding["check"] == "peer");
    let texts = peers.map(|finding| format!("{} {}", finding["found"], finding["remedy"]));
    (output.status.success(), texts.collect())
}

fn assert_finds(doctor: &mut Command, passes: bool, words: &[&str]) {
    let (passed, found) = peers(doctor);
    assert!(passed == passes && found.len() == 1, "{found:?}");
    assert!(words.iter().all(|word| found[0].contains(word)), "{found:?}");
}

#[tokio::test]
async fn a_member_passes_and_a_wrong_secret_is_named() {
    let cluster = Cluster::named(&["a", "b"]).await.unwrap();
    let [a, b] = &cluster.nodes[..] else { unreachable!() };
    let doctor = || b.command(&["doctor", "--no-mdns", "--peer", a.listen_address()]).unwrap();
    assert_finds(&mut doctor(), true, &["a at 127.0.0.1:", "both ports"]);
    let wrong = ["different cluster secret", "--replace"];
    assert_finds(doctor().env("COVEY_SECRET", "07".repeat(32)), false, &wrong);
    assert!(!a.log().contains("secret"), "{}", a.log());
}

#[tokio::test]
#[ignore = "needs root, iproute2 and nftables"]
async fn a_cluster_that_mdns_shows_and_each_blocked_port_are_named() {
    let network = Namespaces::new(2).unwrap();
    let data = tempfile::tempdir().unwrap();
    let node = network.host(0, Launch::named("a")).start().await.unwrap();
    let invite = node.run(&["node", "invite"]).unwrap();
    let doctor = |arguments: &[&str]| {
        let mut doctor = covey(&network.place(1, Launch::default()).wrapper).unwrap();
        doctor.arg("doctor").args(arguments).env("COVEY_DATA_DIR", data.path());
        doctor
    };
    assert_finds(&mut doctor(&[]), true, &["another cluster is at 10.77.0.1:7470"]);
    for (ports, cause) in [
        ("7470", "port 7470 is blocked"),
        ("7471", "port 7471 is blocked"),
        ("7470-7471", "ports 7470 and 7471 are blocked"),
    ] {
        network.close_udp(0, ports).unwrap();
        let words = [cause, "ufw allow 7470:7471/udp", "firewall-cmd", "socketfilterfw", "netsh"];
        assert_finds(&mut doctor(&[invite.trim(), "--no-mdns"]), false, &words);
        network.run(0, "nft flush ruleset").unwrap();
    }
}
