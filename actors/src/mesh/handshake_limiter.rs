//! Bounds the number of incoming connections that have not yet proved the secret.

use std::{
    net::IpAddr,
    sync::{Arc, Weak},
};

/// Beyond this many handshakes, a dialler must first validate its address with a QUIC Retry. That
/// costs the dialler a round trip and this node no memory.
const MAX_UNVALIDATED_HANDSHAKES: usize = 8;

const MAX_HANDSHAKES_PER_HOST: usize = 16;
const MAX_HANDSHAKES: usize = 64;

/// Counts the handshakes that other nodes have started.
#[derive(Default)]
pub(super) struct HandshakeLimiter(Vec<Weak<IpAddr>>);

/// What to do with an incoming connection.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Admission {
    /// The handshake counts against the limits until this permit is dropped.
    Accept(Arc<IpAddr>),
    Retry,
    /// The limits are reached. A real node dials again soon.
    Refuse,
}

impl HandshakeLimiter {
    pub fn admit(&mut self, host: IpAddr, is_validated: bool) -> Admission {
        self.0.retain(|permit| permit.strong_count() > 0);
        let from_host = self.0.iter().filter_map(Weak::upgrade).filter(|ip| **ip == host).count();
        if !is_validated && self.0.len() >= MAX_UNVALIDATED_HANDSHAKES {
            Admission::Retry
        } else if from_host >= MAX_HANDSHAKES_PER_HOST || self.0.len() >= MAX_HANDSHAKES {
            Admission::Refuse
        } else {
            let permit = Arc::new(host);
            self.0.push(Arc::downgrade(&permit));
            Admission::Accept(permit)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn handshakes_are_bounded_by_host_and_in_all_until_some_end() {
        let mut limiter = HandshakeLimiter::default();
        let mut permits = Vec::new();
        let mut accepted = |limiter: &mut HandshakeLimiter, host: u8, is_validated| {
            let tries = (0..100).map(|_| limiter.admit([192, 0, 2, host].into(), is_validated));
            let before = permits.len();
            permits.extend(tries.filter(|admission| matches!(admission, Admission::Accept(_))));
            permits.len() - before
        };
        assert_eq!(accepted(&mut limiter, 1, false), MAX_UNVALIDATED_HANDSHAKES);
        assert_eq!(
            accepted(&mut limiter, 1, true),
            MAX_HANDSHAKES_PER_HOST - MAX_UNVALIDATED_HANDSHAKES
        );
        let others: usize = (2..20).map(|host| accepted(&mut limiter, host, true)).sum();
        assert_eq!(others, MAX_HANDSHAKES - MAX_HANDSHAKES_PER_HOST);

        let host = [192, 0, 2, 99].into();
        assert_eq!(limiter.admit(host, false), Admission::Retry);
        assert_eq!(limiter.admit(host, true), Admission::Refuse);
        permits.pop();
        assert_eq!(limiter.admit(host, true), Admission::Accept(Arc::new(host)));
    }
}
