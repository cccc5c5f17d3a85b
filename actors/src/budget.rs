//! The memory that a node's models share. Whoever is about to allocate reserves first.

use std::time::Duration;

use bytesize::ByteSize;
use covey_proto::{Failure, FailureKind};
use tokio::{sync::watch, time::timeout};

/// Orders for several models come in any order, so one that grows waits for another to shrink.
const WAIT_LIMIT: Duration = Duration::from_secs(10);

/// A number of bytes, and how many of them are reserved.
#[derive(Clone)]
pub(crate) struct Budget {
    total_bytes: u64,
    used_bytes: watch::Sender<u64>,
}

/// Bytes of a [`Budget`], which go back when this is dropped.
pub(crate) struct Reservation {
    budget: Budget,
    bytes: u64,
}

impl Budget {
    pub fn new(total_bytes: u64) -> Self {
        Self { total_bytes, used_bytes: watch::Sender::default() }
    }

    /// A reservation of nothing, to be grown.
    pub fn empty(&self) -> Reservation {
        Reservation { budget: self.clone(), bytes: 0 }
    }

    /// Reserves what is free now, up to `most_bytes`.
    pub fn spare(&self, most_bytes: u64) -> Reservation {
        let mut spare = self.empty();
        self.used_bytes.send_modify(|used| {
            spare.bytes = most_bytes.min(self.total_bytes - *used);
            *used += spare.bytes;
        });
        spare
    }

    /// Refuses at once what no wait could make room for.
    pub fn check(&self, bytes: u64) -> Result<(), Failure> {
        if bytes > self.total_bytes { Err(shortfall(bytes, self.total_bytes)) } else { Ok(()) }
    }
}

impl Reservation {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Holds at least `bytes` from now on, or fails and holds what it did.
    pub async fn grow_to(&mut self, bytes: u64) -> Result<(), Failure> {
        let Budget { total_bytes, used_bytes } = &self.budget;
        self.budget.check(bytes)?;
        let more = bytes.saturating_sub(self.bytes);
        let take = |used: &mut u64| {
            let fits = more <= total_bytes - *used;
            *used += if fits { more } else { 0 };
            fits
        };
        let mut changes = used_bytes.subscribe();
        let wait = async {
            while !used_bytes.send_if_modified(take) {
                changes.changed().await.ok();
            }
        };
        let free = || total_bytes - *used_bytes.borrow() + self.bytes;
        timeout(WAIT_LIMIT, wait).await.map_err(|_| shortfall(bytes, free()))?;
        self.bytes += more;
        Ok(())
    }

    /// Takes over another reservation of the same budget.
    pub fn absorb(&mut self, mut other: Self) {
        self.bytes += std::mem::take(&mut other.bytes);
    }

    /// Gives back whatever it holds beyond `bytes`.
    pub fn shrink_to(&mut self, bytes: u64) {
        let less = self.bytes.saturating_sub(bytes);
        if less > 0 {
            self.bytes -= less;
            self.budget.used_bytes.send_modify(|used| *used -= less);
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

fn shortfall(needed_bytes: u64, free_bytes: u64) -> Failure {
    let message = format!(
        "the stage needs {} of memory and this node has {} to give; raise its --memory, unload \
         another model or lower --context",
        ByteSize(needed_bytes),
        ByteSize(free_bytes)
    );
    Failure::new(FailureKind::Unavailable, message)
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_reservation_waits_until_another_shrinks_and_every_byte_comes_back() {
        let budget = Budget::new(100);
        let (mut first, mut second) = (budget.spare(70), budget.empty());
        {
            let mut growing = Box::pin(second.grow_to(50));
            assert!((&mut growing).now_or_never().is_none());
            first.shrink_to(51);
            assert!((&mut growing).now_or_never().is_none());
            first.shrink_to(50);
            growing.await.unwrap();
        }
        assert_eq!(budget.spare(1).bytes(), 0);
        assert!(second.grow_to(101).await.unwrap_err().message.contains("101 B"));
        drop((first, second));
        assert_eq!(budget.spare(u64::MAX).bytes(), 100);
    }
}
