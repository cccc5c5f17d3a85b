//! Why a network could not start.

use std::{io, net::SocketAddr};

use crate::trust::FileError;

/// Why [`Network::start`](super::Network::start) failed. Each message is whole without a source.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum NetworkError {
    #[error(
        "UDP port {port} is already in use, perhaps by another Covey node; stop that program, or \
         change --listen {listen} (a node needs that port and the next one up)"
    )]
    PortBusy { listen: SocketAddr, port: u16 },
    #[error(
        "cannot listen on UDP port {port}: {cause}; change --listen {listen} to an address of \
         this machine and a port above 1023"
    )]
    Listen { listen: SocketAddr, port: u16, cause: io::Error },
    #[error("--listen cannot have port 65535, because a node also needs the next port up")]
    LastPort,
    #[error(
        "--peer {0:?} is not a node's address; give its host and port, such as \
         192.168.1.20:7470, den.local:7470 or [fd00::2]:7470"
    )]
    Peer(String),
    #[error(transparent)]
    File(#[from] FileError),
    #[error("cannot start the network: {0}")]
    Start(io::Error),
}

impl NetworkError {
    pub(super) fn listen(listen: SocketAddr, port: u16, cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::AddrInUse => Self::PortBusy { listen, port },
            _ => Self::Listen { listen, port, cause },
        }
    }
}
