//! Asks the system what kind of interface leads to a peer.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    path::Path,
};

/// Whether packets for `peer` leave by Wi-Fi. It is false where the system does not say.
pub(super) fn is_wireless(peer: SocketAddr) -> bool {
    interface_to(peer).is_some_and(|name| is_wireless_interface(&name, Path::new("/sys/class/net")))
}

/// The name of the interface that the system routes `peer` through.
fn interface_to(peer: SocketAddr) -> Option<String> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    // Connecting a UDP socket picks its source address, and sends nothing.
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(peer).ok()?;
    let source = socket.local_addr().ok()?.ip();
    let interfaces = if_addrs::get_if_addrs().ok()?;
    Some(interfaces.into_iter().find(|interface| interface.ip() == source)?.name)
}

/// Linux marks a wireless interface's folder under `devices`, and Windows names it for its kind.
fn is_wireless_interface(name: &str, devices: &Path) -> bool {
    ["wireless", "phy80211"].iter().any(|entry| devices.join(name).join(entry).exists())
        || ["Wi-Fi", "WiFi", "WLAN"].iter().any(|kind| name.starts_with(kind))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_is_wireless_by_its_folder_or_its_name() {
        let devices = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(devices.path().join("wlp3s0/phy80211")).unwrap();
        std::fs::create_dir_all(devices.path().join("eth0")).unwrap();
        for (name, expected) in
            [("wlp3s0", true), ("eth0", false), ("Wi-Fi 2", true), ("Ethernet", false)]
        {
            assert_eq!(is_wireless_interface(name, devices.path()), expected, "{name}");
        }
    }

    #[test]
    fn loopback_has_an_interface_that_is_not_wireless() {
        let peer = (Ipv4Addr::LOCALHOST, 9).into();
        assert!(interface_to(peer).is_some());
        assert!(!is_wireless(peer));
    }
}
