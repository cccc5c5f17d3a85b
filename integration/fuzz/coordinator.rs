//! Fuzzes the handlers of the coordinator's and the gateway's frames, and of gossip.
//!
//! An input is a number and a message. The message takes the place of the one with that number in a
//! simulated cluster's life, so it meets the ids and the state that the original would have.

#![no_main]

mod seeds;

use std::{cell::RefCell, rc::Rc, time::Duration};

use anyhow::Result;
use covey_integration::simulator::{Arrival, World, load_request};
use covey_proto::{
    Destination,
    peer::{Frame, Gossip, LoadOptions, Presence, Split, admin_call::Request},
};
use prost::Message;

libfuzzer_sys::fuzz_target!(init: write_seeds(), |bytes: &[u8]| replace(bytes));

fn write_seeds() {
    let seeds = Rc::new(RefCell::new(Vec::new()));
    let all = Rc::clone(&seeds);
    let record = move |number: u16, arrival: Arrival| {
        let message = match arrival {
            Arrival::Frame(body) => Frame { body: Some(body.clone()) }.encode_to_vec(),
            Arrival::Gossip(gossip) => gossip.encode_to_vec(),
        };
        all.borrow_mut().push([&number.to_le_bytes()[..], &message].concat());
    };
    live(record).expect("a cluster in peace");
    seeds::write(seeds.take());
}

fn replace(bytes: &[u8]) {
    let Some((&wanted, message)) = bytes.split_first_chunk() else { return };
    let is_ours =
        |destination| matches!(destination, Destination::Coordinator | Destination::Gateway);
    let body = Frame::decode(message)
        .ok()
        .and_then(|frame| frame.body)
        .filter(|body| is_ours(body.destination()));
    let gossip = Gossip::decode(message).ok();
    if body.is_none() && gossip.is_none() {
        return;
    }
    // A member that lies can break an invariant. It must not bring a node down.
    live(move |number, arrival| match (arrival, &body, &gossip) {
        _ if number != u16::from_le_bytes(wanted) => {}
        (Arrival::Frame(old), Some(new), _) => old.clone_from(new),
        (Arrival::Gossip(old), _, Some(new)) => old.clone_from(new),
        _ => {}
    })
    .ok();
}

/// Runs a cluster through an election, a load, a stream with a pause in it, a leadership transfer and
/// a status.
fn live(mut tap: impl FnMut(u16, Arrival) + 'static) -> Result<()> {
    let mut world = World::new(&[1000; 2], 0);
    let mut numbers = (0..=u16::MAX).cycle();
    world.tap = Some(Box::new(move |arrival| tap(numbers.next().unwrap_or(0), arrival)));
    world.start_all()?;
    let options = LoadOptions { split: Split::Pipeline.into(), ..LoadOptions::default() };
    world.begin_call(0, load_request("m", options))?;
    world.run(Duration::from_millis(2400))?;
    world.submit(0, 6)?;
    world.set_presence(0, Presence::Paused)?;
    world.run(Duration::from_millis(700))?;
    world.set_presence(0, Presence::Active)?;
    world.set_presence(1, Presence::Paused)?;
    world.run(Duration::from_millis(900))?;
    world.submit(0, 2)?;
    world.begin_call(0, Request::Status(Default::default()))?;
    world.run(Duration::from_millis(100))
}
