//! A change of plan that nothing forces, as when a node joins. The running plan serves until the
//! better one has nothing left to download.

use covey_proto::NodeId;

use super::{Deployment, is_same_work};
use crate::{
    action::Outbox,
    leader::{Counter, World, pipeline::Breakdown, trial::Trial},
    planning::Planned,
};

/// How far the nodes of a better plan are with their weights.
pub enum Prefetch {
    None,
    Fetching(Box<Trial>),
    /// The next plan waits for no further download.
    Done,
}

impl Deployment {
    /// The download for a better plan, while it lasts.
    pub fn prefetch(&self) -> Option<&Trial> {
        match &self.prefetch {
            Prefetch::Fetching(trial) => Some(trial),
            Prefetch::None | Prefetch::Done => None,
        }
    }

    /// Takes the plan if it is worth a change. A change empties the prefix cache, so the plan must
    /// place the model otherwise; and it interrupts requests only to make room for longer ones.
    pub(super) fn consider(
        &mut self,
        planned: Planned,
        world: &World,
        counter: &mut Counter,
        out: &mut Outbox,
    ) {
        let Some(pipeline) = &self.pipeline else { return };
        let current = &pipeline.planned;
        let is_roomier = planned.plan.capacity() > current.plan.capacity();
        let is_worthwhile = is_roomier || self.is_idle() && !planned.plan.is_short();
        let must_fetch = pipeline.is_running()
            && planned.download_bytes() > 0
            && !matches!(self.prefetch, Prefetch::Done);
        if is_same_work(&current.plan, &planned.plan) {
            self.adopt(planned, world, counter, out);
        } else if current.is_placed_as(&planned) {
            self.note_plan(&planned, world);
            if let Some(pipeline) = &mut self.pipeline {
                pipeline.planned.refresh(planned);
            }
        } else if !is_worthwhile {
            self.retry.note_attempt(world);
        } else if must_fetch {
            self.retry.note_attempt(world);
            self.prefetch = Prefetch::Fetching(Box::new(Trial::fetch(planned, world, counter)));
        } else {
            self.adopt(planned, world, counter, out);
        }
    }

    /// Ends the download once it is over or of no more use. The model is then planned afresh, since
    /// memory and nodes may have changed meanwhile.
    pub(super) fn advance_prefetch(
        &mut self,
        world: &World,
        counter: &mut Counter,
        out: &mut Outbox,
    ) {
        let must_move = self.pipeline.is_none() || self.uses_resting_node(world);
        let Prefetch::Fetching(trial) = &mut self.prefetch else { return };
        let nodes = trial.pipeline.planned.plan.nodes();
        self.prefetch = if must_move || nodes.iter().any(|&node| !world.takes_work(node)) {
            Prefetch::None
        } else {
            match trial.advance(world, counter, out) {
                Ok(false) => return,
                Ok(true) => Prefetch::Done,
                Err(Breakdown::Unloadable(node, failure)) if !self.runs_on(node) => {
                    self.retry.exclude(node, failure);
                    Prefetch::None
                }
                // The running plan stays until the cluster changes again.
                Err(_) => {
                    self.prefetch = Prefetch::None;
                    return;
                }
            }
        };
        self.retry.note_news();
    }

    fn runs_on(&self, node: NodeId) -> bool {
        self.pipeline.as_ref().is_some_and(|pipeline| pipeline.uses(node))
    }
}
