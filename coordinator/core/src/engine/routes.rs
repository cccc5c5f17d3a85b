//! Says which engine a message from the mesh is for.

use std::collections::BTreeMap;

use covey_proto::{Body, Epoch, PipelineId, peer::PipelineRole};

use super::messages::{Command, CommandKind};

/// The pipelines that have schedulers, each with its epoch.
///
/// A driver applies each command here in the same breath as it queues that command for its engine. A
/// message that is routed to an engine is then queued after the start of its pipeline, and before the stop.
#[derive(Debug, Default)]
pub struct EngineRoutes(BTreeMap<PipelineId, Epoch>);

impl EngineRoutes {
    /// Follows a command of the leader.
    pub fn apply(&mut self, command: &Command) {
        match command.kind {
            CommandKind::Start { .. } | CommandKind::Migrate { .. } => {
                self.0.insert(command.pipeline.clone(), command.epoch);
            }
            CommandKind::Stop(_) | CommandKind::HandOver(_) => {
                self.0.remove(&command.pipeline);
            }
            CommandKind::Run | CommandKind::Drain { .. } => {}
        }
    }

    /// Whether a model still needs its engine.
    pub fn has_model(&self, model: &str) -> bool {
        self.0.keys().any(|pipeline| pipeline.model == model)
    }

    /// The model whose engine takes a `Submit` or a `StepResult`. One that no engine takes is for the
    /// leader, which refuses the request, or awaits the result of a step that tests a new plan.
    ///
    /// A `Cancel` names no model, and goes to every engine.
    pub fn model_for(&self, body: &Body) -> Option<&str> {
        let takes = |(pipeline, epoch): &(&PipelineId, &Epoch)| match body {
            Body::StepResult(result) => result.epoch == Some(**epoch),
            Body::Submit(submit) => {
                pipeline.role() == PipelineRole::Serve && pipeline.model == submit.model
            }
            _ => false,
        };
        self.0.iter().find(takes).map(|(pipeline, _)| pipeline.model.as_str())
    }
}
