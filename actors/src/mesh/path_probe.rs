//! Finds the fastest of a peer's addresses, by timing a burst on a connection to each.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use covey_proto::NodeId;
use futures::future::join_all;
use quinn::Endpoint;
use tokio::time::timeout;

use super::handshake::{self, Credentials, Session};

/// A burst is about the size of a prefill chunk's activations, so that both latency and bandwidth
/// count.
const BURST_BYTES: usize = 256 << 10;
const BURSTS: usize = 3;

/// An address is ruled out if it takes longer than these to connect, or to carry the bursts.
const CONNECT_LIMIT: Duration = Duration::from_secs(1);
const BURSTS_LIMIT: Duration = Duration::from_secs(2);

/// A change of path interrupts the models that use the link. The new path must therefore take at most
/// this share of the old one's time, and also save [`MIN_SAVING`].
const MAX_TIME_RATIO: f64 = 0.7;
const MIN_SAVING: Duration = Duration::from_millis(2);

/// Returns an address that is clearly faster than the first, which is the one in use.
pub(super) async fn better_address(
    endpoint: &Endpoint,
    listen: SocketAddr,
    credentials: Credentials,
    peer: NodeId,
    addresses: &[SocketAddr],
) -> Option<SocketAddr> {
    let credentials = &Credentials { is_path_probe: true, ..credentials };
    let connect = async |address: &SocketAddr| {
        let target = address.to_string();
        let session =
            timeout(CONNECT_LIMIT, handshake::dial(endpoint, listen, &target, credentials));
        session.await.ok()?.ok().filter(|session| session.peer == peer)
    };
    // Paths may share a wire, so they are timed in turn.
    let mut times = Vec::new();
    for session in join_all(addresses.iter().map(connect)).await {
        let time = timeout(BURSTS_LIMIT, async { fastest_burst(session?).await }).await;
        times.push(time.ok().flatten().unwrap_or(BURSTS_LIMIT));
    }
    tracing::debug!("a burst to node {peer} at {addresses:?} takes {times:?}");
    let (best, address) = times.iter().zip(addresses).min()?;
    (*best <= times[0].mul_f64(MAX_TIME_RATIO) && *best + MIN_SAVING <= times[0])
        .then_some(*address)
}

async fn fastest_burst(mut session: Session) -> Option<Duration> {
    let burst = vec![0; BURST_BYTES];
    let mut times = Vec::new();
    for _ in 0..BURSTS {
        let start = Instant::now();
        session.sender.write_all(&burst).await.ok()?;
        session.receiver.read_exact(&mut [0]).await.ok()?;
        times.push(start.elapsed());
    }
    times.into_iter().min()
}

/// Acknowledges a dialler's bursts. The timeout allows for the dialler timing other paths first.
pub(super) async fn answer(mut session: Session) {
    let mut burst = vec![0; BURST_BYTES];
    let echo = async {
        while session.receiver.read_exact(&mut burst).await.is_ok() {
            session.sender.write_all(&[0]).await.ok();
        }
    };
    timeout(CONNECT_LIMIT + BURSTS_LIMIT * super::peer_exchange::MAX_ADDRESSES as u32, echo)
        .await
        .ok();
}
