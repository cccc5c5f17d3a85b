//! The contexts and the sizes of KV pool that a request's constraints allow.

use covey_cache::PAGE_TOKENS;

use crate::{
    cost::NEEDED_DEFAULT_CONTEXT,
    plan::{KvNote, PoolLimit},
    request::Request,
};

const MAX_DEFAULT_CONTEXT: u32 = 65_536;

/// A default context is not lowered below this. The model is refused instead.
const MIN_DEFAULT_CONTEXT: u32 = 512;

/// Returns how many pages hold this many tokens.
pub fn pages_for(tokens: u32) -> u32 {
    tokens.div_ceil(PAGE_TOKENS as u32)
}

/// Returns how many tokens this many pages hold.
pub fn tokens_in(pages: u32) -> u32 {
    pages.saturating_mul(PAGE_TOKENS as u32)
}

/// The sizes that a KV pool may have, in pages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PoolRange {
    /// The model cannot serve with less, even after the loss of a node.
    pub floor: u32,
    /// The search gives it no less.
    pub min: u32,
    /// Up to this size, room matters more than speed.
    pub needed: u32,
    /// The search gives it no more.
    pub max: u32,
    /// The context that the model gets if the pool holds that, and none is stored.
    full_context: u32,
    stored_context: Option<u32>,
    trained_context: u32,
}

impl PoolRange {
    /// Returns the range of the pools that hold the stored context, if there is one.
    pub fn new(request: &Request) -> Self {
        let trained_context = request.model.trained_context;
        let constraints = &request.constraints;
        let stored_context = constraints.stored_context;
        let default_context = trained_context.min(MAX_DEFAULT_CONTEXT);
        let exactly = |tokens: u32, full_context: u32| {
            let pages = pages_for(tokens).max(1);
            Self {
                floor: pages,
                min: pages,
                needed: pages,
                max: pages,
                full_context,
                stored_context,
                trained_context,
            }
        };
        let up_to_twice = |context: u32, full_context: u32| Self {
            max: pages_for(context.saturating_mul(2)).max(1),
            ..exactly(context, full_context)
        };
        match (constraints.context, constraints.kv_tokens) {
            (context, Some(tokens)) => {
                exactly(tokens, context.unwrap_or(default_context.min(tokens)))
            }
            (Some(context), None) => up_to_twice(context, context),
            (None, None) => {
                let min_context = default_context.min(MIN_DEFAULT_CONTEXT);
                let floor = pages_for(min_context);
                match stored_context {
                    Some(context) => {
                        Self { floor, ..up_to_twice(context.max(min_context), default_context) }
                    }
                    None => Self {
                        floor,
                        min: floor,
                        needed: pages_for(default_context.min(NEEDED_DEFAULT_CONTEXT)),
                        ..up_to_twice(default_context, default_context)
                    },
                }
            }
        }
    }

    /// Returns the range of the pools that hold less than the stored context, if any are allowed.
    pub fn short_of_context(self) -> Option<Self> {
        (self.floor < self.min).then_some(Self { min: self.floor, max: self.needed, ..self })
    }

    /// Returns the range that has only a pool of this size.
    pub fn fixed_at(self, pages: u32) -> Self {
        Self { min: pages, max: pages, ..self }
    }

    /// Returns the model's context, with a pool of `pages`.
    pub fn context(&self, pages: u32) -> u32 {
        self.stored_context.unwrap_or(self.full_context.min(tokens_in(pages)))
    }

    /// Says whether a pool of `pages` holds less than the model's context.
    pub fn is_short(&self, pages: u32) -> bool {
        tokens_in(pages) < self.context(pages)
    }

    /// Returns the pages that one sequence of the longest allowed context takes.
    pub fn whole_context_pages(&self) -> u32 {
        pages_for(self.context(u32::MAX))
    }

    /// Returns what a user should know about a pool of `pages`, which `limit` kept from being larger.
    pub fn notes(&self, pages: u32, limit: PoolLimit) -> Vec<KvNote> {
        let context = self.context(pages);
        let kv_tokens = tokens_in(pages);
        let from = self.full_context;
        let mut notes = Vec::new();
        if self.is_short(pages) {
            notes.push(KvNote::ShortOfContext { kv_tokens });
        } else if context < from && self.stored_context.is_some() {
            notes.push(KvNote::ContextWasLowered { from });
        } else if context < from {
            notes.push(KvNote::ContextLowered { from, limit });
        } else if pages < self.max {
            notes.push(KvNote::PoolLowered { kv_tokens, limit });
        }
        if context > self.trained_context {
            notes.push(KvNote::BeyondTraining { trained_context: self.trained_context });
        }
        notes
    }
}
