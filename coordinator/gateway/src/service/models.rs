//! The models that the cluster serves, found by the names that clients give them.

use std::{
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use covey_proto::peer::{ClusterView, ModelState, ServedModel};
use covey_registry::TokenizerRegistry;
use covey_text::did_you_mean;
use tokio::sync::watch;

use crate::error::{ApiError, ErrorKind, clip};

/// What happens to a request for a name that no model has.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Fallback {
    /// The model that was loaded with `--default` answers, if there is one.
    DefaultModel,
    /// The request is refused.
    None,
}

/// This node's view of the served models, and the registry of their tokenizers.
pub(crate) struct Models {
    view: watch::Receiver<ClusterView>,
    pub registry: TokenizerRegistry,
    remembered: Mutex<Option<Remembered>>,
}

/// How long a node with no coordinator goes on taking requests, which wait for the next one.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(10);

/// The models of the last coordinator, and when this node last followed it.
struct Remembered {
    models: Vec<ServedModel>,
    at: Instant,
}

impl Models {
    pub fn new(view: watch::Receiver<ClusterView>, registry: TokenizerRegistry) -> Self {
        Self { view, registry, remembered: Mutex::default() }
    }

    /// Lists every model, ready or not. The last coordinator's list stands through an election, and
    /// after that the list is unknown.
    pub fn list(&self) -> Result<Vec<ServedModel>, ApiError> {
        let view = self.view.borrow().clone();
        if view.coordinator.is_some() {
            return Ok(view.models);
        }
        match &*self.remembered.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(last) if last.at.elapsed() < ELECTION_TIMEOUT => Ok(last.models.clone()),
            _ => Err(ApiError::no_coordinator(&view.detail)),
        }
    }

    pub fn has_coordinator(&self) -> bool {
        self.view.borrow().coordinator.is_some()
    }

    /// Saves the coordinator's list for the next election, if there is a coordinator now.
    pub fn remember(&self) {
        let view = self.view.borrow().clone();
        if view.coordinator.is_some() {
            let last = Remembered { models: view.models, at: Instant::now() };
            *self.remembered.lock().unwrap_or_else(PoisonError::into_inner) = Some(last);
        }
    }

    /// Finds a model by name, in any state. The default model answers for an unknown name.
    pub fn find(&self, name: Option<&str>) -> Result<ServedModel, ApiError> {
        self.find_or(name, Fallback::DefaultModel)
    }

    pub fn find_or(&self, name: Option<&str>, fallback: Fallback) -> Result<ServedModel, ApiError> {
        let mut models = self.list()?;
        let is_default =
            |model: &ServedModel| model.manners.as_ref().is_some_and(|manners| manners.is_default);
        let default = models.iter().position(is_default);
        let found = match (name, fallback) {
            (Some(name), Fallback::DefaultModel) => position(&models, name).or(default),
            (Some(name), Fallback::None) => position(&models, name),
            (None, _) => (models.len() == 1).then_some(0).or(default),
        };
        if let Some(index) = found {
            return Ok(models.swap_remove(index));
        }
        let names: Vec<_> = models.iter().map(|model| format!("`{}`", model.name)).collect();
        let offer = match names.as_slice() {
            [] => "no model is loaded; load one with `covey model load`".to_owned(),
            names => format!("the loaded models are {}", names.join(", ")),
        };
        Err(match name {
            Some(name) => {
                let hint =
                    did_you_mean(name, &Vec::from_iter(models.iter().map(|model| &model.name)));
                let message = format!("the model `{}` does not exist: {offer}{hint}", clip(name));
                ApiError::new(ErrorKind::UnknownModel, message).at("model")
            }
            None => ApiError::invalid("model", format_args!("it is missing, and {offer}")),
        })
    }

    /// Finds a model that can take a request.
    pub fn find_ready(
        &self,
        name: Option<&str>,
        fallback: Fallback,
    ) -> Result<ServedModel, ApiError> {
        let model = self.find_or(name, fallback)?;
        // A request for a model that is moving can wait in the tracker, if it can be tokenized.
        let can_wait =
            model.is_moving && (!model.holders.is_empty() || self.registry.get(&model).is_some());
        if model.state() == ModelState::Ready || can_wait {
            return Ok(model);
        }
        let mut message = format!("the model `{}` is {}", model.name, state_name(model.state()));
        if !model.detail.is_empty() {
            message = format!("{message}: {}", model.detail);
        }
        Err(ApiError::new(ErrorKind::Unavailable, message))
    }

    /// Tells the registry which models are served. An election unloads nothing.
    pub fn follow_view(&self) {
        if let Ok(models) = self.list() {
            self.registry.set_models(&models);
        }
    }
}

/// Strips the `:latest` that Ollama's clients add to a name.
pub(crate) fn untagged(name: &str) -> &str {
    match name.rsplit_once(':') {
        Some((stem, tag)) if tag.eq_ignore_ascii_case("latest") => stem,
        _ => name,
    }
}

/// Finds the model of this name. Case matters only where two names differ in nothing else.
fn position(models: &[ServedModel], name: &str) -> Option<usize> {
    let only = |is_match: &dyn Fn(&str) -> bool| {
        let mut matches = (0..models.len()).filter(|&index| is_match(&models[index].name));
        let first = matches.next()?;
        matches.next().is_none().then_some(first)
    };
    only(&|own| own == name)
        .or_else(|| only(&|own| untagged(own) == untagged(name)))
        .or_else(|| only(&|own| untagged(own).eq_ignore_ascii_case(untagged(name))))
}

pub(crate) fn state_name(state: ModelState) -> &'static str {
    match state {
        ModelState::Loading => "loading",
        ModelState::Ready => "ready",
        ModelState::Unavailable => "unavailable",
    }
}
