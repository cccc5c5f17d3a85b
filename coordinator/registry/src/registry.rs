//! Fetches models' headers, and caches the assets that are built from them.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use bytes::Bytes;
use covey_actors::WeightStore;
use covey_formats::Header;
use covey_proto::{
    Failure,
    peer::{Manners, ServedModel},
};
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use tokio::runtime;

use crate::assets::ModelAssets;

/// A model's assets, which are built once for everyone who awaits them. `peek` gives them without
/// waiting if they are ready.
pub type PendingAssets = Shared<BoxFuture<'static, Result<Arc<ModelAssets>, LoadError>>>;

/// Fetches a model's header.
pub type HeaderSource =
    Box<dyn Fn(ServedModel) -> BoxFuture<'static, Result<Arc<Header>, Failure>> + Send + Sync>;

/// A model's assets could not be built.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot load the tokenizer of `{model}`: {cause}")]
pub struct LoadError {
    model: String,
    cause: String,
    is_transient: bool,
}

impl LoadError {
    /// Whether the header could not be fetched, so that a later attempt may succeed. Otherwise the
    /// header itself is at fault.
    pub fn is_transient(&self) -> bool {
        self.is_transient
    }
}

/// The assets of every model that the cluster serves. Clones share them.
#[derive(Clone)]
pub struct TokenizerRegistry(Arc<Inner>);

struct Inner {
    headers: HeaderSource,
    entries: Mutex<HashMap<EntryKey, PendingAssets>>,
    /// Builds run here, because a caller's thread may have no runtime or may stop first.
    runtime: runtime::Handle,
}

/// What the assets depend on. Two names for one file with one template share an entry.
#[derive(Clone, PartialEq, Eq, Hash)]
struct EntryKey {
    header_digest: Bytes,
    options: Manners,
}

impl EntryKey {
    fn of(model: &ServedModel) -> Self {
        let options = Manners { is_default: false, ..model.manners.clone().unwrap_or_default() };
        Self { header_digest: model.header_digest.clone(), options }
    }
}

impl TokenizerRegistry {
    /// Makes a registry that gets headers from the node's weight store, and through it from peers.
    /// Call it inside a tokio runtime.
    pub fn new(weights: WeightStore) -> Self {
        Self::with_headers(Box::new(move |model| {
            let weights = weights.clone();
            async move { weights.header(&model.header_digest, &model.holders).await }.boxed()
        }))
    }

    /// Makes a registry that gets headers from `headers`. Call it inside a tokio runtime.
    pub fn with_headers(headers: HeaderSource) -> Self {
        let runtime = runtime::Handle::current();
        Self(Arc::new(Inner { headers, entries: Mutex::default(), runtime }))
    }

    /// Gives a model's assets. It starts building them if this is the first call for the model, or
    /// if the last attempt could not fetch the header.
    pub fn load(&self, model: &ServedModel) -> PendingAssets {
        let should_retry = |entry: &PendingAssets| match entry.peek() {
            Some(Err(error)) => error.is_transient,
            _ => false,
        };
        let key = EntryKey::of(model);
        let mut entries = self.entries();
        if entries.get(&key).is_none_or(should_retry) {
            entries.insert(key.clone(), self.start_build(model));
        }
        entries[&key].clone()
    }

    /// Gives a model's assets if they are already built.
    pub fn get(&self, model: &ServedModel) -> Option<Arc<ModelAssets>> {
        self.entries().get(&EntryKey::of(model))?.peek()?.clone().ok()
    }

    /// Takes the list of served models. It drops the assets of all others, and builds those of
    /// models that are still loading, so that their first requests do not wait.
    pub fn set_models(&self, models: &[ServedModel]) {
        self.entries().retain(|key, _| models.iter().any(|model| EntryKey::of(model) == *key));
        for model in models.iter().filter(|model| !model.holders.is_empty()) {
            drop(self.load(model));
        }
    }

    fn start_build(&self, model: &ServedModel) -> PendingAssets {
        let header = (self.0.headers)(model.clone());
        let name = model.name.clone();
        let options = EntryKey::of(model).options;
        let build = async move {
            let (cause, is_transient) = match header.await {
                Ok(header) => {
                    let build = move || ModelAssets::build(&header, &options);
                    match tokio::task::spawn_blocking(build).await {
                        Ok(Ok(assets)) => return Ok(Arc::new(assets)),
                        Ok(Err(cause)) => (cause.to_string(), false),
                        Err(cause) => (cause.to_string(), false),
                    }
                }
                Err(cause) => (cause.to_string(), true),
            };
            let error = LoadError { model: name, cause, is_transient };
            tracing::warn!("{error}");
            Err(error)
        };
        let build = build.boxed().shared();
        self.0.runtime.spawn(build.clone());
        build
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<EntryKey, PendingAssets>> {
        self.0.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use covey_formats::Metadata;
    use futures::future;

    use super::*;

    #[tokio::test]
    async fn names_for_one_file_share_an_entry_until_no_model_has_that_file() {
        let fetches = Arc::new(AtomicUsize::new(0));
        let counter = fetches.clone();
        let registry = TokenizerRegistry::with_headers(Box::new(move |_| {
            counter.fetch_add(1, SeqCst);
            future::ok(Arc::new(Header::new(Metadata::new(), Vec::new()).unwrap())).boxed()
        }));
        let named = |name: &str| ServedModel { name: name.into(), ..ServedModel::default() };

        // The header has no vocabulary, which fetching it again would not mend.
        assert!(registry.load(&named("a")).await.is_err_and(|error| !error.is_transient()));
        registry.set_models(&[named("b")]);
        drop(registry.load(&named("b")));
        assert_eq!(fetches.load(SeqCst), 1);

        registry.set_models(&[]);
        drop(registry.load(&named("b")));
        assert_eq!(fetches.load(SeqCst), 2);
    }
}
