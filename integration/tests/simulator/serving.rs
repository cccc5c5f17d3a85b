//! What requests see of a shortage of memory, a planned change, a failover and a failed load.

use std::time::Duration;

use covey_gateway::tracker::SequenceId;
use covey_integration::simulator::{World, load_request};
use covey_proto::{
    Failure, FailureKind,
    peer::{LoadOptions, Presence, Split, admin_call::Request, model_source::Place},
};

use crate::scenarios::{assert_finishes, assert_serves, cluster, run};

/// Node 0 has room for 640 tokens and node 1 for the whole context. A stream of 1,000 tokens runs.
fn unequal_pair() -> (World, SequenceId) {
    let mut world = cluster(&[1000, 3000]);
    world.kv_bytes_per_token = 40_000;
    assert_eq!(world.load(0, "m", LoadOptions::default()).unwrap().context, 2048);
    let stream = world.submit(0, 1000).unwrap();
    run(&mut world, 1);
    (world, stream)
}

fn error(world: &World, stream: SequenceId) -> Option<String> {
    world.hosts[0].streams[&stream].end.clone().map(Result::unwrap_err)
}

#[test]
fn a_stream_that_the_survivor_cannot_hold_waits_and_then_fails_while_short_requests_go_on() {
    let (mut world, stream) = unequal_pair();
    world.kill(1);
    run(&mut world, 20);
    assert_serves(&mut world, 0);
    let long = world.submit(0, 1000).unwrap();
    run(&mut world, 1);
    assert!(error(&world, long).unwrap().contains("short of memory"));
    assert_eq!(error(&world, stream), None);
    run(&mut world, 30);
    assert!(error(&world, stream).unwrap().contains("short of memory"));

    world.kill(0);
    world.start(0);
    run(&mut world, 10);
    assert_eq!(world.status(0).unwrap().models[0].context, 2048);
}

#[test]
fn such_a_stream_finishes_if_the_paused_node_resumes_even_while_others_run() {
    let (mut world, stream) = unequal_pair();
    world.set_presence(1, Presence::Paused).unwrap();
    run(&mut world, 15);
    let others: Vec<_> = (0..20).map(|_| world.submit(0, 300).unwrap()).collect();
    world.set_presence(1, Presence::Active).unwrap();
    assert_finishes(&mut world, 0, stream);
    assert!(others.iter().any(|other| world.hosts[0].streams[other].end.is_none()));
}

#[test]
fn a_larger_node_that_joins_leaves_the_context_as_it_was_chosen() {
    let mut world = cluster(&[1000, 3000]);
    world.kv_bytes_per_token = 40_000;
    world.kill(1);
    run(&mut world, 3);
    assert_eq!(world.load(0, "m", LoadOptions::default()).unwrap().context, 640);
    world.start(1);
    run(&mut world, 10);
    assert_eq!(world.status(0).unwrap().models[0].context, 640);
}

#[test]
fn no_request_is_refused_while_nodes_pause_resume_and_stop() {
    let mut world = cluster(&[1000; 3]);
    let options = LoadOptions { split: Split::Pipeline.into(), ..LoadOptions::default() };
    world.load(0, "m", options).unwrap();
    let changes = [(1, Presence::Paused), (1, Presence::Active), (2, Presence::Stopping)];
    for (node, presence) in changes {
        world.set_presence(node, presence).unwrap();
        for _ in 0..20 {
            world.submit(0, 1).unwrap();
            world.run(Duration::from_millis(100)).unwrap();
        }
    }
    let streams: Vec<_> = world.hosts[0].streams.keys().copied().collect();
    for stream in streams {
        assert_finishes(&mut world, 0, stream);
    }
}

#[test]
fn after_a_failover_the_streams_that_ran_finish_before_those_that_waited() {
    for lost in [2, 3] {
        let mut world = cluster(&[1000; 4]);
        let options = LoadOptions { split: Split::Pipeline.into(), ..LoadOptions::default() };
        world.load(0, "m", options).unwrap();
        let running: Vec<_> = (0..8).map(|_| world.submit(1, 400).unwrap()).collect();
        run(&mut world, 1);
        let waiting: Vec<_> = (0..40).map(|_| world.submit(0, 400).unwrap()).collect();
        world.kill(lost);
        for stream in running {
            assert_finishes(&mut world, 1, stream);
        }
        assert!(waiting.iter().all(|stream| world.hosts[0].streams[stream].end.is_none()));
    }
}

#[test]
fn a_load_that_fails_on_its_nodes_leaves_the_old_model_running_with_or_without_room_for_both() {
    for memory_mib in [1000, 2000] {
        let mut world = cluster(&[memory_mib]);
        world.load(0, "m", LoadOptions::default()).unwrap();
        let held = world.hosts[0].stage().unwrap().reports();
        world.hosts[0].load_failure = Some(Failure::new(FailureKind::Invalid, "it is truncated"));
        let Request::Load(mut other) = load_request("m", LoadOptions::default()) else {
            unreachable!()
        };
        other.source.as_mut().unwrap().place = Some(Place::Path("/other.gguf".into()));
        let message = world.call(0, Request::Load(other)).unwrap_err().to_string();
        assert!(message.contains("it is truncated"), "{message}");
        assert_serves(&mut world, 0);
        assert_eq!(world.hosts[0].stage().unwrap().reports(), held);
    }
}
