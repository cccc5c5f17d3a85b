//! Finished answers and calls, checked against the schemas that their grammar enforces only in part.

use std::sync::Arc;

use covey_memory::{Lease, WorkerPool, Workspace};
use covey_text::{Check, Ending, Parsed};

use crate::error::{ApiError, ErrorKind, clip};

/// A check, and where its schema came from.
pub(crate) struct Rule {
    pub check: Check,
    /// The tool's name, unless it is for the answer.
    pub tool: Option<String>,
    pub field: String,
}

/// A finished value that has yet to be checked.
pub(crate) struct Unchecked {
    rule: Arc<Rule>,
    json: String,
}

/// Gathers the values of one choice that have a rule.
#[derive(Clone, Default)]
pub(crate) struct Gatherer {
    rules: Arc<[Arc<Rule>]>,
    answer: Option<String>,
    call: Option<(Arc<Rule>, String)>,
}

impl Gatherer {
    /// `continued` is the start of the answer, if the prompt has one.
    pub fn new(rules: Vec<Rule>, continued: &str) -> Self {
        let answer = rules.iter().any(|rule| rule.tool.is_none()).then(|| continued.to_owned());
        Self { rules: rules.into_iter().map(Arc::new).collect(), answer, call: None }
    }

    /// Takes the next piece of output, and gives the arguments of a call that it completes.
    pub fn push(&mut self, parsed: &Parsed) -> Option<Unchecked> {
        match (parsed, &mut self.answer, &mut self.call) {
            (Parsed::Text(text), Some(answer), _) => answer.push_str(text),
            (Parsed::CallArguments(json), _, Some((_, arguments))) => arguments.push_str(json),
            (Parsed::CallName(name), ..) => {
                self.call = self.rule(Some(name)).map(|rule| (rule, String::new()));
            }
            (Parsed::CallEnd(Ending::Complete), ..) => {
                return self.call.take().map(|(rule, json)| Unchecked { rule, json });
            }
            _ => {}
        }
        None
    }

    /// The answer of an output that the model itself has ended, with no call.
    pub fn answer(&mut self) -> Option<Unchecked> {
        Some(Unchecked { json: self.answer.take()?, rule: self.rule(None)? })
    }

    fn rule(&self, tool: Option<&str>) -> Option<Arc<Rule>> {
        self.rules.iter().find(|rule| rule.tool.as_deref() == tool).cloned()
    }
}

impl Unchecked {
    pub async fn verify(self, workers: WorkerPool, lease: Lease) -> Result<(), ApiError> {
        let Self { rule, json } = self;
        let bytes = rule.check.memory_bytes(&json);
        let verify = move |_: &Workspace| {
            rule.check.verify(&json).map_err(|breach| {
                let message = format_args!(
                    "the model's output breaks the schema of `{}`: {}; send the request again, or \
                     state that rule in the prompt",
                    rule.field,
                    clip(breach)
                );
                ApiError::new(ErrorKind::Invalid, message).at(&rule.field)
            })
        };
        workers.run(&lease, bytes, verify).await
    }
}
