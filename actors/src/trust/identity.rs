//! The ed25519 key that names a node on both planes.

use std::{fmt, path::Path};

use covey_proto::NodeId;
use data_encoding::{HEXLOWER, HEXLOWER_PERMISSIVE};
use libp2p::identity::{Keypair, ed25519};

use super::stored::{DataFile, FileError};

const FILE: DataFile = DataFile {
    name: "identity",
    version: 1,
    remedy: "restore it from a backup, or delete it to give this node a new identity",
};

/// A node's key pair. `Debug` shows only the public half.
#[derive(Clone)]
pub struct Identity(ed25519::Keypair);

impl Identity {
    /// A new identity, stored nowhere.
    pub fn generate() -> Self {
        Self(ed25519::Keypair::generate())
    }

    /// The identity in `data_dir`, if there is one.
    pub fn load(data_dir: &Path) -> Result<Option<Self>, FileError> {
        FILE.read(data_dir, Self::parse)
    }

    /// The identity in `data_dir`, made and stored first if there is none.
    pub fn load_or_create(data_dir: &Path) -> Result<Self, FileError> {
        if let Some(identity) = Self::load(data_dir)? {
            return Ok(identity);
        }
        let fresh = Self::generate();
        FILE.create(data_dir, &HEXLOWER.encode(fresh.seed().as_ref()))?;
        // Another process may have stored its own in between.
        Ok(Self::load(data_dir)?.unwrap_or(fresh))
    }

    /// The public key.
    pub fn id(&self) -> NodeId {
        NodeId::from_key(self.0.public().to_bytes())
    }

    pub(crate) fn keypair(&self) -> Keypair {
        self.0.clone().into()
    }

    pub(super) fn seed(&self) -> ed25519::SecretKey {
        self.0.secret()
    }

    fn parse(body: &str) -> Option<Self> {
        let seed = HEXLOWER_PERMISSIVE.decode(body.as_bytes()).ok()?;
        Some(Self(ed25519::SecretKey::try_from_bytes(seed).ok()?.into()))
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Identity({})", self.id())
    }
}
