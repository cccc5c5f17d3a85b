//! Checks finished answers and tool calls against the schemas that their grammar enforces only in
//! part.

use std::sync::Arc;

use covey_memory::{Lease, WorkerPool, Workspace};
use covey_text::{Ending, Parsed, SchemaCheck};

use crate::error::{ApiError, ErrorKind, clip};

/// A schema check, and where in the request its schema came from.
pub(crate) struct SchemaRule {
    pub check: SchemaCheck,
    /// The tool's name. It is `None` for the check of the answer.
    pub tool: Option<String>,
    pub field: String,
}

/// A finished value that has yet to be checked.
#[derive(Clone)]
pub(crate) struct UncheckedValue {
    rule: Arc<SchemaRule>,
    json: String,
}

/// Collects the values of one choice that have a rule.
#[derive(Clone, Default)]
pub(crate) struct ValueCollector {
    rules: Arc<[Arc<SchemaRule>]>,
    answer: Option<String>,
    /// The open tool call, if its tool has a rule.
    call: Option<UncheckedValue>,
}

impl ValueCollector {
    /// `continued` is the start of the answer, if the prompt has one.
    pub fn new(rules: Vec<SchemaRule>, continued: &str) -> Self {
        let answer = rules.iter().any(|rule| rule.tool.is_none()).then(|| continued.to_owned());
        Self { rules: rules.into_iter().map(Arc::new).collect(), answer, call: None }
    }

    /// Takes the next piece of output, and gives the arguments of a call that it completes.
    pub fn push(&mut self, parsed: &Parsed) -> Option<UncheckedValue> {
        match (parsed, &mut self.answer, &mut self.call) {
            (Parsed::Text(text), Some(answer), _) => answer.push_str(text),
            (Parsed::CallArguments(json), _, Some(call)) => call.json.push_str(json),
            (Parsed::CallName(name), ..) => {
                self.call =
                    self.rule(Some(name)).map(|rule| UncheckedValue { rule, json: String::new() });
            }
            (Parsed::CallEnd(Ending::Complete), ..) => {
                return self.call.take();
            }
            _ => {}
        }
        None
    }

    /// Takes the answer. Call it only if the model ended its output itself, with no tool call.
    pub fn answer(&mut self) -> Option<UncheckedValue> {
        Some(UncheckedValue { json: self.answer.take()?, rule: self.rule(None)? })
    }

    fn rule(&self, tool: Option<&str>) -> Option<Arc<SchemaRule>> {
        self.rules.iter().find(|rule| rule.tool.as_deref() == tool).cloned()
    }
}

impl UncheckedValue {
    pub async fn verify(self, workers: WorkerPool, lease: Lease) -> Result<(), ApiError> {
        let Self { rule, json } = self;
        let bytes = rule.check.memory_bytes(&json);
        let verify = move |_: &Workspace| {
            rule.check.verify(&json).map_err(|violation| {
                let message = format_args!(
                    "the model's output breaks the schema of `{}`: {}; send the request again, or \
                     state that rule in the prompt",
                    rule.field,
                    clip(violation)
                );
                ApiError::new(ErrorKind::Invalid, message).at(&rule.field)
            })
        };
        workers.run(&lease, bytes, verify).await
    }
}
