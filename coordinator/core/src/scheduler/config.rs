//! What a scheduler needs to know of a plan and its model.

use bytes::Bytes;
use covey_cache::{CacheLayout, PAGE_TOKENS, PrefixKey};
use covey_proto::Epoch;

use super::speculation::DraftConfig;

/// What a scheduler needs to know of a plan and its model.
#[derive(Clone, Debug)]
pub struct SchedulerConfig {
    /// Each step carries this epoch, and results of other epochs are dropped.
    pub epoch: Epoch,
    /// The length of the pipeline.
    pub stages: usize,
    /// How many of its stages are tensor groups. Each counts as one stage, but has room for a second
    /// chunk of prefill.
    pub groups: usize,
    /// How many steps a stage works on at once.
    pub concurrent_steps: usize,
    /// If experts are held apart from their layers, every step that has the tokens for it has this
    /// many rows. An expert is then read or called once a step, however many rows chose it.
    pub full_rows: Option<usize>,
    /// The length of the longest sequence, prompt and output together.
    pub context: u32,
    /// The cache groups, planned for `parallel` sequences. While the cluster is short of memory, the
    /// full group holds less than the context.
    pub cache: CacheLayout,
    /// The most sequences that run at once.
    pub parallel: u32,
    /// Token ids are below this number.
    pub vocabulary_size: u32,
    /// Whether sequences reuse the KV of a prefix that was already computed.
    pub prefix_cache: bool,
    /// How tokens are drafted.
    pub drafts: DraftConfig,
    /// This digest is equal under two plans that give a request the same tokens.
    pub settings_digest: Bytes,
    /// The chain of content keys starts from this one.
    pub key_root: PrefixKey,
}

impl SchedulerConfig {
    /// Takes what depends on where another plan puts the layers. What the running requests were accepted
    /// under stays, and so do the drafters that they use.
    pub(super) fn take_placement(&mut self, other: Self) {
        self.epoch = other.epoch;
        self.stages = other.stages;
        self.groups = other.groups;
        self.concurrent_steps = other.concurrent_steps;
        self.full_rows = other.full_rows;
        self.cache = other.cache;
        self.parallel = other.parallel;
        self.key_root = other.key_root;
    }

    /// The tokens that the full group holds.
    pub(super) fn pool_tokens(&self) -> usize {
        self.cache.kv_pages() as usize * PAGE_TOKENS
    }

    /// How many steps it takes to keep every stage busy.
    pub(super) fn pipeline_depth(&self) -> usize {
        self.stages * self.concurrent_steps
    }
}
