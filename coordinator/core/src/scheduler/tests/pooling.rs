//! Prompts that are embedded.

use covey_proto::peer::{Pooling, Submit};

use super::rig::{Rig, config, pages, request, text};
use crate::scheduler::SchedulerConfig;

fn embed(pooling: Pooling, length: usize) -> Submit {
    Submit { pooling: pooling.into(), ..request(text(0, length), 0) }
}

#[test]
fn an_embedding_does_not_depend_on_chunks_the_cache_or_preemption() {
    for pooling in [Pooling::Mean, Pooling::First, Pooling::Last] {
        let alone = Rig::new(config(1)).serve(embed(pooling, 700)).unwrap().embedding;
        assert!((alone.iter().map(|value| value * value).sum::<f32>() - 1.0).abs() < 1e-6);
        let mut rig = Rig::new(SchedulerConfig { cache: pages(8), ..config(3) });
        rig.submit(request(text(1, 220), 400));
        for _ in 0..2 {
            assert_eq!(rig.serve(embed(pooling, 700)).unwrap().embedding, alone, "{pooling:?}");
        }
    }
}

#[test]
fn pooling_computes_only_the_rows_that_it_needs_and_may_fill_the_context() {
    let mut rig = Rig::new(SchedulerConfig { context: 256, cache: pages(4), ..config(1) });
    let rows = [Pooling::First, Pooling::Mean, Pooling::Last].map(|pooling| {
        let before = rig.pipeline.rows;
        rig.serve(embed(pooling, 256)).unwrap();
        rig.pipeline.rows - before
    });
    assert_eq!(rows, [1, 256, 1]);
    assert!(rig.serve(Submit { max_tokens: 1, ..embed(Pooling::Last, 9) }).is_err());
}
