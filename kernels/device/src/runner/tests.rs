//! The generic runner on a CPU, driven as a stage drives it.

use std::{sync::mpsc, time::Duration};

use covey_cache::BlockTable;
use covey_cpu::{Cpu, Isa};
use covey_model::{Readout, Sampling, Span, SpanResult, Synthetic};

use super::*;

const PROMPT: [u32; 6] = [3, 1, 4, 1, 5, 9];
const FIRST: PassId = PassId(0);
const SECOND: PassId = PassId(1);

struct Bench {
    runner: ExecutorRunner<Cpu>,
    wakes: mpsc::Receiver<()>,
    layout: CacheLayout,
}

/// What a step gave, and the experts that it chose.
type Outcome = (SpanResult, Vec<ExpertChoice>);

impl Bench {
    /// Loads the whole of a small MoE model. With `cache_bytes`, its experts are held apart.
    fn new(cache_bytes: Option<u64>) -> Self {
        let model = Synthetic::moe().build().unwrap();
        let spec = covey_model::Spec::from_header(model.header()).unwrap();
        let experts = (0..spec.expert_counts().sum::<usize>() as u32).collect();
        let config = ShardConfig {
            layers: 0..spec.layers.len(),
            max_rows: PROMPT.len(),
            context: 128,
            mtp: false,
            layout: Default::default(),
            rank: Rank::default(),
            experts: cache_bytes.map(|cache_bytes| ExpertShare {
                experts,
                cache_bytes,
                heat: vec![],
            }),
        };
        let (wake, wakes) = mpsc::channel();
        let cpu = Arc::new(Cpu::new(1, Isa::best()).unwrap());
        let mut runner = ExecutorRunner::new(cpu, Arc::new(move || _ = wake.send(())));
        let progress = &mut |_, _| ControlFlow::Continue(());
        runner.load(Arc::new(model), &config, progress).unwrap();
        if let Some(experts) = runner.experts() {
            experts.load(i64::MAX, progress).unwrap();
        }
        let layout = CacheLayout::simple(1);
        runner.open_kv(KvType::F16, &layout).unwrap();
        assert_eq!(runner.warm_up(2).unwrap(), 2);
        Self { runner, wakes, layout }
    }

    /// Each pass takes one half of the prompt, so the second reads the KV that the first writes.
    fn with_step<T>(
        &mut self,
        pass: PassId,
        work: impl FnOnce(&mut dyn ModelRunner, &Step<'_>) -> T,
    ) -> T {
        let half = PROMPT.len() / 2;
        let tables: Vec<BlockTable<'_>> = self.layout.simple_tables(&[0]);
        let span = Span {
            position: (pass.0 * half) as u32,
            tokens: &PROMPT[pass.0 * half..][..half],
            tables: &tables,
            readout: Readout::sample(Sampling { top_logprobs: Some(3), ..Sampling::default() }),
            ..Span::default()
        };
        work(&mut self.runner, &Step { spans: &[span], ..Step::default() })
    }

    fn begin(&mut self, pass: PassId) {
        self.with_step(pass, |runner, step| runner.begin(pass, step).unwrap());
    }

    fn finish(&mut self, pass: PassId) -> Outcome {
        self.with_step(pass, |runner, step| {
            let Finished { output, choices, hits } = runner.finish(pass, step).unwrap();
            assert_eq!(hits.pinned + hits.cached + hits.missed, choices.len() as u64);
            let Output::Tokens(mut results) = output else { panic!("the stage is the last") };
            (results.remove(0).unwrap(), choices.to_vec())
        })
    }

    /// Computes all that a pass has yielded for on the runner's own device.
    fn answer(&mut self, pass: PassId) {
        let experts = self.runner.experts().unwrap();
        let request = experts.request(pass, false).unwrap();
        let mut slots: Vec<u32> = (0..request.experts.len() as u32).collect();
        slots.sort_by_key(|&slot| request.experts[slot as usize]);
        let selections = Selections {
            experts: slots.iter().map(|&slot| request.experts[slot as usize]).collect(),
            sources: slots.iter().map(|slot| slot / request.top_k as u32).collect(),
            slots,
        };
        experts.start(pass, selections).unwrap();
        while !experts.poll(pass).unwrap() {
            self.wakes.recv_timeout(Duration::from_secs(60)).expect("a read wakes the caller");
        }
    }
}

/// Runs both steps with the experts in their layers, where no pass may yield for them.
fn with_resident_experts() -> [Outcome; 2] {
    let mut bench = Bench::new(None);
    [FIRST, SECOND].map(|pass| {
        bench.begin(pass);
        assert_eq!(bench.runner.resume(pass, usize::MAX).unwrap(), Yield::Done);
        bench.finish(pass)
    })
}

#[test]
fn passes_that_overlap_and_wait_for_experts_give_the_bits_and_choices_of_resident_experts() {
    let expected = with_resident_experts();
    assert!(expected.iter().all(|(_, choices)| !choices.is_empty()));
    for cache_bytes in [0, u64::MAX] {
        let mut bench = Bench::new(Some(cache_bytes));
        bench.begin(FIRST);
        bench.begin(SECOND);
        while bench.runner.resume(FIRST, usize::MAX).unwrap() == Yield::NeedsExperts {
            // The second pass catches up while the first waits, and goes no further.
            let limit = bench.runner.frontier(FIRST);
            while bench.runner.resume(SECOND, limit).unwrap() == Yield::NeedsExperts {
                bench.answer(SECOND);
            }
            assert_eq!(bench.runner.frontier(SECOND), limit);
            bench.answer(FIRST);
        }
        assert_eq!(bench.runner.resume(SECOND, usize::MAX).unwrap(), Yield::Done);
        assert_eq!([bench.finish(FIRST), bench.finish(SECOND)], expected, "{cache_bytes} bytes");
    }
}

#[test]
fn a_pass_is_blocked_at_its_limit_and_goes_on_from_there() {
    let [expected, _] = with_resident_experts();
    let mut bench = Bench::new(None);
    bench.begin(FIRST);
    for limit in [0, 2, 2] {
        assert_eq!(bench.runner.resume(FIRST, limit).unwrap(), Yield::Blocked);
        assert_eq!(bench.runner.frontier(FIRST), limit);
    }
    assert_eq!(bench.runner.resume(FIRST, usize::MAX).unwrap(), Yield::Done);
    assert_eq!(bench.finish(FIRST), expected);
}
