//! From a hub name to files on disk. The hub is asked only for what its cache here lacks.

use std::{
    fs,
    ops::Range,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use covey_convert::{shard_names, small_files};
use covey_formats::{FormatError, Header, MAX_HEADER_BYTES, PartName};
use covey_proto::peer::HubModel;

use super::{
    HubConfig, Report, WeightsError,
    choice::{Choice, Listing, choose},
    hub_cache::{RepoCache, discard},
    hub_client::{HubClient, PIECE_BYTES},
    lock::{Lock, bytes_so_far},
    progress,
    source::{is_commit, is_repo_name},
};

/// The first read of a remote GGUF file's header. Each further one is four times as long.
const FIRST_READ_BYTES: u64 = if cfg!(test) { 1 << 10 } else { 4 << 20 };

/// A checkpoint in the cache is of use only with one of these.
const TOKENIZERS: [&str; 3] = ["tokenizer.json", "tokenizer.model", "tiktoken.model"];

/// Is told of each file before it is written.
pub(super) type Ledger<'a> = &'a (dyn Fn(&Path) -> Result<(), WeightsError> + Sync);

/// One model in one commit of a repository.
pub(super) struct Snapshot {
    pub commit: String,
    pub choice: Choice,
    cache: RepoCache,
    /// The hub, and the commit's files. `None` if the cache has all that the model needs.
    remote: Option<(HubClient, Listing)>,
}

impl Snapshot {
    pub async fn find(
        config: &HubConfig,
        HubModel { repo, revision }: &HubModel,
        quant: &str,
    ) -> Result<Self, WeightsError> {
        if !is_repo_name(repo) || !(revision.is_empty() || is_commit(revision)) {
            let message = format!("{repo:?} is not a hub name; write owner/repo[:quant]");
            return Err(WeightsError::Invalid(message));
        }
        let cache = RepoCache::new(&config.cache_dir, repo);
        let pinned = Some(revision.clone()).filter(|revision| !revision.is_empty());
        if let Some(commit) = pinned.clone().or_else(|| cache.main())
            && let Some(choice) = cached_choice(&cache, &commit, repo, quant)
        {
            return Ok(Self { commit, choice, cache, remote: None });
        }
        let client = HubClient::new(config, repo)?;
        let commit = match &pinned {
            Some(commit) => commit.clone(),
            None => client.main().await?,
        };
        let files = client.listing(&commit).await?;
        let choice = choose(repo, &files, quant)?;
        // A node that was given the commit also finds it by name later, with no network.
        if pinned.is_none() || cache.main().is_none() {
            cache.set_main(&commit)?;
        }
        Ok(Self { commit, choice, cache, remote: Some((client, files)) })
    }

    pub fn folder(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    /// Fetches all of a checkpoint but its shards.
    pub async fn fetch_small(&self, ledger: Ledger<'_>) -> Result<(), WeightsError> {
        let (Some((_, files)), Choice::Checkpoint) = (&self.remote, &self.choice) else {
            return Ok(());
        };
        let names: Vec<_> = small_files().filter(|name| files.contains_key(*name)).collect();
        for name in names {
            self.download(name, ledger, &|_| {}).await?;
        }
        Ok(())
    }

    /// Fetches the GGUF file, or the shards of a checkpoint whose small files are here.
    pub async fn fetch_weights(
        &self,
        ledger: Ledger<'_>,
        report: &Report,
    ) -> Result<(), WeightsError> {
        let Some((_, files)) = &self.remote else { return Ok(()) };
        let names = self.weight_files()?;
        let size = |name: &String| files.get(name).copied().unwrap_or_default();
        let (mut before, total) = (0, names.iter().map(size).fold(0, u64::saturating_add));
        for name in &names {
            let moved = |done| report(progress("downloading", before + done, total));
            self.download(name, ledger, &moved).await?;
            before += size(name);
        }
        Ok(())
    }

    /// What [`fetch_weights`](Self::fetch_weights) would download.
    pub fn missing_bytes(&self) -> Result<u64, WeightsError> {
        let Some((_, files)) = &self.remote else { return Ok(0) };
        let missing = |name: String| {
            let (size, stored) = (*files.get(&name)?, |path| fs::metadata(path).map(|it| it.len()));
            let partial = || stored(self.cache.partial(&self.commit, &name));
            Some(size.saturating_sub(
                stored(self.folder().join(&name)).or_else(|_| partial()).unwrap_or(0),
            ))
        };
        Ok(self.weight_files()?.into_iter().filter_map(missing).fold(0, u64::saturating_add))
    }

    fn weight_files(&self) -> Result<Vec<String>, WeightsError> {
        Ok(match &self.choice {
            Choice::Checkpoint => shard_names(&self.folder())?,
            Choice::Gguf(name) => PartName::all(name),
        })
    }

    /// Some bytes of one part of a GGUF file that is not in the cache.
    pub async fn read(&self, part: &str, bytes: Range<u64>) -> Result<Bytes, WeightsError> {
        let (client, _) = self.remote.as_ref().ok_or_else(changed)?;
        client.exactly(&self.commit, part, bytes).await
    }

    /// The header of a GGUF file that is not in the cache, from its first bytes; and for each tensor,
    /// the part that has it and where it starts there.
    pub async fn gguf_header(&self) -> Result<(Header, Vec<(String, u64)>), WeightsError> {
        let (Some((client, files)), Choice::Gguf(name)) = (&self.remote, &self.choice) else {
            return Err(changed());
        };
        let (mut parts, mut places) = (Vec::new(), Vec::new());
        for name in PartName::all(name) {
            let size = files.get(&name).copied().unwrap_or_default();
            let part = self.part_header(client, &name, size).await?;
            let start = part.data_offset();
            places.extend(part.tensors.iter().map(|tensor| (name.clone(), start + tensor.offset)));
            parts.push(part);
            Header::check_parts(parts.iter()).map_err(|error| error.in_file(name))?;
        }
        Ok((Header::join(parts).map_err(|error| error.in_file(name))?, places))
    }

    /// Whether every file of the model is in the cache.
    pub fn is_cached(&self) -> bool {
        self.remote.is_none()
    }

    async fn part_header(
        &self,
        client: &HubClient,
        name: &str,
        size: u64,
    ) -> Result<Header, WeightsError> {
        let (most, mut bytes) = (size.min(MAX_HEADER_BYTES), Vec::new());
        loop {
            let have = bytes.len() as u64;
            match Header::parse(&bytes) {
                Err(FormatError::Truncated { .. }) if have < most => {
                    let end = (4 * have).max(FIRST_READ_BYTES).min(most);
                    bytes = client.start_of(&self.commit, name, end).await?;
                }
                Ok(header) if header.file_bytes() > size => {
                    let cut = FormatError::Truncated { have: size, need: header.file_bytes() };
                    return Err(cut.in_file(name).into());
                }
                parsed => return Ok(parsed.map_err(|error| error.in_file(name))?),
            }
        }
    }

    async fn download(
        &self,
        name: &str,
        ledger: Ledger<'_>,
        moved: &(dyn Fn(u64) + Sync),
    ) -> Result<(), WeightsError> {
        let Some((client, files)) = &self.remote else { return Ok(()) };
        let Some(&size) = files.get(name) else {
            return Err(WeightsError::Invalid(format!(
                "the checkpoint's index names {name}, which its repository lacks; use another copy \
                 of the model"
            )));
        };
        let path = self.folder().join(name);
        let stored = || fs::metadata(&path).ok().map(|found| found.len());
        if stored() == Some(size) {
            return Ok(());
        }
        let waiting = || moved(bytes_so_far(&self.cache.blobs(), "incomplete"));
        let _lock = Lock::take(&self.cache.lock(name), waiting).await?;
        match stored() {
            Some(bytes) if bytes == size => return Ok(()),
            Some(_) => discard(&path).map_err(WeightsError::at(&path))?,
            None => {}
        }
        ledger(&path)?;
        if size <= PIECE_BYTES {
            client.download(&self.commit, name, moved).await?;
        } else {
            let partial = self.cache.partial(&self.commit, name);
            ledger(&partial)?;
            for folder in [&partial, &path].into_iter().filter_map(|file| file.parent()) {
                fs::create_dir_all(folder).map_err(WeightsError::at(folder))?;
            }
            client.resume(&self.commit, name, size, &partial, moved).await?;
            fs::rename(&partial, &path).map_err(WeightsError::at(&path))?;
        }
        if stored() != Some(size) {
            discard(&path).map_err(WeightsError::at(&path))?;
            return Err(client.unavailable(format!("{name} is not of its listed size")));
        }
        Ok(())
    }
}

fn changed() -> WeightsError {
    WeightsError::Unavailable("the hub cache has changed; try again".into())
}

/// Whether every file of a pinned model is in the cache. This asks the hub nothing.
pub(super) fn is_cached(
    config: &HubConfig,
    HubModel { repo, revision }: &HubModel,
    quant: &str,
) -> bool {
    let cache = || RepoCache::new(&config.cache_dir, repo);
    is_repo_name(repo)
        && is_commit(revision)
        && cached_choice(&cache(), revision, repo, quant).is_some()
}

/// What the name means, if every file of that is in the cache.
fn cached_choice(cache: &RepoCache, commit: &str, repo: &str, quant: &str) -> Option<Choice> {
    let files = cache.listing(commit);
    let choice = choose(repo, &files, quant).ok()?;
    if choice == Choice::Checkpoint {
        let shards = shard_names(&cache.snapshot(commit)).ok()?;
        let is_whole = shards.iter().all(|name| files.contains_key(name))
            && TOKENIZERS.iter().any(|name| files.contains_key(*name));
        return is_whole.then_some(choice);
    }
    Some(choice)
}
