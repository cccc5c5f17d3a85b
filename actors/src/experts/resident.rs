//! One model's experts on a GPU: a fixed set, all in its memory.

use std::{ops::ControlFlow, sync::Arc};

use covey_backend::{Backend, FeedForward};
use covey_gpu::Gpu;
use covey_model::{Executor, ExpertSource, LoadError};
use covey_proto::{
    Failure, FailureKind,
    peer::{ExpertHits, ExpertShare},
};

use super::{Layer, OwnExperts, Selections, Store, store::unavailable};

type Routed<'a> = (&'a <Gpu as Backend>::Buffer, &'a <Gpu as Backend>::Routes);

pub(crate) struct Resident {
    gpu: Arc<Gpu>,
    source: ExpertSource<Gpu>,
    /// By number.
    networks: Vec<Option<FeedForward<<Gpu as Backend>::Weight>>>,
    share: ExpertShare,
}

impl Resident {
    /// The numbers of those that it holds, or is about to load.
    pub fn numbers(&self) -> &[u32] {
        &self.share.experts
    }

    /// Runs every expert that it has of a layer, and leaves all of the results to the host.
    pub fn warm_up(&self, layer: Layer, (input, routes): Routed<'_>) {
        let own = self.networks[layer.numbers()].iter().map(Option::as_ref);
        self.gpu.start_experts(input, routes, &own.collect::<Vec<_>>(), &[]);
    }
}

impl OwnExperts<Gpu> for Resident {
    type Task = ExpertHits;

    fn new(executor: &Executor<Gpu>, _: impl Fn() + Send + Sync) -> Result<Self, Failure> {
        let networks = (0..executor.spec().expert_counts().sum()).map(|_: usize| None).collect();
        let gpu = Arc::clone(executor.backend());
        let source = ExpertSource::of(executor);
        Ok(Self { gpu, source, networks, share: ExpertShare::default() })
    }

    /// It frees nothing, since a GPU's weights are kept only for the same share.
    fn assign(&mut self, share: &ExpertShare, _: &[f32]) {
        self.share = share.clone();
    }

    /// In the order of their numbers, so that a layer's lie together and take few dispatches.
    fn warm_up(
        &mut self,
        _: i64,
        mut progress: impl FnMut(u64, u64) -> ControlFlow<()>,
    ) -> Result<(), Failure> {
        let ExpertShare { ref experts, cache_bytes, .. } = self.share;
        for (done, &expert) in (1..).zip(experts) {
            let slot = self.networks.get_mut(expert as usize).ok_or_else(|| lacking(expert))?;
            if slot.is_none() {
                *slot = Some(self.source.load(expert as usize, None).map_err(unavailable)?);
            }
            if progress(cache_bytes / experts.len() as u64 * done, cache_bytes).is_break() {
                return Err(unavailable(LoadError::Abandoned));
            }
        }
        Ok(())
    }

    fn start(
        &mut self,
        Selections { experts, slots, .. }: Selections,
        layer: Layer,
        (input, routes): Routed<'_>,
    ) -> Result<ExpertHits, Failure> {
        let mut chosen = vec![None; layer.numbers().len()];
        for expert in experts {
            let network = self.networks[expert as usize].as_ref().ok_or_else(|| lacking(expert))?;
            chosen[(expert - layer.first) as usize] = Some(network);
        }
        self.gpu.start_experts(input, routes, &chosen, &slots);
        Ok(ExpertHits { pinned: slots.len() as u64, ..ExpertHits::default() })
    }

    fn go_on(
        &mut self,
        hits: &mut ExpertHits,
        _: &<Gpu as Backend>::Buffer,
        _: &mut [f32],
    ) -> Result<Option<ExpertHits>, Failure> {
        Ok(Some(*hits))
    }

    fn tiered(&mut self) -> Option<&mut Store> {
        None
    }
}

fn lacking(expert: u32) -> Failure {
    Failure::new(
        FailureKind::Internal,
        format!("a GPU was asked for expert {expert}, which it lacks"),
    )
}
