//! Compiles a request's output constraint, within the node's memory for requests.

use covey_memory::{Lease, MemoryError, Priority, RequestMemory, WorkerPool, Workspace};
use covey_proto::{
    Failure, FailureKind,
    peer::{self, ServedModel, Submit},
};
use covey_text::{
    ConstraintError, ConstraintSpec, Grammar, Markup, OutputConstraint, compile_bytes,
};

use crate::{assets::ModelAssets, registry::TokenizerRegistry};

/// Compiles output constraints for a node's schedulers, on threads of its own. Clones share them.
#[derive(Clone)]
pub struct ConstraintCompiler {
    registry: TokenizerRegistry,
    memory: RequestMemory,
    workers: WorkerPool,
}

impl ConstraintCompiler {
    /// Makes a compiler whose grammars are charged to `memory`.
    pub fn new(registry: TokenizerRegistry, memory: RequestMemory) -> Self {
        Self { registry, memory, workers: WorkerPool::default() }
    }

    /// Compiles the constraint of a request, and advances it over the request's output so far.
    /// `model` is the served model that the request names, if there is one.
    ///
    /// The constraint holds a lease for its grammar until it is dropped. Dropping the future gives
    /// up the request's place in the workers' queue.
    pub fn compile(
        &self,
        model: Option<&ServedModel>,
        submit: &Submit,
    ) -> impl Future<Output = Result<OutputConstraint, Failure>> + Send + use<> {
        let assets = model.map(|model| self.registry.load(model)).ok_or_else(|| {
            let message = format!("the model `{}` is not loaded", submit.model);
            Failure::new(FailureKind::Unavailable, message)
        });
        let spec = submit.constraint.clone().unwrap_or_default();
        let output = submit.output.clone();
        let workers = self.workers.clone();
        let lease = self.memory.lease();
        async move {
            let assets =
                assets?.await.map_err(|cause| Failure::new(FailureKind::Unavailable, cause))?;
            // Even the smallest grammar is beyond the size class in which plain chats are served.
            let min_bytes = if spec.grammar.is_empty() { 0 } else { compile_bytes("\n") };
            let work = {
                let lease = lease.clone();
                move |workspace: &Workspace| {
                    compile(&assets, decode(&spec), &output, lease.clone(), workspace)
                }
            };
            workers.run(&lease, min_bytes, work).await.map_err(Failure::from)
        }
    }
}

fn compile(
    assets: &ModelAssets,
    spec: ConstraintSpec,
    output: &[u32],
    lease: Lease,
    workspace: &Workspace,
) -> Result<OutputConstraint, CompileError> {
    workspace.keep(spec.grammar.as_ref().map_or(0, |grammar| compile_bytes(&grammar.lark)))?;
    let mut constraint = OutputConstraint::new(assets.grammar_vocabulary.clone(), spec)?;
    for &token in output {
        constraint.push(token)?;
    }
    // A constraint that is running has priority over those that wait to be compiled.
    let allowance = move |bytes| {
        lease.shrink_to(bytes);
        lease.try_grow_to(bytes, Priority::Middle).is_ok()
    };
    constraint.keep_within(Box::new(allowance))?;
    Ok(constraint)
}

fn decode(spec: &peer::ConstraintSpec) -> ConstraintSpec {
    let lark = String::from_utf8_lossy(&spec.grammar).into_owned();
    ConstraintSpec {
        markup: Markup::named(&spec.tool_format, &spec.reasoning_format),
        tools: spec.tools.clone(),
        in_reasoning: spec.in_reasoning,
        continued: spec.continued.clone(),
        reasoning_budget: spec.reasoning_budget,
        grammar: (!lark.is_empty()).then_some(Grammar { lark, is_whole: spec.is_whole }),
    }
}

#[derive(Debug, thiserror::Error)]
enum CompileError {
    #[error(transparent)]
    Memory(#[from] MemoryError),
    #[error(transparent)]
    Constraint(#[from] ConstraintError),
}

impl From<CompileError> for Failure {
    fn from(error: CompileError) -> Self {
        let kind = match error {
            CompileError::Memory(MemoryError::Busy)
            | CompileError::Constraint(ConstraintError::OutOfMemory) => FailureKind::Overloaded,
            CompileError::Memory(MemoryError::TooLarge { .. })
            | CompileError::Constraint(ConstraintError::Grammar(_)) => FailureKind::Invalid,
            CompileError::Memory(MemoryError::WorkerFailed(_)) => FailureKind::Internal,
        };
        Self::new(kind, error)
    }
}
