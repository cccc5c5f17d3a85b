//! How well the steps use the stages, in the pipeline's virtual time.

use covey_proto::MAX_STEP_ROWS;

use super::{
    pipeline::{HOP_TIME, ROW_TIME, STEP_TIME},
    rig::{Rig, config, request, text},
};
use crate::scheduler::{SchedulerConfig, pacing::SHARED_CHUNK_ROWS};

/// The time to serve some requests that arrive together, and the share of it that a stage works.
fn serve(stages: usize, requests: u64, prompt_tokens: usize, max_tokens: u32) -> (f64, f64) {
    let mut rig = Rig::new(config(stages));
    for seed in 0..requests {
        rig.submit(request(text(seed, prompt_tokens), max_tokens));
    }
    rig.run();
    (rig.now.as_secs_f64(), rig.pipeline.busy.div_duration_f64(rig.now))
}

#[test]
fn streams_share_steps() {
    let (alone, _) = serve(1, 1, 8, 200);
    let (together, _) = serve(1, 8, 8, 200);
    assert!(together < 2.0 * alone, "{together} s for eight, {alone} s for one");
}

#[test]
fn a_request_joins_running_streams_and_takes_a_freed_place_at_once() {
    let mut rig = Rig::new(SchedulerConfig { parallel: 2, ..config(1) });
    let long = rig.submit(request(text(0, 8), 100));
    rig.run_until(|rig| rig.output(long).len() == 10);
    let short = [1, 2].map(|seed| rig.submit(request(text(seed, 8), 5)));
    rig.run_until(|rig| rig.clients[short[1]].end.is_some());
    assert_eq!(rig.output(long).len(), 10 + 1 + 5 + 5);
}

#[test]
fn a_tensor_group_gets_two_chunks_of_prefill_at_once_but_all_its_streams_in_one_step() {
    let mut rig = Rig::new(SchedulerConfig { groups: 1, ..config(1) });
    let clients = [0, 1, 2, 3].map(|seed| rig.submit(request(text(seed, 300), 50)));
    assert_eq!(rig.in_flight.len(), 2);
    rig.run_until(|rig| clients.iter().all(|&client| rig.output(client).len() > 10));
    let spans: Vec<_> = rig.in_flight.iter().map(|(_, result)| result.spans.len()).collect();
    assert_eq!(spans, [4]);
}

#[test]
fn sixteen_streams_keep_every_stage_busy() {
    for stages in 2..=4 {
        let (_, busy) = serve(stages, 16, 8, 300);
        assert!(busy > 0.9, "{stages} stages work {busy} of the time");
    }
}

#[test]
fn streams_that_start_at_odd_moments_even_out_over_the_stages() {
    let mut rig = Rig::new(config(2));
    for seed in 0..16 {
        rig.submit(request(text(seed, 5 + 20 * seed as usize), 300));
        rig.step();
    }
    rig.run_until(|rig| rig.clients[15].arrivals.len() > 10);
    let rows: Vec<_> = rig.in_flight.iter().map(|(_, result)| result.spans.len()).collect();
    assert_eq!(rows, [8, 8]);
}

#[test]
fn a_long_prompt_flows_through_all_stages_at_once() {
    let (one, _) = serve(1, 1, 2048, 1);
    for (stages, min_gain) in [(2, 1.75), (4, 3.25)] {
        let (many, busy) = serve(stages, 1, 2048, 1);
        assert!(one / many > min_gain && busy > 0.9, "{stages} stages: {}, {busy}", one / many);
    }
}

#[test]
fn a_long_prefill_delays_a_running_stream_by_at_most_one_chunk() {
    for (stages, streams) in [(1, 1), (1, 4), (2, 1), (2, 4), (3, 1), (3, 2), (3, 8)] {
        let mut rig = Rig::new(config(stages));
        for seed in 0..streams {
            rig.submit(request(text(seed, 8), 100));
        }
        rig.run_until(|rig| rig.clients.iter().all(|client| client.arrivals.len() >= 10));
        let long = rig.submit(request(text(99, 4000), 1));
        rig.run();
        let time = |rows: u32| STEP_TIME + ROW_TIME * rows + HOP_TIME * stages as u32;
        let shared = time(SHARED_CHUNK_ROWS as u32 + streams as u32);
        for client in &rig.clients[..long] {
            let gaps = client.arrivals.windows(2).map(|pair| pair[1] - pair[0]);
            // While the pipeline fills, a step also queues behind the chunks before it.
            let long_gaps: Vec<_> = gaps.filter(|&gap| gap > shared).collect();
            let is_bounded = long_gaps.iter().all(|&gap| gap <= time(MAX_STEP_ROWS));
            assert!(is_bounded && long_gaps.len() < stages, "{stages}, {streams}: {long_gaps:?}");
            assert!(rig.clients[long].arrivals[0] < client.arrivals[99], "the prefill starved");
        }
    }
}

#[test]
fn a_short_prompt_overtakes_a_long_one() {
    let mut rig = Rig::new(config(2));
    let long = rig.submit(request(text(0, 4000), 1));
    let short = rig.submit(request(text(1, 20), 1));
    rig.run();
    assert!(rig.clients[short].arrivals[0] * 4 < rig.clients[long].arrivals[0]);
}
