//! The term, the catalog and the known nodes on disk: one protobuf `StoredState`, replaced atomically.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use covey_proto::peer::StoredState;
use prost::Message;
use tempfile::NamedTempFile;

const FILE_NAME: &str = "catalog.pb";
const FORMAT_VERSION: u32 = 1;

/// The stored catalog cannot be used. It is left as it was.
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

/// What the node stored in its last run, or the empty state.
pub fn load(data_dir: &Path) -> Result<StoredState, StoreError> {
    let path = data_dir.join(FILE_NAME);
    let bytes = match fs::read(&path) {
        Ok(bytes) => bytes,
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(StoredState::default()),
        Err(cause) => return Err(StoreError::Unreadable { path, cause }),
    };
    match StoredState::decode(bytes.as_slice()) {
        Ok(StoredState { format_version: found, .. }) if found > FORMAT_VERSION => {
            Err(StoreError::Newer { path, found })
        }
        Ok(state @ StoredState { format_version: FORMAT_VERSION, catalog: Some(_), .. }) => {
            Ok(state)
        }
        _ => Err(StoreError::Damaged { path }),
    }
}

/// Replaces the stored state. A crash or a full disk leaves the old one whole.
pub fn save(data_dir: &Path, state: StoredState) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(data_dir)?;
    file.write_all(&StoredState { format_version: FORMAT_VERSION, ..state }.encode_to_vec())?;
    file.as_file().sync_all()?;
    file.persist(data_dir.join(FILE_NAME))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use covey_proto::peer::{Catalog, CatalogEntry};

    use super::*;

    /// Term 7, and a tombstone for "m" at time 3.
    const VERSION_1: &[u8] = b"\x08\x01\x10\x07\x1a\x07\x0a\x05\x0a\x01m\x10\x03";

    #[test]
    fn version_1_is_written_and_read() {
        let folder = tempfile::tempdir().unwrap();
        let entry = CatalogEntry { name: "m".into(), lamport_time: 3, ..Default::default() };
        let catalog = Some(Catalog { entries: vec![entry] });
        let state = StoredState { format_version: 1, term: 7, catalog, nodes: Vec::new() };
        save(folder.path(), state.clone()).unwrap();
        assert_eq!(fs::read(folder.path().join(FILE_NAME)).unwrap(), VERSION_1);
        assert_eq!(load(folder.path()).unwrap(), state);
    }

    #[test]
    fn a_truncated_or_newer_file_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(FILE_NAME);
        for length in 0..VERSION_1.len() {
            fs::write(&path, &VERSION_1[..length]).unwrap();
            assert!(matches!(load(folder.path()), Err(StoreError::Damaged { .. })), "{length}");
        }
        fs::write(&path, b"\x08\x02").unwrap();
        assert!(matches!(load(folder.path()), Err(StoreError::Newer { found: 2, .. })));
    }
}
