//! Each system's commands to open ports. A peer's system is not known, so all are given.

/// The rules that let UDP in on the ports from `first` to `last`.
pub fn rules(first: u16, last: u16) -> String {
    let ports =
        |mark| if first == last { first.to_string() } else { format!("{first}{mark}{last}") };
    let dashed = ports('-');
    let colon = ports(':');
    format!(
        "  ufw:        sudo ufw allow {colon}/udp
  firewalld:  sudo firewall-cmd --permanent --add-port={dashed}/udp && sudo firewall-cmd --reload
  macOS:      sudo /usr/libexec/ApplicationFirewall/socketfilterfw --add \"$(which covey)\" --unblockapp \"$(which covey)\"
  Windows:    netsh advfirewall firewall add rule name=Covey dir=in action=allow protocol=UDP localport={dashed}"
    )
}
