//! Which levels of reasoning effort a template accepts.

use serde_json::{Map, Value, json};

use super::Probe;
use crate::Effort;

const VARIABLE: &str = "reasoning_effort";

/// The levels that are assumed of a template that does not show which it knows.
const USUAL: [Effort; 3] = [Effort::Low, Effort::Medium, Effort::High];

/// The levels that one template takes.
#[derive(Debug, Clone, Default)]
pub(super) struct EffortLevels {
    accepted: Vec<Effort>,
    /// The levels that make the template fail.
    rejected: Vec<Effort>,
    /// Whether the model reasons only if it is given a level.
    is_off_by_default: bool,
}

impl EffortLevels {
    /// What a template does with a level that does not exist tells how it treats the others: it
    /// refuses those that it does not know, prints whatever it is given, or falls back on a
    /// default.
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
        let (rejected, rendered): (Vec<_>, Vec<_>) =
            Effort::ALL.into_iter().partition(|&level| prompt(level).is_empty());
        let (mut accepted, others): (Vec<_>, Vec<_>) =
            rendered.into_iter().partition(|&level| *prompt(level) != unknown);
        if unknown.contains("@level@") || accepted.is_empty() {
            accepted = USUAL.into();
        } else {
            let mentions = |prompt: &str, level: Effort| prompt.matches(level.name()).count();
            let is_named_default = |&&level: &&Effort| {
                accepted
                    .iter()
                    .all(|&other| mentions(&unknown, level) > mentions(prompt(other), level))
            };
            match others.iter().rfind(is_named_default) {
                Some(&default) => accepted.push(default),
                None => accepted.extend(others.iter().filter(|level| USUAL.contains(level))),
            }
        }
        let is_off_by_default = accepted.contains(&Effort::None)
            && probe(asking).to_lowercase() == *prompt(Effort::None);
        Self { accepted, rejected, is_off_by_default }
    }

    /// Sets the template's variable to the level that is nearest to the one asked for. A value that
    /// the client gave the variable itself stays, unless the template would refuse it.
    pub fn apply(&self, asked: Option<Effort>, variables: &mut Map<String, Value>) {
        let thinks = variables.get("enable_thinking").and_then(Value::as_bool);
        let wanted = match (variables.get(VARIABLE), thinks) {
            (Some(own), _) => {
                own.as_str().and_then(Effort::named).filter(|level| self.rejected.contains(level))
            }
            (None, Some(false)) if self.accepted.contains(&Effort::None) => Some(Effort::None),
            (None, Some(true)) if self.is_off_by_default => asked.or(Some(Effort::Medium)),
            (None, _) => asked,
        };
        if let Some(level) = wanted.and_then(|wanted| self.nearest(wanted)) {
            variables.insert(VARIABLE.into(), level.name().into());
        }
    }

    /// Finds the nearest accepted level, and of two equally near the higher. A request to reason
    /// never gets the level `none`.
    fn nearest(&self, wanted: Effort) -> Option<Effort> {
        let levels =
            self.accepted.iter().filter(|&&level| level != Effort::None || level == wanted);
        let distance = |level: Effort| (level as usize).abs_diff(wanted as usize);
        levels.copied().min_by_key(|&level| (distance(level), std::cmp::Reverse(level)))
    }
}
