//! The cluster secret, and the values that derive from it.

use std::{fmt, path::Path, str::FromStr};

use aws_lc_rs::hmac;
use data_encoding::{HEXLOWER, HEXLOWER_PERMISSIVE};
use quinn::Side;
use subtle::ConstantTimeEq;

use super::stored::{DataFile, FileError};

const FILE: DataFile = DataFile {
    name: "secret",
    version: 1,
    remedy: "delete it and join again with an invite from another node",
};

/// The history of rotations. Each adds two lines, for the old secret and the new: that secret's
/// cluster id, and the id that the cluster had at first.
const LINEAGE: DataFile = DataFile {
    name: "lineage",
    version: 1,
    remedy: "delete it, and this node will take the list of loaded models from its peers",
};

/// The shared key that makes a node a member of a cluster. It has no `Display`, and `Debug` hides
/// it.
#[derive(Clone, Eq)]
pub struct Secret(pub(super) [u8; 32]);

/// Why a text is not a secret. The text is never quoted, because it may be most of one.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum ParseSecretError {
    #[error(
        "a cluster secret is 64 hex digits, and this has {0} characters; \
         `openssl rand -hex 32` makes one"
    )]
    Length(usize),
    #[error("a cluster secret is 64 hex digits, and character {0} is not one of 0-9 and a-f")]
    Digit(usize),
}

impl Secret {
    /// Generates the secret of a new cluster.
    pub fn generate() -> Self {
        Self(rand::random())
    }

    /// The secret stored in `data_dir`, if there is one.
    pub fn load(data_dir: &Path) -> Result<Option<Self>, FileError> {
        FILE.read(data_dir, |body| body.parse().ok())
    }

    /// Stores the secret in `data_dir`, in place of any other.
    pub fn store(&self, data_dir: &Path) -> Result<(), FileError> {
        FILE.replace(data_dir, &HEXLOWER.encode(&self.0))
    }

    /// Deletes the secret stored in `data_dir`, if it is this one.
    pub fn forget(&self, data_dir: &Path) -> Result<(), FileError> {
        if Self::load(data_dir)?.as_ref() == Some(self) { FILE.remove(data_dir) } else { Ok(()) }
    }

    /// Stores the secret in place of `old`, as a secret of the same cluster.
    pub(crate) fn store_rotated(&self, old: &Self, data_dir: &Path) -> Result<(), FileError> {
        // The old lines stay, for a node that stops before the secret is stored, and to recognise
        // old invites.
        let first = old.first_cluster_id(data_dir)?;
        // An attempt that is repeated adds no lines.
        if self.first_cluster_id(data_dir)? != first {
            let earlier = LINEAGE.read(data_dir, |body| Some(body.trim_end().to_owned()))?;
            let earlier = earlier.unwrap_or_default();
            LINEAGE.replace(
                data_dir,
                format!("{earlier}\n{} {first}\n{} {first}", old.cluster_id(), self.cluster_id())
                    .trim_start(),
            )?;
        }
        self.store(data_dir)
    }

    /// The id under which this node keeps the cluster's files. A rotation does not change it.
    pub fn first_cluster_id(&self, data_dir: &Path) -> Result<String, FileError> {
        let own = self.cluster_id();
        let find = |body: &str| {
            let first =
                body.lines().find_map(|line| line.strip_prefix(&own)).map_or(&*own, str::trim);
            (first.len() == own.len() && HEXLOWER.decode(first.as_bytes()).is_ok())
                .then(|| first.to_owned())
        };
        Ok(LINEAGE.read(data_dir, find)?.unwrap_or(own))
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self)
    }

    pub(crate) fn to_bytes(&self) -> bytes::Bytes {
        self.0.to_vec().into()
    }

    /// The bearer token of the admin service. It does not reveal the secret.
    pub fn admin_token(&self) -> String {
        HEXLOWER.encode(self.derive("covey admin token", &[]).as_ref())
    }

    /// A short name for the cluster, which is safe to show.
    pub fn cluster_id(&self) -> String {
        HEXLOWER.encode(&self.derive("covey cluster id", &[]).as_ref()[..8])
    }

    /// Proves the secret on the one TLS session that `exporter` comes from. The side is part of
    /// the proof, so that it cannot be echoed back to its sender.
    pub(crate) fn proof(&self, side: Side, exporter: &[u8]) -> hmac::Tag {
        match side {
            Side::Client => self.derive("covey dialler proof", exporter),
            Side::Server => self.derive("covey listener proof", exporter),
        }
    }

    /// Checks another node's [`proof`](Self::proof), in constant time.
    pub(crate) fn accepts(&self, side: Side, exporter: &[u8], proof: &[u8]) -> bool {
        self.proof(side, exporter).as_ref().ct_eq(proof).into()
    }

    fn derive(&self, purpose: &str, input: &[u8]) -> hmac::Tag {
        let key = hmac::Key::new(hmac::HMAC_SHA256, &self.0);
        hmac::sign(&key, &[purpose.as_bytes(), &[0], input].concat())
    }
}

impl FromStr for Secret {
    type Err = ParseSecretError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        if let Some(index) = text.chars().position(|c| !c.is_ascii_hexdigit()) {
            return Err(ParseSecretError::Digit(index + 1));
        }
        let bytes = HEXLOWER_PERMISSIVE.decode(text.as_bytes()).ok();
        let bytes = bytes.and_then(|bytes| bytes.try_into().ok());
        bytes.map(Self).ok_or(ParseSecretError::Length(text.len()))
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Secret(of cluster {})", self.cluster_id())
    }
}
