//! Levels of reasoning effort, and which of them a template takes.

use serde_json::{Map, Value, json};

use super::Probe;
use crate::Effort;

const VARIABLE: &str = "reasoning_effort";

/// The levels of a template that does not show which it knows.
const USUAL: [Effort; 3] = [Effort::Low, Effort::Medium, Effort::High];

/// The levels that one template takes.
#[derive(Debug, Clone, Default)]
pub(super) struct Levels {
    taken: Vec<Effort>,
    /// The levels that make it fail.
    refused: Vec<Effort>,
    /// Whether the model reasons only if it is given a level.
    is_off_by_default: bool,
}

impl Levels {
    /// What a template does with a level that does not exist tells how it treats the others: it
    /// refuses those that it does not know, prints whatever it is given, or falls back on a default.
    pub fn probe(probe: Probe) -> Self {
        let asking = json!({"messages": [{"role": "user", "content": "@question@"}],
            "enable_thinking": true, "thinking": true});
        let render = |level: &str| {
            let mut variables = asking.clone();
            variables[VARIABLE] = level.into();
            probe(variables).to_lowercase()
        };
        let unknown = render("@level@");
        let prompts = Effort::ALL.map(|level| render(level.name()));
        let prompt = |level: Effort| &prompts[level as usize];
        let (refused, accepted): (Vec<_>, Vec<_>) =
            Effort::ALL.into_iter().partition(|&level| prompt(level).is_empty());
        let (mut taken, others): (Vec<_>, Vec<_>) =
            accepted.into_iter().partition(|&level| *prompt(level) != unknown);
        if unknown.contains("@level@") || taken.is_empty() {
            taken = USUAL.into();
        } else {
            let mentions = |prompt: &str, level: Effort| prompt.matches(level.name()).count();
            let is_named_default = |&&level: &&Effort| {
                taken
                    .iter()
                    .all(|&other| mentions(&unknown, level) > mentions(prompt(other), level))
            };
            match others.iter().rfind(is_named_default) {
                Some(&default) => taken.push(default),
                None => taken.extend(others.iter().filter(|level| USUAL.contains(level))),
            }
        }
        let is_off_by_default =
            taken.contains(&Effort::None) && probe(asking).to_lowercase() == *prompt(Effort::None);
        Self { taken, refused, is_off_by_default }
    }

    /// Sets the template's variable to the level that is nearest to the one asked for. A value that
    /// the client gave the variable itself stays, unless the template would refuse it.
    pub fn apply(&self, asked: Option<Effort>, variables: &mut Map<String, Value>) {
        let thinks = variables.get("enable_thinking").and_then(Value::as_bool);
        let wanted = match (variables.get(VARIABLE), thinks) {
            (Some(own), _) => {
                own.as_str().and_then(Effort::named).filter(|level| self.refused.contains(level))
            }
            (None, Some(false)) if self.taken.contains(&Effort::None) => Some(Effort::None),
            (None, Some(true)) if self.is_off_by_default => asked.or(Some(Effort::Medium)),
            (None, _) => asked,
        };
        if let Some(level) = wanted.and_then(|wanted| self.nearest(wanted)) {
            variables.insert(VARIABLE.into(), level.name().into());
        }
    }

    /// Of two levels that are equally near, the higher. No wish to reason turns reasoning off.
    fn nearest(&self, wanted: Effort) -> Option<Effort> {
        let levels = self.taken.iter().filter(|&&level| level != Effort::None || level == wanted);
        let distance = |level: Effort| (level as usize).abs_diff(wanted as usize);
        levels.copied().min_by_key(|&level| (distance(level), std::cmp::Reverse(level)))
    }
}
