//! The models that users want loaded: the cluster's only shared state.
//!
//! Every node holds a copy. Copies merge entry by entry, the greater (Lamport time, author)
//! winning, and an unloaded name keeps a tombstone so that an old copy cannot bring it back.

use std::collections::BTreeMap;

use bytes::Bytes;
use covey_actors::is_named;
use covey_proto::{
    NodeId,
    peer::{self, CatalogEntry, ModelSource, WantedModel},
};
use prost::Message;

/// One node's copy of the catalog.
#[derive(Debug, Default)]
pub struct Catalog {
    entries: BTreeMap<String, CatalogEntry>,
}

impl Catalog {
    /// Takes each of `other`'s entries that is newer than ours.
    pub fn merge(&mut self, other: peer::Catalog) {
        let version = |entry: &CatalogEntry| (entry.lamport_time, entry.author);
        for entry in other.entries {
            if self.entries.get(&entry.name).is_none_or(|ours| version(ours) < version(&entry)) {
                self.entries.insert(entry.name.clone(), entry);
            }
        }
    }

    /// Sets what `name` means from now on; `None` unloads it.
    pub fn put(&mut self, name: &str, model: Option<WantedModel>, author: NodeId) {
        let former = self.source(name).filter(|_| model.is_none()).cloned();
        self.write(name, CatalogEntry { model, former, ..CatalogEntry::default() }, author);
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

    fn write(&mut self, name: &str, entry: CatalogEntry, author: NodeId) {
        let latest = self.entries.values().map(|entry| entry.lamport_time).max().unwrap_or(0);
        let (name, lamport_time) = (name.to_owned(), latest.saturating_add(1));
        self.entries.insert(
            name.clone(),
            CatalogEntry { name, lamport_time, author: Some(author), ..entry },
        );
    }

    /// What `name` means, or last meant.
    pub fn source(&self, name: &str) -> Option<&ModelSource> {
        let entry = self.entries.get(name)?;
        entry.model.as_ref().map_or(entry.former.as_ref(), |model| model.source.as_ref())
    }

    /// What is wanted under `name`.
    pub fn get(&self, name: &str) -> Option<&WantedModel> {
        self.entries.get(name)?.model.as_ref()
    }

    /// The wanted models, in the order in which they were loaded.
    pub fn wanted(&self) -> impl Iterator<Item = (&str, &WantedModel)> {
        let mut entries: Vec<_> = self.entries.values().collect();
        entries.sort_by_key(|entry| entry.lamport_time);
        entries.into_iter().filter_map(|entry| Some((entry.name.as_str(), entry.model.as_ref()?)))
    }

    /// The latest model that was loaded as the default.
    pub fn default_name(&self) -> Option<&str> {
        let is_default = |it: &WantedModel| Some(it.options.as_ref()?.manners.as_ref()?.is_default);
        self.wanted().filter(|(_, model)| is_default(model) == Some(true)).last().map(|it| it.0)
    }

    /// The whole catalog, to gossip or to store.
    pub fn to_message(&self) -> peer::Catalog {
        peer::Catalog { entries: self.entries.values().cloned().collect() }
    }

    /// Equal on two nodes when neither has anything to learn from the other. It covers versions
    /// only, so releases that know different fields of an entry still agree.
    pub fn digest(&self) -> Bytes {
        let mut hasher = blake3::Hasher::new();
        for CatalogEntry { name, lamport_time, author, .. } in self.entries.values() {
            let (name, lamport_time, author) = (name.clone(), *lamport_time, *author);
            let version = CatalogEntry { name, lamport_time, author, ..CatalogEntry::default() };
            hasher.update(&version.encode_length_delimited_to_vec());
        }
        Bytes::copy_from_slice(hasher.finalize().as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    fn id(n: usize) -> NodeId {
        NodeId::from_key([n as u8; 32])
    }

    fn model(mark: u8) -> WantedModel {
        WantedModel { header_digest: vec![mark].into(), ..Default::default() }
    }

    #[test]
    fn an_old_copy_does_not_bring_back_an_unloaded_model() {
        let mut catalog = Catalog::default();
        catalog.put("m", Some(model(1)), id(9));
        let old = catalog.to_message();
        catalog.put("m", None, id(1));
        catalog.merge(old);
        assert_eq!(catalog.wanted().count(), 0);
    }

    #[test]
    fn copies_converge_whatever_the_order_of_writes_and_merges() {
        for seed in 0..50 {
            let mut rng = StdRng::seed_from_u64(seed);
            let mut copies: [Catalog; 3] = Default::default();
            for mark in 0..30 {
                let (at, from) = (rng.random_range(0..3), rng.random_range(0..3));
                let name = ["a", "b"][rng.random_range(0..2)];
                copies[at].put(name, rng.random_bool(0.7).then(|| model(mark)), id(at));
                let message = copies[from].to_message();
                copies[rng.random_range(0..3)].merge(message);
            }
            let messages = copies.each_ref().map(Catalog::to_message);
            for (at, copy) in copies.iter_mut().enumerate() {
                (0..3).for_each(|step| copy.merge(messages[(at + step) % 3].clone()));
            }
            for copy in &copies[1..] {
                assert_eq!(copy.to_message(), copies[0].to_message(), "seed {seed}");
                assert_eq!(copy.digest(), copies[0].digest(), "seed {seed}");
            }
        }
    }
}
