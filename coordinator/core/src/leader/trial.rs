//! Readies a plan's weights while the pipeline that it would replace still serves.
//!
//! New weights that have room beside that pipeline are loaded under another name with one page of
//! KV, and must give a token. Otherwise their nodes only download, convert or open them.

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
        match smallest(&planned, beside) {
            Some(smallest) => Self::start(smallest, world, counter),
            None => Self::fetch(planned, world, counter),
        }
    }

    /// Has the nodes of `planned` obtain their weights, and load nothing.
    pub fn fetch(mut planned: Planned, world: &World, counter: &mut Counter) -> Self {
        planned.plan.is_fetch_only = true;
        planned.bytes.clear();
        Self::start(planned, world, counter)
    }

    fn start(planned: Planned, world: &World, counter: &mut Counter) -> Self {
        let epoch = counter.epoch(world);
        let name = format!("{} (trial {})", planned.summary.name, epoch.counter);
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
