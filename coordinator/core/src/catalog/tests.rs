use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;

fn node(number: usize) -> NodeId {
    NodeId::from_key([number as u8; 32])
}

fn model(mark: u8) -> WantedModel {
    WantedModel { header_digest: vec![mark].into(), ..Default::default() }
}

/// A copy of `catalog` on a machine whose clock shows `seconds`.
fn copy_at(catalog: &Catalog, seconds: u64) -> Catalog {
    let mut copy = Catalog::default();
    copy.merge(catalog.to_message());
    copy.set_clock(Duration::from_secs(seconds));
    copy
}

/// A catalog in which node 0 has loaded `model(0)` as "m".
fn loaded() -> Catalog {
    let mut catalog = Catalog::default();
    catalog.put("m", Some(model(0)), node(0));
    catalog
}

fn merged(mut first: Catalog, mut second: Catalog) -> Catalog {
    let message = first.to_message();
    first.merge(second.to_message());
    second.merge(message);
    assert_eq!(first.to_message(), second.to_message());
    first
}

#[test]
fn an_old_copy_does_not_bring_back_an_unloaded_model() {
    let mut unloaded = copy_at(&loaded(), 0);
    unloaded.put("m", None, node(1));
    assert_eq!(merged(unloaded, loaded()).wanted().count(), 0);
}

#[test]
fn an_unload_deletes_only_the_loads_that_it_had_seen_whatever_the_clocks_say() {
    for seconds in [1, 99] {
        let mut first = copy_at(&loaded(), 50);
        first.put("m", Some(model(1)), node(1));
        first.put("m", None, node(1));
        let mut second = copy_at(&loaded(), seconds);
        second.put("m", Some(model(0)), node(2));
        assert_eq!(merged(first, second).get("m"), Some(&model(0)));
    }
}

#[test]
fn the_latest_load_wins_and_one_unload_then_deletes_both() {
    let mut busy = copy_at(&loaded(), 10);
    (1..5).for_each(|mark| busy.put("m", Some(model(mark)), node(9)));
    let old = copy_at(&busy, 10);
    let mut later = copy_at(&loaded(), 20);
    later.put("m", Some(model(7)), node(1));
    let mut both = merged(busy, later);
    assert_eq!(both.get("m"), Some(&model(7)));
    both.put("m", None, node(2));
    assert_eq!(merged(both, old).get("m"), None);
}

#[test]
fn a_load_replaces_one_that_it_had_seen_though_its_clock_is_behind() {
    let mut ahead = copy_at(&loaded(), 1000);
    ahead.put("m", Some(model(1)), node(1));
    let mut behind = copy_at(&ahead, 5);
    behind.put("m", Some(model(2)), node(2));
    assert_eq!(merged(ahead, behind).get("m"), Some(&model(2)));
}

#[test]
fn a_context_or_a_revision_outranks_no_load_and_no_unload() {
    for newer in [None, Some(model(2))] {
        let mut user = copy_at(&loaded(), 10);
        user.put("m", newer.clone(), node(1));
        let mut coordinator = copy_at(&loaded(), 20);
        coordinator.record_context("m", 512);
        coordinator.revise("m", &model(1), node(2));
        let both = merged(user, coordinator);
        assert_eq!((both.get("m"), both.context("m")), (newer.as_ref(), None));
    }
}

#[test]
fn a_context_is_recorded_once_and_the_larger_of_two_sides_stays() {
    let mut large = loaded();
    large.record_context("m", 4096);
    large.record_context("m", 8192);
    assert_ne!(large.digest(), loaded().digest());
    let mut small = loaded();
    small.record_context("m", 512);
    small.revise("m", &model(1), node(2));
    let both = merged(large, small);
    assert_eq!((both.get("m"), both.context("m")), (Some(&model(1)), Some(4096)));
}

#[test]
fn a_restored_load_has_its_context_and_is_no_later_than_it_was() {
    let mut failing = copy_at(&loaded(), 20);
    failing.record_context("m", 4096);
    let before = failing.load("m");
    failing.put("m", Some(model(1)), node(1));
    failing.restore("m", before, node(1));
    assert_eq!((failing.get("m"), failing.context("m")), (Some(&model(0)), Some(4096)));

    let mut other = copy_at(&loaded(), 10);
    other.put("m", Some(model(2)), node(2));
    assert_eq!(merged(failing, other).get("m"), Some(&model(2)));
}

#[test]
fn copies_converge_whatever_the_order_of_writes_and_merges() {
    for seed in 0..200 {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut copies: [Catalog; 3] = Default::default();
        for mark in 0..30 {
            let author = rng.random_range(0..3);
            let name = ["a", "b"][rng.random_range(0..2)];
            let copy = &mut copies[author];
            copy.set_clock(Duration::from_millis(rng.random_range(0..40)));
            match rng.random_range(0..5) {
                0 => copy.put(name, None, node(author)),
                1 => copy.record_context(name, mark.into()),
                2 => copy.revise(name, &model(mark), node(author)),
                _ => copy.put(name, Some(model(mark)), node(author)),
            }
            let message = copies[rng.random_range(0..3)].to_message();
            copies[rng.random_range(0..3)].merge(message);
        }
        let messages = copies.each_ref().map(Catalog::to_message);
        for (at, copy) in copies.iter_mut().enumerate() {
            (0..3).for_each(|step| copy.merge(messages[(at + step) % 3].clone()));
        }
        for copy in &copies[1..] {
            assert_eq!(copy.to_message(), copies[0].to_message(), "seed {seed}");
            assert_eq!(copy.digest(), copies[0].digest(), "seed {seed}");
        }
    }
}

#[test]
fn the_source_of_a_draft_model_is_remembered_after_its_model_is_unloaded() {
    let place = peer::model_source::Place::Path("/small.gguf".into());
    let source = ModelSource { place: Some(place), ..ModelSource::default() };
    let draft = WantedModel { source: Some(source.clone()), ..model(2) };
    let mut catalog = Catalog::default();
    catalog.put("m", Some(WantedModel { draft: Some(Box::new(draft)), ..model(1) }), node(1));
    catalog.put("m", None, node(1));
    assert_eq!(catalog.source("m:draft"), Some(&source));
    assert_eq!(catalog.wanted().count(), 0);
}
