//! Requests after a failover, in a pool that is short, and beside one that overflows.

use covey_proto::{
    FailureKind,
    peer::{Submit, finished::Reason},
};

use super::rig::{Rig, config, drafts, pages, request, text};
use crate::scheduler::SchedulerConfig;

/// A context of 4,096 tokens over a pool of 256.
fn short_rig() -> Rig {
    Rig::new(SchedulerConfig { cache: pages(2), ..config(2) })
}

#[test]
fn a_short_pool_serves_what_fits_and_refuses_the_rest_with_the_reason() {
    let mut rig = short_rig();
    assert_eq!(rig.serve(request(text(0, 200), 56)).unwrap().reason(), Reason::Length);
    for submit in [request(text(1, 300), 1), request(text(1, 50), 600)] {
        let rows = rig.pipeline.rows;
        let failure = rig.serve(submit).unwrap_err();
        assert_eq!((failure.kind(), rig.pipeline.rows), (FailureKind::Unavailable, rows));
        assert!(failure.message.contains("short of memory"), "{failure}");
    }
}

#[test]
fn a_sequence_that_outgrows_a_short_pool_fails_and_never_finishes_early() {
    let resumed = Submit { is_resumed: true, ..request(text(0, 48), 600) };
    for submit in [resumed, request(text(0, 48), u32::MAX)] {
        let mut rig = short_rig();
        let neighbour = rig.submit(request(text(1, 20), 200));
        assert_eq!(rig.serve(submit).unwrap_err().kind(), FailureKind::Unavailable);
        assert_eq!([neighbour, 1].map(|id| rig.output(id).len()), [200, 209]);
    }
}

#[test]
fn requests_that_come_late_after_a_failover_run_before_those_that_arrived_after_them() {
    let by_places = SchedulerConfig { parallel: 2, ..config(2) };
    let by_pages = SchedulerConfig { cache: pages(2), ..config(2) };
    for config in [by_places, by_pages] {
        let mut rig = Rig::new(config);
        let later = [0, 1, 2, 3].map(|seed| rig.submit(request(text(seed, 20), 50)));
        rig.run_until(|rig| rig.clients[0].arrivals.len() == 3);
        let aged = |seed| Submit { age_us: 60_000_000, ..request(text(seed, 20), 50) };
        let earlier = [4, 5].map(|seed| rig.submit(aged(seed)));
        assert!(!rig.clients[later[2]].has_started);
        rig.run();
        let end = |id: usize| rig.clients[id].arrivals[49];
        assert!(earlier.map(end).iter().max() < later.map(end).iter().min());
    }
}

#[test]
fn a_request_that_overflows_fails_alone_and_leaves_nothing_in_the_cache() {
    let mut rig = Rig::new(config(2));
    let system = vec![1; 256];
    let overflowing = 2;
    rig.pipeline.overflowing = Some(overflowing);
    rig.serve(request(system.clone(), 1)).unwrap();
    let faulty = [system.clone(), vec![3; 200], vec![overflowing], vec![3; 200]].concat();
    let twins = [(); 2].map(|()| rig.submit(request(faulty.clone(), 5)));
    assert_eq!(rig.serve(request(vec![4; 300], 20)).unwrap().reason(), Reason::Length);
    for id in twins {
        assert_eq!(rig.clients[id].end.clone().unwrap().unwrap_err().message, "it overflowed");
    }
    assert_eq!(rig.serve(request(faulty[..456].to_vec(), 1)).unwrap().cached_tokens, 256);
}

#[test]
fn a_draft_that_overflows_does_not_fail_its_request() {
    let submit = request(text(0, 20), 40);
    let mut calm = Rig::new(config(2));
    calm.serve(submit.clone()).unwrap();
    // The rig's draft model errs by one.
    let mut rig = Rig::new(SchedulerConfig { drafts: drafts(Some(4), Some(3)), ..config(2) });
    rig.pipeline.overflowing = Some(calm.output(0)[1] + 1);
    rig.serve(submit).unwrap();
    assert!(rig.pipeline.rows > calm.pipeline.rows);
    assert_eq!(rig.output(0), calm.output(0));
}
