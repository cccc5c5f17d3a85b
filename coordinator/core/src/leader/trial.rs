//! Readies a plan's weights while the instance that it would replace still serves.
//!
//! New weights that have room beside that instance are loaded as a pipeline of their own, with one page of
//! KV, and must give a token. Otherwise their nodes only download, convert or open them.

use covey_proto::{
    PAGE_TOKENS, PipelineId,
    peer::{Drafting, LoadOptions},
};

use super::{
    context::Context,
    instance::{Breakdown, Instance},
};
use crate::planning::{self, PlanInput, Planned};

/// An instance that gets no scheduler, and is dropped once it has loaded.
pub struct Trial {
    pub instance: Instance,
}

impl Trial {
    /// Tries the weights of `planned`. `beside` is that plan's input, in the memory that all pipelines leave.
    pub fn new(model: &str, planned: Planned, beside: PlanInput, cx: &mut Context) -> Self {
        match smallest(&planned, beside) {
            Some(smallest) => Self::start(model, smallest, cx),
            None => Self::fetch(model, planned, cx),
        }
    }

    /// Has the nodes of `planned` acquire their weights, and load nothing.
    pub fn fetch(model: &str, mut planned: Planned, cx: &mut Context) -> Self {
        planned.plan.is_fetch_only = true;
        planned.bytes.clear();
        Self::start(model, planned, cx)
    }

    fn start(model: &str, planned: Planned, cx: &mut Context) -> Self {
        let id = PipelineId::trial(model, cx.ids.next());
        Self { instance: Instance::new(id, planned, false, cx) }
    }

    /// Moves the trial along, and says whether the weights have passed.
    pub fn advance(&mut self, cx: &mut Context) -> Result<bool, Breakdown> {
        self.instance.advance(cx)?;
        Ok(self.instance.is_running())
    }
}

/// The least plan that gives a token. It takes other nodes than `planned` only if nothing has to be
/// fetched, since what a trial fetches should serve the model afterwards.
fn smallest(planned: &Planned, mut input: PlanInput) -> Option<Planned> {
    input.options = LoadOptions {
        context: Some(PAGE_TOKENS),
        kv_tokens: Some(PAGE_TOKENS),
        parallel: Some(1),
        is_compact: true,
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
    let fetches_nothing =
        |other: &Planned| other.download_bytes == 0 && planned.download_bytes == 0;
    planning::plan(&same_nodes).ok().or_else(|| planning::plan(&input).ok().filter(fetches_nothing))
}
