//! Stores the term, the catalog, the known nodes and whether the node is paused. They are one
//! protobuf `StoredState`, which is replaced atomically.

mod draft_entries;

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use covey_proto::peer::{EntryVersion, StoredState};
use prost::Message;
use tempfile::NamedTempFile;

const FILE_NAME: &str = "catalog.pb";
const FORMAT_VERSION: u32 = 2;

/// Why the stored state cannot be used. The file is left as it was.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum StoreError {
    #[error("cannot read {path}: {cause}; check its permissions, or choose another --data-dir")]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error(
        "{path} has format version {found}, and this Covey reads up to version {FORMAT_VERSION}; \
         upgrade Covey, or choose another --data-dir"
    )]
    Newer { path: PathBuf, found: u32 },
    #[error(
        "{path} is damaged; delete it, and this node will take the list of loaded models from its \
         peers"
    )]
    Damaged { path: PathBuf },
}

/// Reads what the node stored in its last run, or returns the empty state.
pub fn load(data_dir: &Path) -> Result<StoredState, StoreError> {
    let path = data_dir.join(FILE_NAME);
    let bytes = match fs::read(&path) {
        Ok(bytes) => bytes,
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(StoredState::default()),
        Err(cause) => return Err(StoreError::Unreadable { path, cause }),
    };
    let mut state = match StoredState::decode(bytes.as_slice()) {
        Ok(StoredState { format_version: found, .. }) if found > FORMAT_VERSION => {
            Err(StoreError::Newer { path, found })
        }
        Ok(state @ StoredState { format_version: FORMAT_VERSION, catalog: Some(_), .. }) => {
            Ok(state)
        }
        Ok(state @ StoredState { format_version: 1, catalog: Some(_), .. }) => {
            Ok(migrate_version_1(state))
        }
        _ => Err(StoreError::Damaged { path }),
    }?;
    if let Some(catalog) = &mut state.catalog {
        draft_entries::fold_into_models(catalog);
    }
    Ok(state)
}

/// Upgrades a state of format version 1, in which the greater (time, author) replaced any other
/// entry for a name. The entries keep that order among themselves: they all become one author's,
/// and the real author moves to `revision`, where it still breaks ties.
fn migrate_version_1(mut state: StoredState) -> StoredState {
    for entry in state.catalog.iter_mut().flat_map(|catalog| &mut catalog.entries) {
        entry.loaded_at_ms = entry.time_ms;
        entry.revision = Some(EntryVersion { time_ms: 0, author: entry.author.take() });
    }
    StoredState { format_version: FORMAT_VERSION, ..state }
}

/// Replaces the stored state. A crash or a full disk leaves the old one whole.
pub fn save(data_dir: &Path, state: StoredState) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(data_dir)?;
    file.write_all(&StoredState { format_version: FORMAT_VERSION, ..state }.encode_to_vec())?;
    file.as_file().sync_all()?;
    file.persist(data_dir.join(FILE_NAME))?;
    Ok(())
}

/// The models that the node's catalog had in its last run.
pub fn stored_models(data_dir: &Path) -> Result<Vec<covey_proto::peer::WantedModel>, StoreError> {
    let entries = load(data_dir)?.catalog.unwrap_or_default().entries;
    let models = entries.iter().filter_map(|entry| entry.model.as_ref());
    Ok(models.flat_map(|model| model.with_draft()).cloned().collect())
}

/// Says why [`save`] failed, in words that follow a node's name. The text is the same from one
/// attempt to the next, unlike the error's own, which names the temporary file.
pub fn explain(data_dir: &Path, error: &io::Error) -> String {
    let folder = data_dir.display();
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            format!("cannot store its state, since the disk of {folder} is full (no space left)")
        }
        kind => format!("cannot store its state in {folder} ({kind})"),
    }
}

#[cfg(test)]
mod tests {
    use covey_proto::{
        NodeId,
        peer::{self, CatalogEntry, WantedModel},
    };

    use super::*;
    use crate::catalog::Catalog;

    /// Term 7, and a tombstone for "m" at time 3.
    const VERSION_1: &[u8] = b"\x08\x01\x10\x07\x1a\x07\x0a\x05\x0a\x01m\x10\x03";

    fn node(number: u8) -> NodeId {
        NodeId::from_key([number; 32])
    }

    fn model(mark: u8) -> WantedModel {
        WantedModel { header_digest: vec![mark].into(), ..WantedModel::default() }
    }

    fn open(bytes: &[u8]) -> Result<StoredState, StoreError> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(FILE_NAME), bytes).unwrap();
        load(folder.path())
    }

    /// The catalog of a version 1 file that has one entry, for "m".
    fn migrated(time_ms: u64, author: u8, model: Option<WantedModel>) -> peer::Catalog {
        let author = Some(node(author));
        let entry = CatalogEntry { name: "m".into(), time_ms, author, model, ..Default::default() };
        let catalog = Some(peer::Catalog { entries: vec![entry] });
        let state = StoredState { format_version: 1, catalog, ..StoredState::default() };
        open(&state.encode_to_vec()).unwrap().catalog.unwrap()
    }

    #[test]
    fn version_1_opens_whole_and_is_written_back_as_version_2() {
        let state = open(VERSION_1).unwrap();
        let entry = &state.catalog.as_ref().unwrap().entries[0];
        assert_eq!((state.term, entry.name.as_str(), entry.time_ms), (7, "m", 3));

        let folder = tempfile::tempdir().unwrap();
        save(folder.path(), state.clone()).unwrap();
        assert!(fs::read(folder.path().join(FILE_NAME)).unwrap().starts_with(b"\x08\x02"));
        assert_eq!(load(folder.path()).unwrap(), state);
    }

    #[test]
    fn copies_of_version_1_merge_as_they_did_before_the_upgrade() {
        for (loser, winner, expected) in [
            (migrated(1, 9, Some(model(1))), migrated(2, 1, None), None),
            (migrated(2, 9, None), migrated(3, 1, Some(model(2))), Some(model(2))),
            (migrated(2, 1, Some(model(1))), migrated(2, 9, Some(model(2))), Some(model(2))),
        ] {
            for order in [[&loser, &winner], [&winner, &loser]] {
                let mut catalog = Catalog::default();
                order.into_iter().for_each(|copy| catalog.merge(copy.clone()));
                assert_eq!(catalog.get("m"), expected.as_ref());
            }
        }
    }

    #[test]
    fn an_unload_after_the_upgrade_deletes_a_model_of_version_1_for_good() {
        let old = migrated(5, 9, Some(model(1)));
        let mut catalog = Catalog::default();
        catalog.merge(old.clone());
        assert_eq!((catalog.get("m"), catalog.context("m")), (Some(&model(1)), None));
        catalog.put("m", None, node(1));
        catalog.merge(old);
        assert_eq!(catalog.get("m"), None);
    }

    #[test]
    fn a_truncated_or_newer_file_is_refused() {
        for length in 0..VERSION_1.len() {
            let outcome = open(&VERSION_1[..length]);
            assert!(matches!(outcome, Err(StoreError::Damaged { .. })), "{length}");
        }
        assert!(matches!(open(b"\x08\x03"), Err(StoreError::Newer { found: 3, .. })));
    }
}
