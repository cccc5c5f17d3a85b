//! What lasts through a restart.

use covey_integration::simulator::World;
use covey_proto::{
    admin::{NodeState, UnloadRequest},
    peer::{Presence, admin_call::Request, admin_reply::Reply},
};

use crate::scenarios::{WHOLE, assert_serves, auto, cluster, holders, pipeline, run};

fn unload() -> Request {
    Request::Unload(UnloadRequest { name: "m".into() })
}

fn restart(world: &mut World, node: usize) {
    world.kill(node);
    world.start(node);
    run(world, 5);
}

#[test]
fn a_load_outlives_an_unload_on_a_node_that_had_not_heard_of_it() {
    // The second time, both nodes have the model, and the later load only repeats its settings.
    for is_loaded_before in [false, true] {
        let mut world = cluster(&[WHOLE; 2]);
        if is_loaded_before {
            world.load(0, "m", auto()).unwrap();
        }
        world.kill(1);
        world.load(0, "m", auto()).unwrap();
        world.call(0, unload()).unwrap();
        world.kill(0);
        world.start(1);
        world.load(1, "m", auto()).unwrap();
        restart(&mut world, 0);
        assert_serves(&mut world, 0);
    }
}

#[test]
fn a_change_that_the_callers_node_cannot_store_fails_and_is_stored_when_space_returns() {
    for caller in 0..2 {
        let mut world = cluster(&[WHOLE; 2]);
        for is_load in [true, false] {
            world.hosts[caller].is_disk_full = true;
            let error = match is_load {
                true => world.load(caller, "m", auto()).unwrap_err(),
                false => world.call(caller, unload()).unwrap_err(),
            };
            assert!(error.to_string().contains(&format!("{caller} has a full disk")), "{error}");
            assert_eq!(world.status(0).unwrap().nodes[caller].detail, "it has a full disk");

            world.hosts[caller].is_disk_full = false;
            run(&mut world, 1);
            world.kill(1 - caller);
            restart(&mut world, caller);
            assert_eq!(world.status(caller).unwrap().models.len(), usize::from(is_load));
            restart(&mut world, 1 - caller);
        }
    }
}

#[test]
fn a_change_that_another_node_cannot_store_has_a_note() {
    let mut world = cluster(&[WHOLE; 2]);
    world.hosts[1].is_disk_full = true;
    let notes = world.load(0, "m", auto()).unwrap().notes;
    assert!(notes.iter().any(|note| note.contains("1 has a full disk")), "{notes:?}");
    let Reply::Done(done) = world.call(0, unload()).unwrap() else { panic!("it is not done") };
    assert!(done.notes[0].contains("1 has a full disk"));
}

#[test]
fn a_pause_lasts_through_a_stop_and_a_crash_until_the_node_is_resumed() {
    let mut world = cluster(&[WHOLE; 2]);
    world.load(1, "m", pipeline()).unwrap();
    world.set_presence(0, Presence::Paused).unwrap();
    restart(&mut world, 0);
    world.set_presence(0, Presence::Stopping).unwrap();
    restart(&mut world, 0);
    let status = world.status(1).unwrap();
    assert_eq!(
        (status.nodes[0].state(), holders(&status.models[0])),
        (NodeState::Paused, vec!["1"])
    );

    world.set_presence(0, Presence::Active).unwrap();
    world.set_presence(0, Presence::Stopping).unwrap();
    restart(&mut world, 0);
    assert_eq!(world.status(1).unwrap().nodes[0].state(), NodeState::Ready);
}
