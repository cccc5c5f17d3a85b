//! The bound on how many unproven connections a node entertains at once.

use std::{
    net::IpAddr,
    sync::{Arc, Weak},
};

/// Beyond this many handshakes, a dialler must first show that it receives at its address. That
/// costs it a round trip and this node no memory.
const UNCHECKED_HANDSHAKES: usize = 8;

const HANDSHAKES_PER_HOST: usize = 16;
const HANDSHAKES: usize = 64;

/// Counts the handshakes that other nodes have started.
#[derive(Default)]
pub(super) struct Gate(Vec<Weak<IpAddr>>);

/// What to do with a new connection.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Admission {
    /// The handshake counts until the pass is dropped.
    Enter(Arc<IpAddr>),
    CheckAddress,
    /// A real node dials again soon.
    Refuse,
}

impl Gate {
    pub fn admit(&mut self, host: IpAddr, is_checked: bool) -> Admission {
        self.0.retain(|pass| pass.strong_count() > 0);
        let from_host = self.0.iter().filter_map(Weak::upgrade).filter(|ip| **ip == host).count();
        if !is_checked && self.0.len() >= UNCHECKED_HANDSHAKES {
            Admission::CheckAddress
        } else if from_host >= HANDSHAKES_PER_HOST || self.0.len() >= HANDSHAKES {
            Admission::Refuse
        } else {
            let pass = Arc::new(host);
            self.0.push(Arc::downgrade(&pass));
            Admission::Enter(pass)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn handshakes_are_bounded_by_host_and_in_all_until_some_end() {
        let mut gate = Gate::default();
        let mut passes = Vec::new();
        let mut entered = |gate: &mut Gate, host: u8, is_checked| {
            let tries = (0..100).map(|_| gate.admit([192, 0, 2, host].into(), is_checked));
            let before = passes.len();
            passes.extend(tries.filter(|admission| matches!(admission, Admission::Enter(_))));
            passes.len() - before
        };
        assert_eq!(entered(&mut gate, 1, false), UNCHECKED_HANDSHAKES);
        assert_eq!(entered(&mut gate, 1, true), HANDSHAKES_PER_HOST - UNCHECKED_HANDSHAKES);
        let others: usize = (2..20).map(|host| entered(&mut gate, host, true)).sum();
        assert_eq!(others, HANDSHAKES - HANDSHAKES_PER_HOST);

        let host = [192, 0, 2, 99].into();
        assert_eq!(gate.admit(host, false), Admission::CheckAddress);
        assert_eq!(gate.admit(host, true), Admission::Refuse);
        passes.pop();
        assert_eq!(gate.admit(host, true), Admission::Enter(Arc::new(host)));
    }
}
