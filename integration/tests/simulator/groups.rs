//! What a cluster does when the ranks of a tensor group fail.

use std::time::Duration;

use covey_integration::simulator::World;
use covey_proto::peer::{LoadOptions, Presence, Split};

use crate::scenarios::{WHOLE, assert_outlives, assert_serves, auto, cluster, run};

/// A cluster whose nodes are all ranks of one stage. The last node leads.
fn group(nodes: usize) -> World {
    let mut world = cluster(&vec![WHOLE; nodes]);
    world.allows_ranks = true;
    world.load(0, "m", LoadOptions { split: Split::Tensor.into(), ..auto() }).unwrap();
    assert_eq!(ranks(&mut world).len(), nodes);
    world
}

/// The nodes of the model's ranks, in the order of their indexes.
fn ranks(world: &mut World) -> Vec<usize> {
    let model = world.status(0).unwrap().models.remove(0);
    let ranks = model.stages.iter().flat_map(|stage| &stage.ranks);
    let mut nodes: Vec<_> = ranks.map(|rank| rank.node.parse().unwrap()).collect();
    nodes.sort_unstable();
    nodes
}

#[test]
fn a_group_serves_from_its_prefix_cache_and_status_has_its_time_in_gathers() {
    let mut world = group(3);
    assert_eq!(world.ask(0, 0, 300).unwrap(), 0);
    assert!(world.ask(1, 0, 300).unwrap() >= 256);
    run(&mut world, 1);
    let work = world.status(0).unwrap().models.remove(0).work.unwrap();
    assert!(work.gather_us[0] > 0, "{work:?}");
}

#[test]
fn a_stream_outlives_a_rank_that_dies_or_pauses() {
    for lost in 1..3 {
        let mut world = group(3);
        assert_outlives(&mut world, |world| world.kill(lost));
        assert_eq!(ranks(&mut world), [0, 3 - lost]);

        let mut world = group(3);
        assert_outlives(&mut world, |world| world.set_presence(lost, Presence::Paused).unwrap());
        assert_eq!(ranks(&mut world), [0, 3 - lost]);
    }
}

#[test]
fn a_rank_whose_compute_thread_hangs_is_left_out_and_no_other() {
    for hung in 0..3 {
        let mut world = group(3);
        assert_outlives(&mut world, |world| world.hang_compute(hung, Duration::from_secs(3600)));
        assert_eq!(ranks(&mut world), Vec::from_iter((0..3).filter(|&node| node != hung)));
        let unused = &world.status(0).unwrap().models[0].unused;
        assert!(unused[0].reason.contains("did not answer"), "{unused:?}");
    }
}

#[test]
fn a_rank_that_is_busy_for_half_a_minute_keeps_its_place() {
    let mut world = group(2);
    assert_outlives(&mut world, |world| world.hang_compute(0, Duration::from_secs(30)));
    assert_eq!(world.status(0).unwrap().models[0].failovers, 0);
}

#[test]
fn two_ranks_that_lose_their_link_but_not_the_leader_do_not_stay_in_one_group() {
    let mut world = group(3);
    assert_outlives(&mut world, |world| world.set_link(0, 1, false));
    assert_ne!(ranks(&mut world), [0, 1, 2]);
    assert_serves(&mut world, 1);
}
