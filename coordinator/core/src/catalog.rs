//! The models that users want loaded, which are the cluster's only shared state.
//!
//! Every node holds a copy, and any two copies merge: this is a CRDT in which each name is a
//! multi-value register. A load or an unload replaces the entries that its author had seen, and no
//! others. Of the loads that are left, the latest is in effect. An unload stays as a tombstone, so
//! that an old copy cannot bring a model back.

#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use covey_actors::is_named;
use covey_proto::{
    NodeId, PipelineId,
    peer::{self, CatalogEntry, EntryVersion, ModelSource, WantedModel},
};
use prost::Message;

/// One node's copy of the catalog.
#[derive(Debug, Default)]
pub struct Catalog {
    /// Each name's entries that no other replaces, oldest first.
    entries: BTreeMap<String, Vec<CatalogEntry>>,
    unix_time_ms: u64,
}

/// A load as the catalog had it, for [`Catalog::restore`].
#[derive(Clone, Debug)]
pub struct Load {
    model: WantedModel,
    loaded_at_ms: u64,
    context: Option<u32>,
}

impl Catalog {
    /// Sets the time that the next writes carry.
    pub fn set_clock(&mut self, unix_time: Duration) {
        self.unix_time_ms = unix_time.as_millis().try_into().unwrap_or(u64::MAX);
    }

    /// Merges in all that `other` knows and this copy does not.
    pub fn merge(&mut self, other: peer::Catalog) {
        for entry in other.entries {
            self.insert(entry);
        }
    }

    fn insert(&mut self, entry: CatalogEntry) {
        let entries = self.entries.entry(entry.name.clone()).or_default();
        if let Some(ours) = entries.iter_mut().find(|ours| id(ours) == id(&entry)) {
            // Two partitions may each have chosen a context, and running streams rely on the
            // larger.
            let context = ours.context.max(entry.context);
            if ours.revision.map(order) < entry.revision.map(order) {
                *ours = entry;
            }
            ours.context = context;
        } else if !entries.iter().any(|ours| replaces(ours, &entry)) {
            entries.retain(|ours| !replaces(&entry, ours));
            entries.push(entry);
            entries.sort_by_key(id);
        }
    }

    /// Records a user's load of `name`, which has no context yet. `None` unloads it.
    pub fn put(&mut self, name: &str, model: Option<WantedModel>, author: NodeId) {
        let loaded_at_ms = self.next_time_ms();
        self.restore(name, model.map(|model| Load { model, loaded_at_ms, context: None }), author);
    }

    /// The load that is in effect under `name`.
    pub fn load(&self, name: &str) -> Option<Load> {
        let entry = self.effective(name)?;
        let model = entry.model.clone()?;
        Some(Load { model, loaded_at_ms: entry.loaded_at_ms, context: entry.context })
    }

    /// Makes `name` mean what it meant before. The load keeps its original time and its context.
    pub fn restore(&mut self, name: &str, load: Option<Load>, author: NodeId) {
        let entry = match load {
            Some(Load { model, loaded_at_ms, context }) => {
                CatalogEntry { model: Some(model), loaded_at_ms, context, ..Default::default() }
            }
            None => CatalogEntry { former: self.source(name).cloned(), ..Default::default() },
        };
        self.write(name, entry, author);
    }

    /// Amends the load that is in effect under `name`. This is not a new load, so it outranks no
    /// other entry.
    pub fn revise(&mut self, name: &str, model: &WantedModel, author: NodeId) {
        if self.get(name) != Some(model)
            && let Some(entry) = self.effective(name)
        {
            let revision =
                Some(EntryVersion { time_ms: self.next_time_ms(), author: Some(author) });
            self.insert(CatalogEntry { model: Some(model.clone()), revision, ..entry.clone() });
        }
    }

    /// The context that was chosen for the load that is in effect under `name`.
    pub fn context(&self, name: &str) -> Option<u32> {
        self.effective(name)?.context
    }

    /// Records the context of the load under `name`, unless it has one. This is not a new load.
    pub fn record_context(&mut self, name: &str, tokens: u32) {
        if let Some(entry) = self.effective(name).filter(|entry| entry.context.is_none()) {
            self.insert(CatalogEntry { context: Some(tokens), ..entry.clone() });
        }
    }

    /// Unloads `name`, and has these nodes delete what they have cached of `source`.
    pub fn remove(
        &mut self,
        name: &str,
        source: ModelSource,
        removed_on: Vec<NodeId>,
        author: NodeId,
    ) {
        self.write(
            name,
            CatalogEntry { former: Some(source), removed_on, ..CatalogEntry::default() },
            author,
        );
    }

    /// The names that mean, or last meant, a source that a user names.
    pub fn names_of(&self, named: &ModelSource) -> Vec<String> {
        let means =
            |name: &&String| self.source(name).is_some_and(|source| is_named(source, named));
        self.entries.keys().filter(means).cloned().collect()
    }

    /// Replaces every entry for `name` that this copy has, or knows to have been replaced.
    fn write(&mut self, name: &str, entry: CatalogEntry, author: NodeId) {
        // A tombstone lets `covey model rm NAME:draft` find a draft model's weights once it has stopped.
        let draft = self.get(name).and_then(|model| model.draft.as_ref());
        if let Some(source) = draft.and_then(|draft| draft.source.clone()) {
            let tombstone = CatalogEntry { former: Some(source), ..CatalogEntry::default() };
            self.write(&PipelineId::drafting(name).to_string(), tombstone, author);
        }
        let mut latest = BTreeMap::new();
        for version in self.entries.get(name).into_iter().flatten().flat_map(version_vector) {
            let time_ms = latest.entry(version.author).or_default();
            *time_ms = version.time_ms.max(*time_ms);
        }
        latest.remove(&Some(author));
        let seen =
            latest.into_iter().map(|(author, time_ms)| EntryVersion { time_ms, author }).collect();
        self.insert(CatalogEntry {
            name: name.to_owned(),
            time_ms: self.next_time_ms(),
            author: Some(author),
            seen,
            ..entry
        });
    }

    /// The time of the next write. Even with a clock that is behind, it is after every write that
    /// this copy has seen.
    fn next_time_ms(&self) -> u64 {
        let entries = self.entries.values().flatten();
        let versions = entries.flat_map(|entry| version_vector(entry).chain(entry.revision));
        let latest = versions.map(|version| version.time_ms).max().unwrap_or(0);
        latest.saturating_add(1).max(self.unix_time_ms)
    }

    /// The latest of the loads of `name` that no entry replaces.
    fn effective(&self, name: &str) -> Option<&CatalogEntry> {
        let loads = self.entries.get(name)?.iter().filter(|entry| entry.model.is_some());
        loads.max_by_key(|entry| entry.loaded_at_ms)
    }

    /// The source that `name` means, or last meant.
    pub fn source(&self, name: &str) -> Option<&ModelSource> {
        match self.get(name) {
            Some(model) => model.source.as_ref(),
            None => self.entries.get(name)?.iter().rev().find_map(|entry| entry.former.as_ref()),
        }
    }

    /// The model that is wanted under `name`.
    pub fn get(&self, name: &str) -> Option<&WantedModel> {
        self.effective(name)?.model.as_ref()
    }

    /// The wanted models, in the order in which they were loaded.
    pub fn wanted(&self) -> impl Iterator<Item = (&str, &WantedModel)> {
        let mut loads: Vec<_> =
            self.entries.keys().filter_map(|name| self.effective(name)).collect();
        loads.sort_by_key(|entry| entry.loaded_at_ms);
        loads.into_iter().filter_map(|entry| Some((entry.name.as_str(), entry.model.as_ref()?)))
    }

    /// The latest model that was loaded as the default.
    pub fn default_name(&self) -> Option<&str> {
        let is_default =
            |model: &WantedModel| Some(model.options.as_ref()?.manners.as_ref()?.is_default);
        self.wanted()
            .filter(|(_, model)| is_default(model) == Some(true))
            .last()
            .map(|(name, _)| name)
    }

    /// The whole catalog, to gossip or to store.
    pub fn to_message(&self) -> peer::Catalog {
        peer::Catalog { entries: self.entries.values().flatten().cloned().collect() }
    }

    /// A digest that is equal on two nodes when neither has anything to learn from the other. It
    /// covers only what merging looks at, so releases that know different fields of a model still
    /// agree.
    pub fn digest(&self) -> Bytes {
        let mut hasher = blake3::Hasher::new();
        for entry in self.entries.values().flatten() {
            let version = CatalogEntry {
                name: entry.name.clone(),
                time_ms: entry.time_ms,
                author: entry.author,
                context: entry.context,
                revision: entry.revision,
                ..CatalogEntry::default()
            };
            hasher.update(&version.encode_length_delimited_to_vec());
        }
        Bytes::copy_from_slice(hasher.finalize().as_bytes())
    }
}

fn id(entry: &CatalogEntry) -> (u64, Option<NodeId>) {
    (entry.time_ms, entry.author)
}

fn order(version: EntryVersion) -> (u64, Option<NodeId>) {
    (version.time_ms, version.author)
}

/// An entry's version vector: each author's latest write that it replaces, and its own.
fn version_vector(entry: &CatalogEntry) -> impl Iterator<Item = EntryVersion> {
    entry
        .seen
        .iter()
        .copied()
        .chain([EntryVersion { time_ms: entry.time_ms, author: entry.author }])
}

fn replaces(newer: &CatalogEntry, older: &CatalogEntry) -> bool {
    version_vector(newer)
        .any(|version| version.author == older.author && version.time_ms >= older.time_ms)
}
