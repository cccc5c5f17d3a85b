//! The data folder, and the cluster that the node belongs to.

use std::{
    fs::{self, File, TryLockError},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use covey_actors::Secret;
use covey_proto::peer::WantedModel;

use crate::settings::Settings;

/// A data folder that is locked against other nodes. The lock ends with the process, however that
/// ends.
pub struct DataDir {
    folder: PathBuf,
    _lock: File,
}

/// The cluster that a starting node will be in.
pub struct Cluster {
    pub secret: Secret,
    /// Whether the secret was just generated, so that no other node has it.
    pub is_new: bool,
    must_store: bool,
}

impl DataDir {
    pub fn lock(folder: &Path) -> Result<Self> {
        let unusable = || format!("cannot use {} as the --data-dir", folder.display());
        fs::create_dir_all(folder).with_context(unusable)?;
        let lock = File::create(folder.join("lock")).with_context(unusable)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { folder: folder.into(), _lock: lock }),
            Err(TryLockError::WouldBlock) => bail!(
                "another node is running from {}; stop it, or give this one its own --data-dir",
                folder.display()
            ),
            Err(TryLockError::Error(error)) => Err(error).with_context(unusable),
        }
    }

    /// Chooses among the invite's secret, `COVEY_SECRET` and the stored one. This changes nothing
    /// on disk, so a node that then fails to start keeps its cluster.
    pub fn choose_cluster(
        &self,
        mut invited: Option<Secret>,
        given: Option<Secret>,
        replace: bool,
    ) -> Result<Cluster> {
        ensure!(
            invited.is_none() || given.is_none() || invited == given,
            "the invite and COVEY_SECRET are for different clusters; give only one"
        );
        let stored = if replace { None } else { Secret::load(&self.folder)? };
        if let Some((old, stored)) = invited.as_ref().zip(stored.as_ref()).filter(|(a, b)| a != b)
            && old.first_cluster_id(&self.folder)? == stored.first_cluster_id(&self.folder)?
        {
            tracing::warn!(
                "the invite is from before the secret was changed; using the new secret"
            );
            invited = None;
        }
        if let Some((invited, stored)) = invited.as_ref().zip(stored.as_ref()) {
            ensure!(
                invited == stored,
                "this node belongs to cluster {}, and the invite is for {}; add --replace to move it",
                stored.cluster_id(),
                invited.cluster_id()
            );
        }
        let must_store = stored.is_none();
        let known = invited.or(given).or(stored);
        Ok(Cluster {
            is_new: known.is_none(),
            secret: known.unwrap_or_else(Secret::generate),
            must_store,
        })
    }

    /// The folder of this cluster's catalog. Each cluster has its own, so that a node that moves
    /// takes no models with it.
    pub fn catalog_dir(&self, cluster: &Cluster) -> Result<PathBuf> {
        let folder = catalog_dir(&self.folder, &cluster.secret)?;
        fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        Ok(folder)
    }

    /// Stores the cluster as the one that the next start joins.
    pub fn store_cluster(&self, cluster: &Cluster) -> Result<()> {
        if cluster.must_store {
            cluster.secret.store(&self.folder)?;
        }
        Ok(())
    }
}

/// The models that the catalog of this machine's node had when it last ran.
pub fn stored_models(settings: &Settings) -> Result<Vec<WantedModel>> {
    let Some(secret) = settings.cluster_secret()? else { return Ok(Vec::new()) };
    Ok(covey_core::stored_models(&catalog_dir(&settings.data_dir, &secret)?)?)
}

fn catalog_dir(data_dir: &Path, secret: &Secret) -> Result<PathBuf> {
    Ok(data_dir.join("clusters").join(secret.first_cluster_id(data_dir)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_invite_with_replace_changes_the_stored_cluster() {
        let folder = tempfile::tempdir().unwrap();
        let data_dir = DataDir::lock(folder.path()).unwrap();
        let join = |invited, given, replace| {
            let cluster = data_dir.choose_cluster(invited, given, replace)?;
            data_dir.store_cluster(&cluster).map(|()| (cluster.secret, cluster.is_new))
        };
        let (founded, is_new) = join(None, None, false).unwrap();
        assert!(is_new);

        let other = Secret::generate();
        let refusal = join(Some(other.clone()), None, false).unwrap_err();
        assert!(refusal.to_string().contains("--replace"));
        assert_eq!(join(None, Some(other.clone()), false).unwrap().0, other);
        assert_eq!(join(None, None, false).unwrap(), (founded, false));

        join(Some(other.clone()), None, true).unwrap();
        assert_eq!(join(None, None, false).unwrap(), (other, false));
    }

    #[test]
    fn two_nodes_cannot_share_a_folder() {
        let folder = tempfile::tempdir().unwrap();
        let _first = DataDir::lock(folder.path()).unwrap();
        assert!(DataDir::lock(folder.path()).err().unwrap().to_string().contains("--data-dir"));
    }
}
