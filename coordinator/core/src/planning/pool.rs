//! The context and the KV pool that the flags allow.

use std::collections::BTreeMap;

use covey_proto::{DeviceId, Failure, PAGE_TOKENS, peer::LoadOptions};

use super::invalid;

const MAX_DEFAULT_CONTEXT: u32 = 65_536;

/// A default context is not lowered below this: the model does not fit instead.
const MIN_DEFAULT_CONTEXT: u32 = 512;

/// A default context is worth a slower plan up to this length, and no further.
const NEEDED_DEFAULT_CONTEXT: u32 = 4096;

/// The context that was chosen when a model was loaded. It binds every later plan, since running
/// streams count on it and rope factors depend on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StoredContext {
    /// This plan chooses it.
    #[default]
    None,
    /// The pool must hold a sequence of this length.
    Whole(u32),
    /// The same context, over as much of that pool as fits. `--context` and `--kv-tokens` still bind.
    Partial(u32),
}

/// What a plan's pool takes, and how far it could be lowered.
#[derive(Clone, Debug)]
pub struct PoolCost {
    /// Its size.
    pub pages: u32,
    /// The fewest pages that the model serves with.
    pub min_pages: u32,
    /// The memory that each page takes on each device.
    pub page_bytes: BTreeMap<DeviceId, u64>,
}

impl PoolCost {
    /// The pages that it keeps when it is asked to keep at most `max_pages`.
    pub fn pages_within(&self, max_pages: u32) -> u32 {
        self.pages.min(max_pages.max(self.min_pages))
    }

    /// The memory that it then frees, on the devices where that is any.
    pub fn bytes_beyond(&self, max_pages: u32) -> BTreeMap<DeviceId, u64> {
        let pages = u64::from(self.pages - self.pages_within(max_pages));
        let freed = |(&device, bytes): (&DeviceId, &u64)| (device, bytes.saturating_mul(pages));
        self.page_bytes.iter().map(freed).filter(|&(_, bytes)| bytes > 0).collect()
    }
}

/// The sizes that the pool may have, in pages.
pub(super) struct Pool {
    /// No plan after a loss has less.
    pub floor: u32,
    /// This plan has no less.
    pub least: u32,
    /// Up to here, size matters more than speed.
    pub needed: u32,
    /// No plan has more.
    pub wanted: u32,
    /// The context, given enough pages.
    full_context: u32,
    stored_context: Option<u32>,
    trained_context: u32,
}

impl Pool {
    pub fn new(
        options: &LoadOptions,
        stored: StoredContext,
        trained_context: u32,
    ) -> Result<Self, Failure> {
        let default_context = trained_context.min(MAX_DEFAULT_CONTEXT);
        let (full_context, tokens) = match (options.context, options.kv_tokens) {
            (Some(0), _) => return Err(invalid("--context must be at least 1")),
            (_, Some(0)) => return Err(invalid("--kv-tokens must be at least 1")),
            (Some(context), Some(tokens)) if tokens < context => {
                return Err(invalid(format!(
                    "--kv-tokens {tokens} cannot hold one sequence of --context {context}; \
                     raise the first or lower the second"
                )));
            }
            (context, Some(tokens)) => {
                (context.unwrap_or(default_context.min(tokens)), [tokens; 4])
            }
            (Some(context), None) => {
                (context, [context, context, context, context.saturating_mul(2)])
            }
            (None, None) => (default_context, default_sizes(default_context, stored)),
        };
        let [floor, least, needed, wanted] = tokens.map(|tokens| tokens.div_ceil(PAGE_TOKENS));
        let stored_context = match stored {
            StoredContext::None => None,
            StoredContext::Whole(context) | StoredContext::Partial(context) => Some(context),
        };
        Ok(Self { floor, least, needed, wanted, full_context, stored_context, trained_context })
    }

    /// The model's context, with a pool of `pages`.
    pub fn context(&self, pages: u32) -> u32 {
        self.stored_context.unwrap_or(self.full_context.min(pages.saturating_mul(PAGE_TOKENS)))
    }

    /// What a user should know about a pool of `pages`. If it was `held_back`, a slower plan could
    /// have had more.
    pub fn notes(&self, pages: u32, held_back: bool) -> Vec<String> {
        let context = self.context(pages);
        let tokens = pages.saturating_mul(PAGE_TOKENS);
        let cause = |flag| match held_back {
            true => format!("to fit the fastest nodes; a larger {flag} takes a slower plan"),
            false => "to fit in memory".to_owned(),
        };
        let full = self.full_context;
        let mut notes = Vec::new();
        if tokens < context {
            notes.push(format!(
                "memory is short: until more is there, only requests of up to {tokens} tokens are \
                 served"
            ));
        } else if context < full && self.stored_context.is_some() {
            notes.push(format!(
                "the context was lowered from {full} to {context} tokens when the model was \
                 loaded; load it again to choose anew"
            ));
        } else if context < full {
            let cause = cause("--context");
            notes.push(format!("the context is lowered from {full} to {context} tokens {cause}"));
        } else if pages < self.wanted {
            let cause = cause("--kv-tokens");
            notes.push(format!(
                "the KV pool is lowered from twice the context to {tokens} tokens {cause}"
            ));
        }
        if context > self.trained_context {
            notes.push(format!(
                "the model was trained on {} tokens, and may answer badly beyond them",
                self.trained_context
            ));
        }
        notes
    }
}

/// The floor, least, needed and wanted tokens of a pool that no flag sizes.
fn default_sizes(default_context: u32, stored: StoredContext) -> [u32; 4] {
    let floor = default_context.min(MIN_DEFAULT_CONTEXT);
    match stored {
        StoredContext::None => {
            [floor, floor, default_context.min(NEEDED_DEFAULT_CONTEXT), 2 * default_context]
        }
        StoredContext::Whole(context) => {
            let context = context.max(floor);
            [floor, context, context, context.saturating_mul(2)]
        }
        StoredContext::Partial(context) => [floor, floor, context.max(floor), context.max(floor)],
    }
}
