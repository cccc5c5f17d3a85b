//! Proves new weights while the model that they replace still serves.
//!
//! Where there is memory beside that model, they are loaded under another name with one page of KV,
//! and must give a token. Elsewhere their nodes only download, convert or open them.

use covey_proto::{
    PAGE_TOKENS,
    peer::{Drafting, LoadOptions},
};

use super::{
    Counter, World,
    pipeline::{Breakdown, Pipeline},
};
use crate::{
    action::Outbox,
    planning::{self, PlanInput, Planned},
};

/// A pipeline that takes no requests, and is dropped once it has loaded.
pub struct Trial {
    /// What the stage workers hold it under.
    pub name: String,
    pub pipeline: Pipeline,
}

impl Trial {
    /// Tries the weights of `planned`. `beside` is its input, in the memory that all models leave.
    pub fn new(planned: Planned, beside: PlanInput, world: &World, counter: &mut Counter) -> Self {
        let epoch = counter.epoch(world);
        let name = format!("{} (trial {})", beside.name, epoch.counter);
        let planned = smallest(&planned, beside).unwrap_or_else(|| fetch_only(planned));
        Self { name, pipeline: Pipeline::new(epoch, planned, false, world.now) }
    }

    /// Moves it along, and says whether the weights have passed.
    pub fn advance(
        &mut self,
        world: &World,
        counter: &mut Counter,
        out: &mut Outbox,
    ) -> Result<bool, Breakdown> {
        if self.pipeline.needs_newer_epoch(world.term) {
            self.pipeline.epoch = counter.epoch(world);
        }
        self.pipeline.advance(&self.name, world, out)?;
        Ok(self.pipeline.is_running())
    }
}

/// The least plan that gives a token. It takes other nodes than `planned` only if nothing has to be
/// fetched, since what a trial fetches should serve the model afterwards.
fn smallest(planned: &Planned, mut input: PlanInput) -> Option<Planned> {
    input.options = LoadOptions {
        context: Some(PAGE_TOKENS),
        kv_tokens: Some(PAGE_TOKENS),
        parallel: Some(1),
        drafting: Some(Drafting { is_off: true, ..Drafting::default() }),
        no_protect: true,
        ..input.options
    };
    input.previous = Some(planned.plan.clone());
    let nodes = planned.plan.nodes();
    let mut same_nodes = input.clone();
    for candidate in input.candidates.iter().filter(|candidate| !nodes.contains(&candidate.id)) {
        same_nodes.set_aside(candidate.id, "the model will not be placed on it");
    }
    let fetches_nothing = |other: &Planned| other.download_bytes() + planned.download_bytes() == 0;
    planning::plan(&same_nodes).ok().or_else(|| planning::plan(&input).ok().filter(fetches_nothing))
}

fn fetch_only(mut planned: Planned) -> Planned {
    planned.plan.is_fetch_only = true;
    planned.bytes.clear();
    planned
}
