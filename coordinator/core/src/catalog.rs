//! The models that users want loaded: the cluster's only shared state.
//!
//! Every node holds a copy, and any two copies merge. Each name is a multi-value register: a load or
//! an unload replaces the entries that its author had seen, and no others. Of the loads that are left,
//! the latest stands. An unload stays as a tombstone, so that an old copy cannot bring a model back.

#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use covey_actors::is_named;
use covey_proto::{
    NodeId,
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
    /// Takes the time that the next writes carry.
    pub fn set_clock(&mut self, unix_time: Duration) {
        self.unix_time_ms = unix_time.as_millis().try_into().unwrap_or(u64::MAX);
    }

    /// Takes all that `other` knows and this copy does not.
    pub fn merge(&mut self, other: peer::Catalog) {
        for entry in other.entries {
            self.insert(entry);
        }
    }

    fn insert(&mut self, entry: CatalogEntry) {
        let entries = self.entries.entry(entry.name.clone()).or_default();
        if let Some(ours) = entries.iter_mut().find(|ours| id(ours) == id(&entry)) {
            // Two sides of a partition may each have chosen one, and streams rely on the larger.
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

    /// The load that stands under `name`.
    pub fn load(&self, name: &str) -> Option<Load> {
        let entry = self.standing(name)?;
        let model = entry.model.clone()?;
        Some(Load { model, loaded_at_ms: entry.loaded_at_ms, context: entry.context })
    }

    /// Makes `name` mean what it meant before. The load is as old as it was, and has its context.
    pub fn restore(&mut self, name: &str, load: Option<Load>, author: NodeId) {
        let entry = match load {
            Some(Load { model, loaded_at_ms, context }) => {
                CatalogEntry { model: Some(model), loaded_at_ms, context, ..Default::default() }
            }
            None => CatalogEntry { former: self.source(name).cloned(), ..Default::default() },
        };
        self.write(name, entry, author);
    }

    /// Amends the load that stands under `name`. This is no new load, so it outranks no other entry.
    pub fn revise(&mut self, name: &str, model: &WantedModel, author: NodeId) {
        if let Some(entry) = self.standing(name).filter(|_| self.get(name) != Some(model)) {
            let revision =
                Some(EntryVersion { time_ms: self.next_time_ms(), author: Some(author) });
            self.insert(CatalogEntry { model: Some(model.clone()), revision, ..entry.clone() });
        }
    }

    /// The context that was chosen for the load that stands under `name`.
    pub fn context(&self, name: &str) -> Option<u32> {
        self.standing(name)?.context
    }

    /// Records that context, unless the load has one. This is no new load either.
    pub fn record_context(&mut self, name: &str, tokens: u32) {
        if let Some(entry) = self.standing(name).filter(|entry| entry.context.is_none()) {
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
        let means = |name: &&String| self.source(name).is_some_and(|it| is_named(it, named));
        self.entries.keys().filter(means).cloned().collect()
    }

    /// Replaces every entry for `name` that this copy has, or knows to have been replaced.
    fn write(&mut self, name: &str, entry: CatalogEntry, author: NodeId) {
        let mut latest = BTreeMap::new();
        for stamp in self.entries.get(name).into_iter().flatten().flat_map(history) {
            let time_ms = latest.entry(stamp.author).or_default();
            *time_ms = stamp.time_ms.max(*time_ms);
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

    /// A clock that is behind, or is set back, still puts a write after all that it has seen.
    fn next_time_ms(&self) -> u64 {
        let entries = self.entries.values().flatten();
        let stamps = entries.flat_map(|entry| history(entry).chain(entry.revision));
        let latest = stamps.map(|stamp| stamp.time_ms).max().unwrap_or(0);
        latest.saturating_add(1).max(self.unix_time_ms)
    }

    /// The latest of the loads of `name` that no entry replaces.
    fn standing(&self, name: &str) -> Option<&CatalogEntry> {
        let loads = self.entries.get(name)?.iter().filter(|entry| entry.model.is_some());
        loads.max_by_key(|entry| entry.loaded_at_ms)
    }

    /// What `name` means, or last meant.
    pub fn source(&self, name: &str) -> Option<&ModelSource> {
        match self.get(name) {
            Some(model) => model.source.as_ref(),
            None => self.entries.get(name)?.iter().rev().find_map(|entry| entry.former.as_ref()),
        }
    }

    /// What is wanted under `name`.
    pub fn get(&self, name: &str) -> Option<&WantedModel> {
        self.standing(name)?.model.as_ref()
    }

    /// The wanted models, in the order in which they were loaded.
    pub fn wanted(&self) -> impl Iterator<Item = (&str, &WantedModel)> {
        let mut loads: Vec<_> =
            self.entries.keys().filter_map(|name| self.standing(name)).collect();
        loads.sort_by_key(|entry| entry.loaded_at_ms);
        loads.into_iter().filter_map(|entry| Some((entry.name.as_str(), entry.model.as_ref()?)))
    }

    /// The latest model that was loaded as the default.
    pub fn default_name(&self) -> Option<&str> {
        let is_default = |it: &WantedModel| Some(it.options.as_ref()?.manners.as_ref()?.is_default);
        self.wanted().filter(|(_, model)| is_default(model) == Some(true)).last().map(|it| it.0)
    }

    /// The whole catalog, to gossip or to store.
    pub fn to_message(&self) -> peer::Catalog {
        peer::Catalog { entries: self.entries.values().flatten().cloned().collect() }
    }

    /// Equal on two nodes when neither has anything to learn from the other. It covers only what
    /// merging looks at, so releases that know different fields of a model still agree.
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

fn order(stamp: EntryVersion) -> (u64, Option<NodeId>) {
    (stamp.time_ms, stamp.author)
}

/// Each author's latest write that an entry stats for, its own included.
fn history(entry: &CatalogEntry) -> impl Iterator<Item = EntryVersion> {
    entry
        .seen
        .iter()
        .copied()
        .chain([EntryVersion { time_ms: entry.time_ms, author: entry.author }])
}

fn replaces(newer: &CatalogEntry, older: &CatalogEntry) -> bool {
    history(newer).any(|stamp| stamp.author == older.author && stamp.time_ms >= older.time_ms)
}
