//! Resolves a hub name to files on disk. The hub is asked only for what its local cache lacks.
//!
//! - `downloads`: whole files, and their hashes.

mod downloads;

use std::{collections::BTreeSet, ops::Range, path::PathBuf};

use covey_convert::{SINGLE_SHARD, shard_names, table_end};
use covey_formats::{FormatError, Header, MAX_HEADER_BYTES, PartName};
use covey_proto::peer::HubModel;

pub(super) use self::downloads::Downloader;
use super::{
    HubConfig, ProgressFn, WeightsError,
    choice::{Choice, choose},
    files,
    hub_cache::RepoCache,
    hub_client::{Body, HubClient, Tree, WholeFile},
    names::{is_commit, is_repo_name, is_revision},
};

/// A cached checkpoint is usable only if it has one of these files.
const TOKENIZERS: [&str; 3] = ["tokenizer.json", "tokenizer.model", "tiktoken.model"];

/// One model in one commit of a repository.
pub(super) struct Snapshot {
    pub commit: String,
    pub choice: Choice,
    config: HubConfig,
    repo: String,
    cache: RepoCache,
    /// This is `None` if the cache has all that the model needs.
    remote: Option<Remote>,
    /// The cached files whose bytes differ from the hub's.
    damaged: BTreeSet<String>,
}

/// A client of the hub, and the hub's list of a commit's files.
struct Remote {
    client: HubClient,
    tree: Tree,
}

/// Where a tensor begins among the files of a repository.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Position {
    pub part: String,
    pub offset: u64,
}

/// The header of a GGUF file on the hub, and the position of each of its tensors.
pub(super) struct Layout {
    pub header: Header,
    pub positions: Vec<Position>,
}

impl Remote {
    async fn connect(
        config: &HubConfig,
        repo: &str,
        commit: &str,
        report: ProgressFn<'_>,
    ) -> Result<Self, WeightsError> {
        let client = HubClient::new(config, repo)?;
        Ok(Self { tree: client.tree(commit, report).await?, client })
    }
}

impl Snapshot {
    pub async fn find(
        config: &HubConfig,
        HubModel { repo, revision }: &HubModel,
        quant: &str,
        report: ProgressFn<'_>,
    ) -> Result<Self, WeightsError> {
        if !is_repo_name(repo) || !(revision.is_empty() || is_revision(revision)) {
            let message = format!("{repo:?} is not a hub name; write owner/repo[:quant]");
            return Err(WeightsError::Invalid(message));
        }
        let cache = RepoCache::new(&config.cache_dir, repo);
        let snapshot = |commit, choice, remote| Self {
            commit,
            choice,
            config: config.clone(),
            repo: repo.clone(),
            cache: cache.clone(),
            remote,
            damaged: BTreeSet::new(),
        };
        let pinned = Some(revision.clone()).filter(|revision| is_commit(revision));
        let known_commit = if revision.is_empty() { cache.main() } else { pinned.clone() };
        if let Some(commit) = known_commit
            && let Some(choice) = cached_choice(&cache, &commit, repo, quant)
        {
            return Ok(snapshot(commit, choice, None));
        }
        let client = HubClient::new(config, repo)?;
        let commit = match &pinned {
            Some(commit) => commit.clone(),
            None => client.commit(revision, report).await?,
        };
        let tree = client.tree(&commit, report).await?;
        let choice = choose(repo, &tree.sizes, quant)?;
        // A node that was given the commit also finds it by name later, with no network.
        if revision.is_empty() || (pinned.is_some() && cache.main().is_none()) {
            cache.set_main(&commit)?;
        }
        Ok(snapshot(commit, choice, Some(Remote { client, tree })))
    }

    pub fn folder(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    /// Whether every file of the model is in the cache.
    pub fn is_cached(&self) -> bool {
        self.remote.is_none()
    }

    /// Connects to the hub, even if the cache has every file.
    pub async fn connect(&mut self, report: ProgressFn<'_>) -> Result<(), WeightsError> {
        if self.remote.is_none() {
            let remote = Remote::connect(&self.config, &self.repo, &self.commit, report).await?;
            self.remote = Some(remote);
        }
        Ok(())
    }

    /// Reads a byte range of one part of a GGUF file from the hub.
    pub fn read(&self, part: &str, bytes: Range<u64>) -> Result<Body<'_>, WeightsError> {
        let remote = self.remote.as_ref().ok_or_else(changed)?;
        Ok(remote.client.read(&self.commit, part, bytes, WholeFile::Refuse))
    }

    /// Reads a GGUF file's header from the hub.
    pub async fn layout(&self, report: ProgressFn<'_>) -> Result<Layout, WeightsError> {
        let (Some(remote), Choice::Gguf(name)) = (&self.remote, &self.choice) else {
            return Err(changed());
        };
        let mut parts = Vec::new();
        let mut positions = Vec::new();
        for name in PartName::all(name) {
            let part = self.part_header(remote, &name, report).await?;
            let start = part.data_offset();
            for tensor in &part.tensors {
                positions.push(Position { part: name.clone(), offset: start + tensor.offset });
            }
            parts.push(part);
            Header::check_parts(parts.iter()).map_err(|error| error.in_file(name))?;
        }
        Ok(Layout { header: Header::join(parts).map_err(|error| error.in_file(name))?, positions })
    }

    /// Whether the hub has a checkpoint's weights in one file, which the cache lacks.
    pub fn lacks_single_shard(&self) -> bool {
        let listed = self.remote.as_ref().and_then(|remote| remote.tree.sizes.get(SINGLE_SHARD));
        listed.is_some_and(|&size| files::size(&self.folder().join(SINGLE_SHARD)) != size)
    }

    /// Reads that single file from the hub, as far as the end of its table of tensors.
    pub async fn single_shard_start(
        &self,
        report: ProgressFn<'_>,
    ) -> Result<Vec<u8>, WeightsError> {
        let Remote { client, tree } = self.remote.as_ref().ok_or_else(changed)?;
        let size = tree.sizes.get(SINGLE_SHARD).copied().unwrap_or_default();
        let mut bytes = Vec::new();
        // The first read gives the table's length.
        for _ in 0..2 {
            let end = table_end(&bytes).unwrap_or(size_of::<u64>() as u64).min(size);
            let rest = bytes.len() as u64..end;
            let mut body = client.read(&self.commit, SINGLE_SHARD, rest, WholeFile::Skip);
            while let Some(more) = body.next(report).await? {
                bytes.extend_from_slice(&more);
            }
        }
        Ok(bytes)
    }

    fn weight_files(&self) -> Result<Vec<String>, WeightsError> {
        Ok(match &self.choice {
            Choice::Checkpoint if self.lacks_single_shard() => vec![SINGLE_SHARD.to_owned()],
            Choice::Checkpoint => shard_names(&self.folder())?,
            Choice::Gguf(name) => PartName::all(name),
        })
    }

    async fn part_header(
        &self,
        Remote { client, tree }: &Remote,
        name: &str,
        report: ProgressFn<'_>,
    ) -> Result<Header, WeightsError> {
        let size = tree.sizes.get(name).copied().unwrap_or_default();
        let max_bytes = size.min(MAX_HEADER_BYTES);
        let mut bytes = Vec::new();
        loop {
            let have = bytes.len() as u64;
            match Header::parse(&bytes) {
                Err(FormatError::Truncated { .. }) if have < max_bytes => {
                    let end =
                        (4 * have).max(self.config.read_sizes.first_header_bytes).min(max_bytes);
                    let mut body = client.read(&self.commit, name, have..end, WholeFile::Skip);
                    while let Some(more) = body.next(report).await? {
                        bytes.extend_from_slice(&more);
                    }
                }
                Ok(header) if header.file_bytes() > size => {
                    let cut = FormatError::Truncated { have: size, need: header.file_bytes() };
                    return Err(cut.in_file(name).into());
                }
                parsed => return Ok(parsed.map_err(|error| error.in_file(name))?),
            }
        }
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

/// The files that a name means, if all of them are in the cache.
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
