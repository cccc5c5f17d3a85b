//! A pipeline whose stages are tensor groups, with all ranks in this process.

use std::ops::Range;

use super::*;

pub struct Member {
    pub executor: Executor<Cpu>,
    pub kv: KvStore<Cpu>,
    pub pass: ForwardPass<Cpu>,
}

/// One stage's ranks.
pub struct Group(pub Vec<Member>);

/// Sees each part before its recipient does: the recipient, the sender's index, and the part.
pub type OnPart<'a> = dyn FnMut(&mut Member, usize, &mut Vec<u8>) + 'a;

/// Has a group of every kind, so that it serves any model with any KV type.
pub fn full_layout() -> CacheLayout {
    let window = CacheKind::Window { tokens: u32::MAX };
    let kinds = [CacheKind::Full, CacheKind::Slot, window, CacheKind::ExactTail];
    CacheLayout::new(kinds.map(|kind| CacheGroup { kind, blocks: PAGES }).into()).unwrap()
}

impl Group {
    /// Loads each rank from the source that `source_for` gives it.
    pub fn new(
        source_for: impl Fn(&Rank) -> Arc<dyn TensorSource>,
        layers: Range<usize>,
        weights: &[u32],
        ty: KvType,
    ) -> Self {
        let member = |rank: Rank| {
            let backend = cpu(1 + rank.index() / 4);
            let config = ExecutorConfig { mtp: true, ..LIMITS };
            let pass = ForwardPass::new(&*backend);
            let mut executor =
                Executor::for_rank(backend, source_for(&rank), config, rank).unwrap();
            executor.load(layers.clone(), |_, _| ControlFlow::Continue(())).unwrap();
            let kv = executor.new_kv(ty, &full_layout()).unwrap();
            Member { executor, kv, pass }
        };
        Self(Shares::new(weights.to_vec()).unwrap().ranks().map(member).collect())
    }

    /// Runs a step in lockstep, and gives its activations or else rank 0's results.
    pub fn run(
        &mut self,
        step: &Step<'_>,
        on_part: &mut OnPart<'_>,
    ) -> Result<(Vec<f32>, Vec<SpanResult>), RunError> {
        let spans: Vec<_> = step.spans.iter().map(without_sampling).collect();
        let followed = Step { spans: &spans, ..*step };
        let step_of = |index: usize| if index == 0 { step } else { &followed };
        for (index, Member { executor, kv, pass }) in self.0.iter_mut().enumerate() {
            executor.begin(kv, step_of(index), pass)?;
        }
        for gather in 0.. {
            let mut parts = Vec::new();
            for (index, Member { executor, kv, pass }) in self.0.iter_mut().enumerate() {
                let yielded = match executor.advance(kv, pass, usize::MAX, |_| ())? {
                    Yield::Done => executor.read_out(kv, step_of(index), pass)?,
                    yielded => yielded,
                };
                assert_eq!(pass.outgoing().is_some(), yielded == Yield::Gather);
                if let Some(part) = pass.outgoing() {
                    assert_eq!(part.index, gather);
                    parts.push((part.recipients, part.bytes.to_vec()));
                }
                // Only some ranks have to wait, and use the time.
                while index % 2 == 1 && executor.prefetch(kv, pass) {}
            }
            if parts.is_empty() {
                break;
            }
            self.deliver(&parts, on_part)?;
        }
        let mut outputs = Vec::new();
        for (index, Member { executor, kv, pass }) in self.0.iter_mut().enumerate() {
            outputs.push(match executor.finish(kv, step_of(index), pass)? {
                Output::Activations(values) => (values.to_vec(), Vec::new()),
                Output::Tokens(all) => (Vec::new(), all.into_iter().map(Result::unwrap).collect()),
            });
        }
        let first = outputs.remove(0);
        assert!(outputs.iter().all(|other| other.0 == first.0 && other.1.is_empty()));
        Ok(first)
    }

    /// Gives each rank the parts that it waits for.
    pub fn deliver(
        &mut self,
        parts: &[(Recipients, Vec<u8>)],
        on_part: &mut OnPart<'_>,
    ) -> Result<(), RunError> {
        assert_eq!(parts.len(), self.0.len(), "every rank yields the same gathers");
        for (to, member) in self.0.iter_mut().enumerate() {
            for (from, (recipients, part)) in parts.iter().enumerate().rev() {
                if from != to && (*recipients == Recipients::All || to == 0) {
                    let mut part = part.clone();
                    on_part(member, from, &mut part);
                    member.executor.receive(&mut member.pass, from, &part)?;
                }
            }
            assert!(member.pass.awaited().is_empty());
        }
        Ok(())
    }
}

/// Keeps only the shape of a span's readout, which is all that ranks other than the first need.
fn without_sampling<'a>(span: &Span<'a>) -> Span<'a> {
    let mut span = span.clone();
    if let Readout::Tokens(TokenReadout { sampling, sample, .. }) = &mut span.readout {
        *sampling = Sampling::default();
        if let Some(sample) = sample {
            *sample = Sample { num_drafts: sample.num_drafts, ..Sample::default() };
        }
    }
    span
}

/// Runs a step through some stages, and gives the last one's results.
pub fn run_stages(stages: &mut [Group], spans: &[Span<'_>]) -> Vec<SpanResult> {
    let mut output = (Vec::new(), Vec::new());
    for stage in stages {
        let step = Step { spans, activations: &output.0, copies: &[] };
        output = stage.run(&step, &mut |_, _, _| ()).unwrap();
    }
    output.1
}
