//! The cost function. Every preference of the planner is a term in this file.
//!
//! A [`Cost`] has two parts, and the first decides unless it is equal:
//!
//! 1. The plan's [`Shortcomings`]: the things that no speed makes up for, worst first.
//! 2. A time for one typical request, in microseconds:
//!
//! ```text
//! time = (predicted time + weights to load + a margin for each device and tensor group)
//!        × a smaller KV pool × no MTP head × a new cut × lost KV × drafting beside the model
//! ```
//!
//! The first line depends only on the stages and is a sum over them, so the searches minimise it
//! directly ([`Problem::cost`]). The factors compare whole candidates, which differ in more than
//! their stages ([`cheapest`]).

use std::ops::Range;

use crate::{
    cluster::Awaited,
    problem::{Drafts, Link, Problem, Stage},
    timing::TimeModel,
};

/// The lengths of a typical request.
#[derive(Clone, Copy)]
pub struct RequestTokens {
    pub prompt: u32,
    pub output: u32,
}

/// Plans are compared on one turn of a chat.
pub const CHAT_TURN: RequestTokens = RequestTokens { prompt: 256, output: 512 };

/// A pipeline that the user asks for cannot speed up a lone stream's decoding, but it can speed up
/// a long prompt, so it is cut for that.
pub const LONG_PROMPT: RequestTokens = RequestTokens { prompt: 2048, output: 256 };

/// A small draft model of the same family is taken to do this well. The gain of copying from the
/// prompt depends on the text alone, and an MTP head's has not been measured, so neither changes
/// the predicted time.
pub const ASSUMED_DRAFTS: Drafts = Drafts { acceptance: 0.65, rows: 3 };

/// A link that has not been measured is taken to be poor Wi-Fi, so that plans avoid it.
pub const UNMEASURED_LINK: Link = Link { round_trip_us: 20_000.0, bytes_per_second: 2e6 };

/// Each stage, rank and expert worker must win this share of the best conceivable time. A smaller
/// gain is within the error of the measurements, and is not worth one more machine that can fail.
const STAGE_MARGIN: f64 = 0.05;

/// A tensor group pays this many margins beside those of its ranks, because its time is derived from
/// theirs, and is less sure than one that was measured. Two ranks must thus promise a seventh more speed
/// than one device.
pub const GROUP_MARGINS: usize = 2;

/// Ranks get equal shares unless one is this many times as fast as another. Two measurements of one
/// machine can differ by nearly as much, and a share that is too large slows every token down.
pub const NOTABLE_SPEED_RATIO: f64 = 1.2;

/// The planner chooses no rank that other programs interrupt for more than this share of the time.
/// Each interruption stops the whole group, which no share can make up for.
pub const MAX_INTERRUPTED_SHARE: f64 = 0.2;

/// Weights that a device does not hold yet are taken to load at this rate.
const LOAD_BYTES_PER_US: f64 = 200.0;

/// The time of a load is spread over this many requests of each stream.
const REQUESTS_PER_LOAD: f64 = 20.0;

/// Fetching a byte from another node takes this many times as long as loading it.
const FETCH_FACTOR: f64 = 4.0;

/// A default context is worth any loss of speed up to this length, and only [`SMALLER_POOL`] beyond.
pub const NEEDED_DEFAULT_CONTEXT: u32 = 4096;

/// The factor for a KV pool that is smaller than a rival's. More room is pleasant, but a default
/// must not draw in a node that slows the model down.
const SMALLER_POOL: f64 = 1.03;

/// An MTP head is worth a tenth of the speed and a tenth of the KV pool: a plan with the head must
/// keep this share of both.
const MTP_HEAD_SHARE: f64 = 0.9;

/// The factor for replacing the running stages with as many others. Links are measured anew all the
/// time, and their noise must not move a model and empty its cache.
const NEW_CUT: f64 = 1.1;

/// The factor for dropping the KV that a rival would take over. Streams then stall while their
/// tokens are computed again, whereas a slow plan is replaced as soon as the model is idle.
const LOST_KV: f64 = 1.5;

/// A migration may stall the streams for this much longer than computing their KV again would,
/// because it also keeps the prefix cache.
const PREFIX_CACHE_WORTH_US: f64 = 500_000.0;

/// The factor for a draft model on the node of its model's first stage. Elsewhere it can draft
/// while that stage verifies, which is worth 15% of its own speed.
const DRAFTS_BESIDE_MODEL: f64 = 1.0 / 0.85;

/// While lost nodes may still come back with their weights, a plan may download this much. A
/// cluster that is starting has no stream to rescue, so it downloads nothing.
const SMALL_DOWNLOAD_BYTES: u64 = 512 << 20;

/// What plans are ranked by. Less is better, and the fields are compared in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct Cost {
    pub shortcomings: Shortcomings,
    pub time_us: f64,
}

/// What a plan fails to give. The fields are compared in order, so each outweighs all later ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shortcomings {
    /// The KV pool does not hold the stored context, so some requests cannot be served.
    pub short_context: bool,
    /// The plan downloads weights that an awaited node may bring sooner.
    pub premature_download: bool,
    /// The plan gives new work to a node that keeps dropping out, and so is likely to break again.
    pub flaky_node: bool,
    /// The plan does not follow the user's optional cut.
    pub ignored_cut: bool,
    /// How many pages the KV pool lacks of the size up to which room matters more than speed.
    pub missing_pages: u32,
    /// The plan gives expert workers their speed at the cost of the pool that it would have with the
    /// experts in their layers. Only a device whose pool takes its memory at once is worth that.
    pub pool_traded_for_workers: bool,
    /// Taking over the KV would stall the streams for longer than it is worth.
    pub slow_migration: bool,
    /// How many layers are on other devices, where some device is forced.
    pub unforced_layers: usize,
}

/// What a plan that holds experts apart pays for beside its stages.
#[derive(Clone, Copy)]
pub struct ExpertCost {
    /// How many devices compute experts and run no stage.
    pub workers: usize,
    /// The size of the experts that all devices load into memory.
    pub cached_bytes: f64,
}

impl Problem {
    /// Returns the cost of a pipeline, among others for the same problem.
    pub fn cost(&self, stages: &[Stage]) -> Cost {
        self.cost_with_experts(
            stages,
            ExpertCost { workers: 0, cached_bytes: 0.0 },
            self.margin_us(),
        )
    }

    /// Returns the cost of a pipeline whose times include its expert groups. The margin is that of
    /// the problem without them, so that the two kinds of plan can be compared.
    pub fn cost_with_experts(&self, stages: &[Stage], experts: ExpertCost, margin_us: f64) -> Cost {
        let mut unforced_layers = 0;
        let mut time_us = self.request_us(stages)
            + margin_us * experts.workers as f64
            + self.loading_us(experts.cached_bytes);
        for Stage { device, layers } in stages {
            if self.is_passed_over(*device) {
                unforced_layers += layers.len();
            }
            time_us += margin_us * self.margins(*device) + self.moving_us(*device, layers.clone());
        }
        Cost { shortcomings: Shortcomings { unforced_layers, ..Shortcomings::default() }, time_us }
    }

    /// Says whether another device is forced and this one is not.
    pub fn is_passed_over(&self, device: usize) -> bool {
        !self.devices[device].is_forced && self.devices.iter().any(|other| other.is_forced)
    }

    /// Returns how many margins a stage on a device pays.
    pub fn margins(&self, device: usize) -> f64 {
        match self.devices[device].ranks.len() {
            0 => 1.0,
            ranks => (ranks + GROUP_MARGINS) as f64,
        }
    }

    /// Returns what each stage, rank and expert worker costs for being there.
    pub fn margin_us(&self) -> f64 {
        let alone = TimeModel::new(self, 1);
        let times = self.all_devices().map(|device| alone.stage(device, self.all_layers()));
        let fastest_us = times.map(|time| time.total_us()).fold(f64::INFINITY, f64::min);
        let side_by_side = f64::from(self.workload.streams).min(self.devices.len() as f64);
        STAGE_MARGIN * fastest_us / side_by_side
    }

    /// Returns one request's share of the time to load some weights.
    pub fn loading_us(&self, bytes: f64) -> f64 {
        bytes / LOAD_BYTES_PER_US / (REQUESTS_PER_LOAD * f64::from(self.workload.streams))
    }

    /// Returns one request's share of the time to fetch and load those of `layers` that a device
    /// does not hold yet.
    pub fn moving_us(&self, device: usize, layers: Range<usize>) -> f64 {
        let mut new_bytes = self.weight_bytes(device, layers.clone());
        for held in self.previous.iter().filter(|stage| stage.device == device) {
            let kept = held.layers.start.max(layers.start)..held.layers.end.min(layers.end);
            if !kept.is_empty() {
                new_bytes = new_bytes.saturating_sub(self.weight_bytes(device, kept));
            }
        }
        let missing = self.devices[device].missing_bytes.get(layers).unwrap_or_default();
        let fetched_bytes: f64 = missing.iter().map(|&bytes| bytes as f64).sum();
        self.loading_us(new_bytes as f64 + FETCH_FACTOR * fetched_bytes)
    }
}

/// All that the cost function needs to know of one candidate.
#[derive(Clone, Copy, Debug, Default)]
pub struct Facts {
    /// The cost of its stages and expert workers alone.
    pub stages_cost: Cost,
    pub stage_count: usize,
    /// Whether its stages are those that the devices already hold.
    pub keeps_cut: bool,
    pub kv_pages: u32,
    /// The size of pool up to which room matters more than speed.
    pub needed_pages: u32,
    pub has_short_context: bool,
    pub has_mtp_head: bool,
    pub holds_experts_apart: bool,
    /// Whether any of its stages is on a device whose pool takes all of its memory at once.
    pub preallocates_pool: bool,
    pub uses_flaky_node: bool,
    pub ignores_cut: bool,
    /// What its nodes download. It is 0 until their weights have been planned.
    pub download_bytes: u64,
    pub awaited: Awaited,
    /// What taking over the running KV costs, if the candidate does that.
    pub migration: Option<MigrationTimes>,
    /// Whether it is a draft model's, and uses the node of its model's first stage.
    pub drafts_beside_model: bool,
}

/// How long the streams would stall under each way of getting their KV onto a new plan.
#[derive(Clone, Copy, Debug)]
pub struct MigrationTimes {
    pub copy_us: f64,
    pub recompute_us: f64,
}

/// Says whether a plan should rather wait for the awaited nodes than download this much.
pub fn is_premature(download_bytes: u64, awaited: Awaited) -> bool {
    match awaited {
        Awaited::None => false,
        Awaited::Lost => download_bytes > SMALL_DOWNLOAD_BYTES,
        Awaited::Starting => download_bytes > 0,
    }
}

/// Returns the index of the first of the cheapest candidates, or 0 if there is none.
pub fn cheapest(candidates: &[Facts]) -> usize {
    let costs: Vec<_> = candidates.iter().map(|facts| cost(facts, candidates)).collect();
    let mut best = 0;
    for (index, cost) in costs.iter().enumerate() {
        if *cost < costs[best] {
            best = index;
        }
    }
    best
}

/// Scores one of some candidates. A candidate pays for what it lacks only if a rival offers that.
fn cost(own: &Facts, rivals: &[Facts]) -> Cost {
    let mut time_us = own.stages_cost.time_us;
    let mut kv_pages = own.kv_pages;

    let headless = rivals.iter().filter(|rival| !rival.has_mtp_head);
    if let Some(headless_pages) = headless.map(|rival| rival.kv_pages).max()
        && own.has_mtp_head
        && f64::from(kv_pages) >= MTP_HEAD_SHARE * f64::from(headless_pages)
    {
        time_us *= MTP_HEAD_SHARE;
        kv_pages = kv_pages.max(headless_pages);
    }
    if rivals.iter().any(|rival| rival.kv_pages > kv_pages) {
        time_us *= SMALLER_POOL;
    }
    let is_displaced = |rival: &Facts| rival.keeps_cut && rival.stage_count == own.stage_count;
    if !own.keeps_cut && rivals.iter().any(is_displaced) {
        time_us *= NEW_CUT;
    }
    if own.migration.is_none() && rivals.iter().any(|rival| rival.migration.is_some()) {
        time_us *= LOST_KV;
    }
    if own.drafts_beside_model {
        time_us *= DRAFTS_BESIDE_MODEL;
    }

    let is_slow =
        |times: MigrationTimes| times.copy_us > times.recompute_us + PREFIX_CACHE_WORTH_US;
    let is_roomier_resident =
        |rival: &Facts| !rival.holds_experts_apart && rival.kv_pages > kv_pages;
    let shortcomings = Shortcomings {
        short_context: own.has_short_context,
        premature_download: is_premature(own.download_bytes, own.awaited),
        flaky_node: own.uses_flaky_node,
        ignored_cut: own.ignores_cut,
        missing_pages: own.needed_pages.saturating_sub(kv_pages),
        // A migration has no choice of pool.
        pool_traded_for_workers: own.holds_experts_apart
            && !own.preallocates_pool
            && own.migration.is_none()
            && rivals.iter().any(is_roomier_resident),
        slow_migration: own.migration.is_some_and(is_slow),
        unforced_layers: own.stages_cost.shortcomings.unforced_layers,
    };
    Cost { shortcomings, time_us }
}
