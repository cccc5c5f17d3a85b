//! The models that the cluster offers, and what this node holds to speak to each.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use bytes::Bytes;
use covey_formats::Header;
use covey_proto::{
    Failure,
    peer::{ClusterView, Manners, ModelState, Pooling, ServedModel},
};
use covey_text::{
    ChatTemplate, GrammarVocabulary, TemplateError, Tokenizer, TokenizerError, did_you_mean,
};
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use tokio::{runtime, sync::watch};

use crate::{
    embedding::pooling,
    error::{ApiError, ErrorKind, clip},
    sampling::SamplingOptions,
};

/// All that a gateway keeps of a model's header.
pub(crate) struct ModelText {
    pub tokenizer: Arc<Tokenizer>,
    pub lexicon: Arc<GrammarVocabulary>,
    /// A model without a usable template still serves plain prompts.
    pub template: Result<ChatTemplate, TemplateError>,
    pub sampling: SamplingOptions,
    pub pooling: Result<Option<Pooling>, &'static str>,
    pub architecture: String,
    pub parameters: u64,
    pub weight_bytes: u64,
    /// The type of most weights.
    pub weight_type: String,
}

impl ModelText {
    fn new(header: &Header, manners: &Manners) -> Result<Self, TokenizerError> {
        let metadata = &header.metadata;
        let mut counts = BTreeMap::<String, u64>::new();
        for tensor in &header.tensors {
            let count = counts.entry(tensor.ty.to_string()).or_default();
            *count = count.saturating_add(tensor.elements());
        }
        let architecture = metadata.optional::<&str>("general.architecture")?.unwrap_or("");
        let tokenizer = Arc::new(Tokenizer::from_metadata(metadata)?);
        let mut template = match manners.chat_template.as_str() {
            "" => ChatTemplate::from_metadata(metadata),
            source => ChatTemplate::for_model(source, metadata),
        };
        if manners.generic_tools {
            template = template.map(ChatTemplate::with_generic_tools);
        }
        Ok(Self {
            architecture: architecture.into(),
            pooling: pooling(metadata, architecture),
            parameters: counts.values().copied().fold(0, u64::saturating_add),
            weight_bytes: header.file_bytes(),
            weight_type: counts.into_iter().max_by_key(|it| it.1).unwrap_or_default().0,
            lexicon: Arc::new(GrammarVocabulary::new(tokenizer.clone())),
            tokenizer,
            template,
            sampling: SamplingOptions::recommended(metadata),
        })
    }
}

/// A [`ModelText`] that is built, or being built, once for all who wait on it.
pub(crate) type TextBuild = Shared<BoxFuture<'static, Result<Arc<ModelText>, ApiError>>>;

/// Fetches a model's header.
pub(crate) type HeaderSource =
    Box<dyn Fn(ServedModel) -> BoxFuture<'static, Result<Arc<Header>, Failure>> + Send + Sync>;

type BuildKey = (Bytes, Manners);

fn build_key(model: &ServedModel) -> BuildKey {
    let manners = Manners { is_default: false, ..model.manners.clone().unwrap_or_default() };
    (model.header_digest.clone(), manners)
}

/// What answers for a name that no model has.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Fallback {
    /// The model that was loaded with `--default` answers, if there is one.
    DefaultModel,
    /// The request is refused.
    None,
}

pub(crate) struct Models {
    view: watch::Receiver<ClusterView>,
    headers: HeaderSource,
    /// Names for one model with one template share a build.
    builds: Mutex<HashMap<BuildKey, TextBuild>>,
    runtime: runtime::Handle,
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
    pub fn new(view: watch::Receiver<ClusterView>, headers: HeaderSource) -> Self {
        Self {
            view,
            headers,
            builds: Mutex::default(),
            runtime: runtime::Handle::current(),
            remembered: Mutex::default(),
        }
    }

    /// Every model, ready or not. The last coordinator's list stands through an election. After
    /// that nobody knows which there are.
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

    /// Keeps the coordinator's list for an election, if there is a coordinator now.
    pub fn remember(&self) {
        let view = self.view.borrow().clone();
        if view.coordinator.is_some() {
            let last = Remembered { models: view.models, at: Instant::now() };
            *self.remembered.lock().unwrap_or_else(PoisonError::into_inner) = Some(last);
        }
    }

    pub fn find(&self, name: Option<&str>) -> Result<ServedModel, ApiError> {
        self.find_or(name, Fallback::DefaultModel)
    }

    pub fn find_or(&self, name: Option<&str>, fallback: Fallback) -> Result<ServedModel, ApiError> {
        let mut models = self.list()?;
        let is_default =
            |model: &ServedModel| model.manners.as_ref().is_some_and(|it| it.is_default);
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
                let hint = did_you_mean(name, &Vec::from_iter(models.iter().map(|it| &it.name)));
                let message = format!("the model `{}` does not exist: {offer}{hint}", clip(name));
                ApiError::new(ErrorKind::UnknownModel, message).at("model")
            }
            None => ApiError::invalid("model", format_args!("it is missing, and {offer}")),
        })
    }

    pub fn find_ready(
        &self,
        name: Option<&str>,
        fallback: Fallback,
    ) -> Result<ServedModel, ApiError> {
        let model = self.find_or(name, fallback)?;
        // A request for a model that is moving waits among the flights, once it has been tokenized.
        let can_wait =
            model.is_moving && (!model.holders.is_empty() || self.built(&model).is_some());
        if model.state() == ModelState::Ready || can_wait {
            return Ok(model);
        }
        let mut message = format!("the model `{}` is {}", model.name, state_name(model.state()));
        if !model.detail.is_empty() {
            message = format!("{message}: {}", model.detail);
        }
        Err(ApiError::new(ErrorKind::Unavailable, message))
    }

    /// The model's build. One that could not get the header is started again.
    pub fn text(&self, model: &ServedModel) -> TextBuild {
        let may_succeed_now = |build: &TextBuild| match build.peek() {
            Some(Err(error)) => error.kind == ErrorKind::Unavailable,
            _ => false,
        };
        let key = build_key(model);
        let mut builds = self.builds();
        if builds.get(&key).is_none_or(may_succeed_now) {
            builds.insert(key.clone(), self.start_build(model.clone()));
        }
        builds[&key].clone()
    }

    /// The model's text, if it is there already.
    pub fn built(&self, model: &ServedModel) -> Option<Arc<ModelText>> {
        self.builds().get(&build_key(model))?.peek()?.clone().ok()
    }

    /// Builds for models while they load, so that their first requests do not wait, and lets go
    /// of those that were unloaded. An election unloads nothing.
    pub fn follow_view(&self) {
        let Ok(models) = self.list() else { return };
        self.builds().retain(|key, _| models.iter().any(|model| build_key(model) == *key));
        for model in models.iter().filter(|model| !model.holders.is_empty()) {
            drop(self.text(model));
        }
    }

    fn start_build(&self, model: ServedModel) -> TextBuild {
        let header = (self.headers)(model.clone());
        let build = async move {
            let fail = |kind, cause: &dyn std::fmt::Display| {
                let name = &model.name;
                let error = ApiError::new(kind, format!("cannot tokenize for `{name}`: {cause}"));
                tracing::warn!("{error}");
                error
            };
            let header = header.await.map_err(|cause| fail(ErrorKind::Unavailable, &cause))?;
            let manners = model.manners.clone().unwrap_or_default();
            match tokio::task::spawn_blocking(move || ModelText::new(&header, &manners)).await {
                Ok(Ok(text)) => Ok(Arc::new(text)),
                Ok(Err(cause)) => Err(fail(ErrorKind::Internal, &cause)),
                Err(cause) => Err(fail(ErrorKind::Internal, &cause)),
            }
        };
        let build = build.boxed().shared();
        self.runtime.spawn(build.clone());
        build
    }

    fn builds(&self) -> MutexGuard<'_, HashMap<BuildKey, TextBuild>> {
        self.builds.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A name without the tag that Ollama's clients add to it.
pub(crate) fn untagged(name: &str) -> &str {
    match name.rsplit_once(':') {
        Some((stem, tag)) if tag.eq_ignore_ascii_case("latest") => stem,
        _ => name,
    }
}

/// The model of this name. Its case counts only where two models differ in nothing else.
fn position(models: &[ServedModel], name: &str) -> Option<usize> {
    let only = |is_match: &dyn Fn(&str) -> bool| {
        let mut matches = (0..models.len()).filter(|&index| is_match(&models[index].name));
        matches.next().filter(|_| matches.next().is_none())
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
