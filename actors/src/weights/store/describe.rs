//! What a node tells a profile request of a model: whether its own copy is the model revision in question, and how
//! else it could get the weights.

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

use super::WeightStore;
use crate::weights::{
    Described, Report, WeightsError, blocking, converter_version, digest, inventory, is_gguf,
    keeper::Keep,
    model_revision::{Kinship, awaits_first_check, kinship},
    source_changed,
};

/// A profile request of a loaded model may be part of a failover, so it waits no longer than this for a file
/// to be hashed. The hashing goes on, for a later profile request.
const MAX_WAIT: Duration = Duration::from_secs(3);

/// Why a node does not read the source itself.
struct Refusal {
    failure: Failure,
    has_other_copy: bool,
}

impl WeightStore {
    /// A model from its source; or else, if the model revision is known, from the header of a holder.
    pub(crate) async fn describe(
        &self,
        model_revision: &ModelRevision,
        progress: impl Fn(Progress) + Send + Sync + 'static,
    ) -> Result<Described, Failure> {
        let source = model_revision.source.clone().unwrap_or_default();
        let report: Report = Arc::new(progress);
        if model_revision.id.is_empty() {
            return Ok(self.identify(&source, report).await?);
        }
        if let Some(file) = self.depot.open_file(&model_revision.id) {
            let inventory = WeightInventory {
                access: SourceAccess::Local.into(),
                ..WeightInventory::default()
            };
            return self.with_header(model_revision, file.shared_header(), inventory).await;
        }
        // A hub that does not answer must not hold up a failover.
        let mut source_error = None;
        if self.depot.library.needs_no_hub(&source) {
            let own = match awaits_first_check(model_revision) {
                true => self.identify(&source, Arc::clone(&report)).await,
                false => self.identify_briefly(&source, &report).await,
            };
            match self.judge(model_revision, own) {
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
            match self.judge(model_revision, self.identify(&source, report).await) {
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

    /// What this node has of a described model's weights, layer by layer. Peers may then ask for them.
    pub(crate) async fn inventory(
        &self,
        described: &Described,
        spec: &Spec,
    ) -> Result<WeightInventory, Failure> {
        let mut inventory = described.inventory.clone();
        self.depot.offer(ModelRevision {
            source: Some(described.source.clone()),
            header_digest: described.digest.to_vec().into(),
            id: inventory.model_revision.clone(),
            ..ModelRevision::default()
        });
        let cache = Arc::clone(&self.depot.library.cache);
        let folder = cache.shelf_folder(&inventory.model_revision);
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
        report: Report,
    ) -> Result<Described, WeightsError> {
        let library = self.depot.library.clone();
        let source = source.clone();
        let mut own = self.run(async move { library.identify(&source, &*report).await }).await?;
        own.header = self.tell(Keep(own.digest, own.header)).await?;
        Ok(own)
    }

    /// The same, but it fails if long work is still under way after [`MAX_WAIT`].
    async fn identify_briefly(
        &self,
        source: &ModelSource,
        report: &Report,
    ) -> Result<Described, WeightsError> {
        let deadline = Instant::now() + MAX_WAIT;
        let (meter, mut seen) = watch::channel(Progress::default());
        let identify = self.identify(source, Arc::new(move |progress| drop(meter.send(progress))));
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
    fn judge(
        &self,
        model_revision: &ModelRevision,
        own: Result<Described, WeightsError>,
    ) -> Result<Described, Refusal> {
        let source = model_revision.source.clone().unwrap_or_default();
        let other = |failure| Refusal { failure, has_other_copy: true };
        let mut own = own.map_err(|error| match error {
            // The source could be read when it was loaded.
            WeightsError::Invalid(_)
            | WeightsError::Format(_)
            | WeightsError::Convert(_)
            | WeightsError::Changing(_) => {
                let message = format!("{source} has changed since it was loaded: {error}");
                other(Failure::new(FailureKind::Unavailable, message))
            }
            WeightsError::NotFound(_) => Refusal { failure: error.into(), has_other_copy: false },
            _ => other(error.into()),
        })?;
        let is_origin = model_revision.origin == Some(self.mesh.id());
        match kinship(&own.inventory.model_revision, &own.digest, model_revision, is_origin) {
            Kinship::Same => own.inventory.model_revision = model_revision.id.clone(),
            Kinship::Successor => {}
            Kinship::Unknown => {
                let message = format!(
                    "{source} was loaded by an earlier release; start the node where it was loaded, \
                     or load it again"
                );
                return Err(other(Failure::new(FailureKind::Unavailable, message)));
            }
            Kinship::Other => return Err(other(source_changed(&source))),
        }
        Ok(own)
    }

    /// Describes the model revision itself, whose header this is.
    async fn with_header(
        &self,
        model_revision: &ModelRevision,
        header: Arc<Header>,
        inventory: WeightInventory,
    ) -> Result<Described, Failure> {
        let digest = digest(&header);
        Ok(Described {
            source: model_revision.source.clone().unwrap_or_default(),
            header: self.tell(Keep(digest, header)).await?,
            digest,
            inventory: WeightInventory { model_revision: model_revision.id.clone(), ..inventory },
        })
    }
}

/// How a node that has no usable copy of a source can get it.
fn without_copy(
    source: &ModelSource,
    header: &Header,
    source_error: Option<Refusal>,
) -> WeightInventory {
    if let Some(Refusal { failure, has_other_copy }) = source_error {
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
        // Its checkpoint is taken to be twice the size of what it converts to.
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
