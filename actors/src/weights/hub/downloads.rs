//! Downloads whole files into the hub's cache. Other programs share that cache, so a file gets its
//! name there only once it has the hash that the hub lists, and a file that is found there is
//! verified before it is used.

use std::{
    fs::{self, File},
    io::Write,
    path::Path,
    time::Duration,
};

use covey_convert::small_files;
use covey_proto::peer::ModelSource;
use tokio::time::timeout;

use super::{Remote, Snapshot};
use crate::weights::{
    ProgressFn, WeightsError,
    cache::DiskCache,
    checksums::{Algorithm::Sha256, Checksums},
    choice::Choice,
    files,
    hub_cache::{blob_hash, discard},
    hub_client::WholeFile,
    lock::{Lock, bytes_so_far},
    progress,
};

/// A cached file whose hash is unknown is used as it is if the hub takes longer than this to give
/// the hash.
const MAX_HASH_WAIT: Duration = Duration::from_secs(5);

/// The context of a download.
#[derive(Clone, Copy)]
pub(in crate::weights) struct Downloader<'a> {
    pub cache: &'a DiskCache,
    /// The model that the files are listed under.
    pub source: &'a ModelSource,
    pub report: ProgressFn<'a>,
}

impl Snapshot {
    /// Verifies the cached weights. Files that differ from the hub's then count as absent.
    pub async fn verify(
        &mut self,
        checksums: &Checksums,
        report: ProgressFn<'_>,
    ) -> Result<(), WeightsError> {
        let was_cached = self.is_cached();
        let mut may_ask = was_cached;
        for name in self.weight_files()? {
            let path = self.folder().join(&name);
            if !path.is_file() {
                continue;
            }
            let found = checksums.of(&path, Sha256, report).await?;
            let known = checksums.expected(&path, Sha256).or_else(|| blob_hash(&path));
            if known.as_ref() != Some(&found) && std::mem::take(&mut may_ask) {
                let connect = Remote::connect(&self.config, &self.repo, &self.commit, report);
                self.remote = timeout(MAX_HASH_WAIT, connect).await.ok().and_then(Result::ok);
            }
            let listed = self.remote.as_ref().and_then(|remote| remote.tree.sha256s.get(&name));
            if listed.or(known.as_ref()).is_none_or(|expected| *expected == found) {
                checksums.expect(&path, Sha256, found);
            } else if self.remote.is_some() {
                tracing::warn!("{} is not the file that the hub has", path.display());
                self.damaged.insert(name);
            } else {
                return Err(WeightsError::Unavailable(format!(
                    "{} has changed since it was downloaded, and the hub does not answer; check the \
                     network and try again",
                    path.display()
                )));
            }
        }
        if was_cached && self.damaged.is_empty() {
            self.remote = None;
        }
        Ok(())
    }

    /// Fetches all of a checkpoint except its weight files.
    pub async fn fetch_small(&self, downloader: Downloader<'_>) -> Result<(), WeightsError> {
        let (Some(remote), Choice::Checkpoint) = (&self.remote, &self.choice) else {
            return Ok(());
        };
        let names: Vec<_> =
            small_files().filter(|name| remote.tree.sizes.contains_key(*name)).collect();
        for name in names {
            self.download(remote, name, downloader, &|_| {}).await?;
        }
        Ok(())
    }

    /// Fetches the GGUF file, or the shards of a checkpoint whose small files are here.
    pub async fn fetch_weights(&self, downloader: Downloader<'_>) -> Result<(), WeightsError> {
        let Some(remote) = &self.remote else { return Ok(()) };
        let names = self.weight_files()?;
        let size = |name: &String| remote.tree.sizes.get(name).copied().unwrap_or_default();
        let total = names.iter().map(size).fold(0, u64::saturating_add);
        let mut before = 0;
        for name in &names {
            let on_bytes =
                |done| (downloader.report)(progress("downloading", before + done, total));
            self.download(remote, name, downloader, &on_bytes).await?;
            before += size(name);
        }
        Ok(())
    }

    /// How many bytes [`fetch_weights`](Self::fetch_weights) would download.
    pub fn missing_bytes(&self) -> Result<u64, WeightsError> {
        let Some(remote) = &self.remote else { return Ok(0) };
        let missing = |name: String| {
            let whole = self.folder().join(&name);
            let is_there = whole.exists() && !self.damaged.contains(&name);
            let stored = if is_there { whole } else { self.cache.partial(&self.commit, &name) };
            Some(remote.tree.sizes.get(&name)?.saturating_sub(files::size(&stored)))
        };
        Ok(self.weight_files()?.into_iter().filter_map(missing).fold(0, u64::saturating_add))
    }

    async fn download(
        &self,
        remote: &Remote,
        name: &str,
        downloader: Downloader<'_>,
        on_bytes: &(dyn Fn(u64) + Sync),
    ) -> Result<(), WeightsError> {
        let Downloader { cache, source, report } = downloader;
        let checksums = &cache.checksums;
        let Some(&size) = remote.tree.sizes.get(name) else {
            return Err(WeightsError::Invalid(format!(
                "the checkpoint's index names {name}, which its repository lacks; use another copy \
                 of the model"
            )));
        };
        let path = self.folder().join(name);
        let has_size = || fs::metadata(&path).is_ok_and(|found| found.len() == size);
        if has_size() && !self.damaged.contains(name) {
            return Ok(());
        }
        let waiting = || on_bytes(bytes_so_far(&self.cache.blobs(), "incomplete"));
        let _lock = Lock::take(&self.cache.lock(name), waiting).await?;
        let listed = remote.tree.sha256s.get(name).cloned();
        // Another process may have downloaded it meanwhile.
        if has_size() {
            let found = checksums.of(&path, Sha256, report).await?;
            if listed.clone().or_else(|| checksums.expected(&path, Sha256)) == Some(found) {
                return Ok(());
            }
        }
        let partial = self.cache.partial(&self.commit, name);
        for file in [&path, &partial] {
            cache.record_download(source, file)?;
            let folder = file.parent().unwrap_or(file);
            fs::create_dir_all(folder).map_err(WeightsError::at(folder))?;
        }
        let hash = loop {
            let is_resumed = files::size(&partial) > 0;
            let tagged = self.resume(remote, name, &partial, on_bytes, report).await?;
            let found = checksums.of(&partial, Sha256, report).await?;
            checksums.forget(&partial);
            let expected = listed.clone().or(tagged);
            if files::size(&partial) == size && expected.is_none_or(|hash| hash == found) {
                break found;
            }
            fs::remove_file(&partial).map_err(WeightsError::at(&partial))?;
            // If the download was resumed, the fault may lie in what the earlier one left.
            if !is_resumed {
                let cause = format!("the bytes of {name} do not have the SHA-256 that it lists");
                return Err(remote.client.unavailable(cause));
            }
        };
        if path.exists() {
            discard(&path).map_err(WeightsError::at(&path))?;
        }
        fs::rename(&partial, &path).map_err(WeightsError::at(&path))?;
        checksums.expect(&path, Sha256, hash);
        Ok(())
    }

    /// Appends the rest of a file to `partial`. Returns the SHA-256 that came with the bytes, if
    /// any.
    async fn resume(
        &self,
        remote: &Remote,
        name: &str,
        partial: &Path,
        on_bytes: &(dyn Fn(u64) + Sync),
        report: ProgressFn<'_>,
    ) -> Result<Option<String>, WeightsError> {
        let store_error = |error| {
            WeightsError::Unavailable(format!(
                "cannot store {} in the hub cache: {error}; make room, or set HF_HUB_CACHE",
                self.repo
            ))
        };
        let mut file =
            File::options().create(true).append(true).open(partial).map_err(store_error)?;
        let mut done = files::size(partial);
        let size = remote.tree.sizes.get(name).copied().unwrap_or_default();
        let mut body = remote.client.read(&self.commit, name, done..size, WholeFile::Skip);
        while let Some(bytes) = body.next(report).await? {
            file.write_all(&bytes).map_err(store_error)?;
            done += bytes.len() as u64;
            on_bytes(done);
        }
        file.sync_all().map_err(store_error)?;
        Ok(body.sha256)
    }
}
