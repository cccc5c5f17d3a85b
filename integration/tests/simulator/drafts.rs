//! A draft model is a second pipeline of its model, and shares that model's fate.

use covey_integration::simulator::World;
use covey_proto::{
    PipelineId,
    admin::{RemoveRequest, UnloadRequest},
    peer::{
        Drafting, LoadOptions, ModelSource, ModelState, admin_call::Request, model_source::Place,
    },
};

use crate::scenarios::{WHOLE, assert_finishes, auto, cluster, run};

fn small_model() -> ModelSource {
    ModelSource { place: Some(Place::Path("/small.gguf".into())), ..ModelSource::default() }
}

fn with_draft_model() -> LoadOptions {
    let drafting = Drafting { model: Some(small_model()), depth: Some(3), ..Drafting::default() };
    LoadOptions { drafting: Some(drafting), ..auto() }
}

/// The pipelines that node 0 holds.
fn held(world: &World) -> Vec<PipelineId> {
    let reports = world.hosts[0].stage().unwrap().reports();
    reports.into_iter().filter_map(|report| report.pipeline).collect()
}

/// Asserts that status shows both pipelines, and that a stream makes the second one work.
#[track_caller]
fn assert_drafts(world: &mut World) {
    let stream = world.submit(0, 60).unwrap();
    assert_finishes(world, 0, stream);
    let models = world.status(0).unwrap().models;
    let shown: Vec<_> = models.iter().map(|model| (model.name.as_str(), model.state())).collect();
    assert_eq!(shown, [("m", ModelState::Ready), ("m:draft", ModelState::Ready)]);
    assert_eq!(models[1].source, Some(small_model()));
    assert!(models[1].work.as_ref().unwrap().output_tokens > 0);
}

#[test]
fn a_draft_model_follows_its_model_through_a_leadership_transfer_and_a_restart() {
    let mut world = cluster(&[2 * WHOLE, 10]);
    assert_eq!(world.coordinators(), [Some(1); 2]);
    world.load(0, "m", with_draft_model()).unwrap();
    run(&mut world, 3);
    assert_eq!(world.coordinators(), [Some(0); 2]);
    assert_drafts(&mut world);

    for node in 0..2 {
        world.kill(node);
    }
    world.start_all().unwrap();
    run(&mut world, 10);
    assert_drafts(&mut world);
}

#[test]
fn a_draft_model_goes_only_with_its_model_or_with_a_load_that_has_none() {
    let mut world = cluster(&[2 * WHOLE]);
    world.load(0, "m", with_draft_model()).unwrap();
    for request in [
        Request::Unload(UnloadRequest { name: "m:draft".into() }),
        Request::Remove(RemoveRequest { name: "m:draft".into(), source: None }),
        Request::Remove(RemoveRequest { name: "small".into(), source: Some(small_model()) }),
    ] {
        let refusal = world.call(0, request).unwrap_err().to_string();
        assert!(refusal.contains("it drafts for \"m\""), "{refusal}");
    }
    let refusal = world.load(0, "n:draft", auto()).unwrap_err().to_string();
    assert!(refusal.contains("kept for draft models"), "{refusal}");
    assert_eq!(held(&world), [PipelineId::serving("m"), PipelineId::drafting("m")]);

    world.load(0, "m", auto()).unwrap();
    run(&mut world, 1);
    assert_eq!(held(&world), [PipelineId::serving("m")]);

    world.load(0, "m", with_draft_model()).unwrap();
    world.call(0, Request::Unload(UnloadRequest { name: "m".into() })).unwrap();
    run(&mut world, 1);
    assert_eq!(held(&world), []);
}
