//! What a node answers about a model in a profile request: whether its own copy is the revision in
//! question, and how else it could get the weights.

use std::{sync::Arc, time::Duration};

use covey_convert::CONVERTER_VERSION;
use covey_formats::Header;
use covey_model::Spec;
use covey_proto::{
    Failure, FailureKind,
    peer::{
        ModelRevision, ModelSource, Progress, SourceAccess, WeightInventory, model_source::Place,
    },
};
use tokio::{sync::watch, time::Instant};

use super::{WeightStore, actor::InsertHeader};
use crate::weights::{
    ModelDescription, SharedProgressFn, WeightsError, blocking, converter_version, digest,
    inventory, is_gguf,
    model_revision::{RevisionMatch, awaits_first_check, compare},
    source_changed,
};

/// A profile request for a loaded model may be part of a failover, so it waits no longer than this
/// for a file to be hashed. The hashing goes on, for a later request.
const MAX_WAIT: Duration = Duration::from_secs(3);

/// Why a node cannot read the source itself.
struct UnusableSource {
    failure: Failure,
    has_other_copy: bool,
}

impl WeightStore {
    /// Describes a model from its source or, if the revision is known, from a holder's header.
    pub(crate) async fn describe(
        &self,
        model_revision: &ModelRevision,
        progress: impl Fn(Progress) + Send + Sync + 'static,
    ) -> Result<ModelDescription, Failure> {
        let source = model_revision.source.clone().unwrap_or_default();
        let report: SharedProgressFn = Arc::new(progress);
        if model_revision.id.is_empty() {
            return Ok(self.identify(&source, report).await?);
        }
        if let Some(file) = self.exchange.open_file(&model_revision.id) {
            let inventory = WeightInventory {
                access: SourceAccess::Local.into(),
                ..WeightInventory::default()
            };
            return self.with_header(model_revision, file.shared_header(), inventory).await;
        }
        // A hub that does not answer must not hold up a failover.
        let mut source_error = None;
        if self.exchange.resolver.needs_no_hub(&source) {
            let own = if awaits_first_check(model_revision) {
                self.identify(&source, Arc::clone(&report)).await
            } else {
                self.identify_briefly(&source, &report).await
            };
            match self.check_own_copy(model_revision, own) {
                Ok(own) => return Ok(own),
                Err(why) => source_error = Some(why),
            }
        }
        let header = self.header_of(model_revision).await;
        // Only the hub can help if every cache was deleted, or if the conversion is outdated.
        let is_usable = |header: &Arc<Header>| {
            is_gguf(&source.quant) || converter_version(header) == Some(CONVERTER_VERSION)
        };
        if source_error.is_none()
            && model_revision.origin == Some(self.mesh.id())
            && !header.as_ref().is_ok_and(is_usable)
        {
            match self.check_own_copy(model_revision, self.identify(&source, report).await) {
                Ok(own) => return Ok(own),
                Err(why) => source_error = Some(why),
            }
        }
        match header {
            Ok(header) => {
                let inventory = without_copy(&source, &header, source_error);
                self.with_header(model_revision, header, inventory).await
            }
            Err(failure) => Err(source_error.map_or(failure, |why| why.failure)),
        }
    }

    /// Measures what this node has of a model's weights, layer by layer. Peers may then ask for
    /// them.
    pub(crate) async fn inventory(
        &self,
        described: &ModelDescription,
        spec: &Spec,
    ) -> Result<WeightInventory, Failure> {
        let mut inventory = described.inventory.clone();
        self.exchange.offer(ModelRevision {
            source: Some(described.source.clone()),
            header_digest: described.digest.to_vec().into(),
            id: inventory.model_revision.clone(),
            ..ModelRevision::default()
        });
        let cache = Arc::clone(&self.exchange.resolver.cache);
        let folder = cache.piece_folder(&inventory.model_revision);
        let header = Arc::clone(&described.header);
        let spec = spec.clone();
        let measure = move || {
            inventory::measure(&mut inventory, &header, &spec, &cache, &folder);
            Ok(inventory)
        };
        Ok(blocking(measure).await?)
    }

    /// Describes the source as this node finds it, and keeps the header.
    async fn identify(
        &self,
        source: &ModelSource,
        report: SharedProgressFn,
    ) -> Result<ModelDescription, WeightsError> {
        let resolver = self.exchange.resolver.clone();
        let source = source.clone();
        let mut own = self.run(async move { resolver.identify(&source, &*report).await }).await?;
        own.header = self.call(InsertHeader(own.digest, own.header)).await?;
        Ok(own)
    }

    /// Does what [`identify`](Self::identify) does, but fails if long work is still under way after
    /// [`MAX_WAIT`].
    async fn identify_briefly(
        &self,
        source: &ModelSource,
        report: &SharedProgressFn,
    ) -> Result<ModelDescription, WeightsError> {
        let deadline = Instant::now() + MAX_WAIT;
        let (sender, mut seen) = watch::channel(Progress::default());
        let identify = self.identify(source, Arc::new(move |progress| drop(sender.send(progress))));
        let overdue = async {
            seen.changed().await.ok()?;
            while Instant::now() < deadline {
                report(seen.borrow_and_update().clone());
                seen.changed().await.ok()?;
            }
            Some(seen.borrow().clone())
        };
        tokio::select! {
            biased;
            own = identify => own,
            Some(Progress { done_bytes, total_bytes, .. }) = overdue => {
                let percent = done_bytes.saturating_mul(100).checked_div(total_bytes).unwrap_or(0);
                Err(WeightsError::Unavailable(format!(
                    "{source} is being checked for changes, {percent}%; try again shortly"
                )))
            }
        }
    }

    /// Accepts this node's own copy only if it has the model revision's weights.
    fn check_own_copy(
        &self,
        model_revision: &ModelRevision,
        own: Result<ModelDescription, WeightsError>,
    ) -> Result<ModelDescription, UnusableSource> {
        let source = model_revision.source.clone().unwrap_or_default();
        let other = |failure| UnusableSource { failure, has_other_copy: true };
        let mut own = own.map_err(|error| match error {
            // The source could be read when it was loaded.
            WeightsError::Invalid(_)
            | WeightsError::Format(_)
            | WeightsError::Convert(_)
            | WeightsError::Changing(_) => {
                let message = format!("{source} has changed since it was loaded: {error}");
                other(Failure::new(FailureKind::Unavailable, message))
            }
            WeightsError::NotFound(_) => {
                UnusableSource { failure: error.into(), has_other_copy: false }
            }
            _ => other(error.into()),
        })?;
        let is_origin = model_revision.origin == Some(self.mesh.id());
        match compare(&own.inventory.model_revision, &own.digest, model_revision, is_origin) {
            RevisionMatch::Same => own.inventory.model_revision = model_revision.id.clone(),
            RevisionMatch::Successor => {}
            RevisionMatch::Unknown => {
                let message = format!(
                    "{source} was loaded by an earlier release; start the node where it was loaded, \
                     or load it again"
                );
                return Err(other(Failure::new(FailureKind::Unavailable, message)));
            }
            RevisionMatch::Other => return Err(other(source_changed(&source))),
        }
        Ok(own)
    }

    /// Describes a revision from its header, without opening its source.
    async fn with_header(
        &self,
        model_revision: &ModelRevision,
        header: Arc<Header>,
        inventory: WeightInventory,
    ) -> Result<ModelDescription, Failure> {
        let digest = digest(&header);
        Ok(ModelDescription {
            source: model_revision.source.clone().unwrap_or_default(),
            header: self.call(InsertHeader(digest, header)).await?,
            digest,
            inventory: WeightInventory { model_revision: model_revision.id.clone(), ..inventory },
        })
    }
}

/// The inventory of a node that has no usable copy of a source, which says how it can get one.
fn without_copy(
    source: &ModelSource,
    header: &Header,
    source_error: Option<UnusableSource>,
) -> WeightInventory {
    if let Some(UnusableSource { failure, has_other_copy }) = source_error {
        return WeightInventory {
            source_error: failure.message,
            has_other_copy,
            ..WeightInventory::default()
        };
    }
    let file_bytes = header.file_bytes();
    let (access, download_bytes, prepare_bytes) = match source.place {
        Some(Place::Hub(_)) if is_gguf(&source.quant) => {
            (SourceAccess::HubFile, file_bytes, file_bytes)
        }
        // A checkpoint is assumed to be twice the size of the file that it converts to.
        Some(Place::Hub(_)) => (SourceAccess::HubCheckpoint, 2 * file_bytes, 3 * file_bytes),
        _ => (SourceAccess::Peers, 0, 0),
    };
    WeightInventory {
        access: access.into(),
        download_bytes,
        prepare_bytes,
        ..WeightInventory::default()
    }
}
