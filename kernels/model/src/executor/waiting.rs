//! What a rank does while a gather is open: it takes in the other ranks' parts, and uses the wait.

use covey_backend::Backend;

use super::forward_pass::{ForwardPass, Prefetched};
use super::program::Phase;
use super::{Executor, KvStore, RunError};

/// At most this many pieces of weights are read ahead in one wait. On a CPU that is 4 MiB, beyond
/// which the last would push the first out of a small cache.
const MAX_PREFETCHED_PIECES: usize = 128;

impl<B: Backend> Executor<B> {
    /// Takes in the part of the open gather that the rank `from` has sent.
    ///
    /// # Errors
    ///
    /// If the gather does not wait for that rank, or the part has another length. Nothing changes.
    pub fn receive(
        &self,
        pass: &mut ForwardPass<B>,
        from: usize,
        part: &[u8],
    ) -> Result<(), RunError> {
        Ok(pass.work.receive(&self.backend, from, part)?)
    }

    /// Uses a little of the time in which a pass waits for a gather, and says whether it found
    /// anything to do. It first runs the phases that do not depend on the gather, and then reads
    /// the weights that come next into the cache, for a few microseconds in each call.
    pub fn prefetch(&self, kv: &mut KvStore<B>, pass: &mut ForwardPass<B>) -> bool {
        let backend = &*self.backend;
        let is_waiting = pass.outgoing().is_some();
        let Some(layer) = self.layers.get(&pass.layer).filter(|_| is_waiting) else { return false };
        if layer.phases()[pass.phase] != Phase::Wait {
            let Some(state) = kv.state(self.state_layer(pass.layer)) else { return false };
            return layer.run_phase(&mut pass.phase, backend, state, &mut pass.work);
        }
        let work = &pass.work;
        let next_layer = self.layers.get(&(pass.layer + 1));
        let head = self.head.as_ref().filter(|_| next_layer.is_none()).map(|head| &head.output);
        let beyond = next_layer.into_iter().flat_map(|next| next.next_weights(0, work)).chain(head);
        let sees_beyond = !layer.has_yet_to_route(pass.phase);
        let ahead = layer.next_weights(pass.phase, work).chain(beyond.filter(|_| sees_beyond));
        let Prefetched { weights, pieces, total } = &mut pass.prefetched;
        if *total == MAX_PREFETCHED_PIECES {
            return false;
        }
        for weight in ahead.skip(*weights) {
            if backend.prefetch(weight, *pieces) {
                *pieces += 1;
                *total += 1;
                return true;
            }
            *weights += 1;
            *pieces = 0;
        }
        false
    }
}
