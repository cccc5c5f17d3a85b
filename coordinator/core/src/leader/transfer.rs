//! Leadership transfer: which node should lead, and what this one gives it. The next leader gets the plans
//! and prefix caches of the idle pipelines, and plans the others again.

use std::{collections::BTreeMap, time::Duration};

use covey_placement::Forecast;
use covey_proto::{
    DeviceId, Epoch, MAX_DRAFT_DEPTH, NodeId,
    peer::{
        self, DeviceBytes, Exclusion, LeadershipTransfer, PrefixCache, Presence, SpareCopy,
        TransferredPipeline,
    },
};

use super::{
    Leader, changing_leader, cluster_state::ClusterState, context::Context, pipeline::Pipeline,
    prefetching::layer_range,
};
use crate::{
    action::Outbox,
    catalog::Catalog,
    planning::{Planned, PoolCost},
};

/// How long a transfer waits for the engines' prefix caches before it goes without them.
const CACHE_WAIT: Duration = Duration::from_millis(500);

/// A leadership transfer that waits for the stopping engines to send their prefix caches.
pub struct OutgoingTransfer {
    transferee: NodeId,
    message: LeadershipTransfer,
    /// The epochs whose caches have yet to come, each with its pipeline's index in the message.
    awaited: BTreeMap<Epoch, usize>,
    deadline: Duration,
}

impl OutgoingTransfer {
    /// Takes an engine's answer. One that had just been given a request sends no cache.
    pub fn handle_cache(&mut self, epoch: Epoch, cache: Option<PrefixCache>) {
        if let Some(index) = self.awaited.remove(&epoch)
            && cache.is_some()
        {
            self.message.pipelines[index].cache = cache;
        }
    }

    /// Whether there is nothing more to wait for.
    pub fn is_due(&self, now: Duration) -> bool {
        self.awaited.is_empty() || now >= self.deadline
    }

    pub fn send(self, out: &mut Outbox) {
        out.send(self.transferee, self.message);
    }
}

impl Leader {
    /// Whether this node holds no stage while a follower does, and a transfer would disturb nothing.
    pub fn is_misplaced(&self, cluster: &ClusterState, catalog: &Catalog) -> bool {
        let is_better = |node| cluster.takes_work(node) && self.layers_on(node) > 0;
        self.layers_on(cluster.me) == 0
            && self.pending_calls.is_empty()
            && self.pipelines().all(Pipeline::is_at_rest)
            && self.transferee(cluster).is_some_and(is_better)
            && cluster.all_have_catalog(catalog)
    }

    /// The follower that should lead next. Of the steady ones that reach all others, it is the one that
    /// runs the most layers.
    pub fn transferee(&self, cluster: &ClusterState) -> Option<NodeId> {
        let members = cluster.members;
        let is_able = |&node: &NodeId| {
            node != cluster.me
                && members.presence(node) < Presence::Stopping
                && !members.is_flapping(node, cluster.now)
                && cluster.roster.keys().all(|&peer| members.serial(node, peer).is_some())
        };
        let able = cluster.roster.keys().copied().filter(is_able);
        able.max_by_key(|&node| (cluster.takes_work(node), self.layers_on(node)))
    }

    fn layers_on(&self, node: NodeId) -> usize {
        let instances = self.pipelines().filter_map(Pipeline::instance);
        let stages = instances.flat_map(|instance| &instance.planned.plan.stages);
        stages
            .filter(|stage| stage.nodes().any(|own| own == node))
            .map(|stage| stage.layers().len())
            .sum()
    }

    /// Steps down in favour of `transferee`, and begins the message for that node.
    pub fn transfer_to(
        self,
        transferee: NodeId,
        cluster: &ClusterState,
        out: &mut Outbox,
    ) -> OutgoingTransfer {
        let mut pipelines = Vec::new();
        let mut awaited = BTreeMap::new();
        for pipeline in self.pipelines().filter(|pipeline| pipeline.is_at_rest()) {
            let Some(instance) = pipeline.instance() else { continue };
            if instance.planned.can_migrate_kv {
                awaited.insert(instance.epoch, pipelines.len());
            }
            let exclusions = pipeline.retry.lasting_exclusions().map(|(&node, failure)| {
                Exclusion { node: Some(node), failure: Some(failure.clone()) }
            });
            pipelines.push(TransferredPipeline {
                id: Some(pipeline.id.clone()),
                wanted: Some(pipeline.wanted.clone()),
                cache: Some(PrefixCache::default()),
                exclusions: exclusions.collect(),
                failovers: pipeline.failovers,
                ..encode(&instance.planned)
            });
        }
        for instance in self.into_instances() {
            if awaited.contains_key(&instance.epoch) {
                instance.hand_over(&changing_leader(), out);
            } else {
                instance.stop(&changing_leader(), out);
            }
        }
        let roster = cluster.roster.keys().copied().collect();
        let message = LeadershipTransfer { term: cluster.term, roster, pipelines };
        OutgoingTransfer { transferee, message, awaited, deadline: cluster.now + CACHE_WAIT }
    }

    /// Goes on with the last leader's pipelines. Any that cannot be taken over is planned anew.
    pub fn inherit(
        &mut self,
        pipelines: Vec<TransferredPipeline>,
        cluster: &ClusterState,
        catalog: &Catalog,
        out: &mut Outbox,
    ) {
        self.follow_catalog(catalog, out);
        let mut cx = Context { cluster, ids: &mut self.ids, out };
        for transferred in pipelines {
            if let Some(id) = &transferred.id
                && let Some(deployment) = self.deployments.get_mut(&id.model)
                && let Some(pipeline) = deployment.pipeline_mut(id)
                && pipeline.awaits_plan()
                && transferred.wanted.as_ref() == Some(&pipeline.wanted)
                && let Some(planned) = decode(&transferred)
            {
                pipeline.failovers = transferred.failovers;
                pipeline.adopt(planned, &mut cx);
                if let Some((instance, cache)) = pipeline.instance_mut().zip(transferred.cache) {
                    instance.inherit(cache, cx.out);
                }
                for exclusion in transferred.exclusions {
                    if let Some((node, failure)) = exclusion.node.zip(exclusion.failure) {
                        pipeline.retry.exclude(node, failure);
                    }
                }
                // The forecast counted the trip to the last leader, and that one may have been fetching
                // weights for a better plan.
                pipeline.retry.request_replan();
            }
        }
    }
}

/// The fields of a transferred pipeline that hold its plan.
fn encode(planned: &Planned) -> TransferredPipeline {
    let Planned { plan, summary, forecast, drafting, bytes, wide_bytes, pool, spares, .. } =
        planned.clone();
    let Forecast { token_us, row_us, prefill_tokens_per_second } = forecast;
    let device_bytes = |(device, bytes): (DeviceId, u64)| DeviceBytes {
        node: Some(device.node),
        device: device.number,
        bytes,
    };
    let spare = |(node, stages): (NodeId, Vec<_>)| SpareCopy {
        node: Some(node),
        stages: stages.iter().map(layer_range).collect(),
    };
    TransferredPipeline {
        plan: Some(plan),
        summary: Some(summary),
        bytes: bytes.into_iter().map(device_bytes).collect(),
        wide_bytes: wide_bytes.into_iter().map(device_bytes).collect(),
        page_bytes: pool.page_bytes.into_iter().map(device_bytes).collect(),
        min_pages: pool.min_pages,
        parallel: planned.parallel,
        vocabulary_size: planned.vocabulary_size,
        download_bytes: planned.download_bytes,
        can_migrate_kv: planned.can_migrate_kv,
        spares: spares.into_iter().map(spare).collect(),
        drafting: Some(drafting),
        forecast: Some(peer::Forecast { token_us, row_us, prefill_tokens_per_second }),
        ..TransferredPipeline::default()
    }
}

/// Reads those fields back. It gives `None` for a plan that no planner makes, and that a scheduler could not run.
fn decode(message: &TransferredPipeline) -> Option<Planned> {
    let plan = message.plan.clone()?;
    let summary = message.summary.clone()?;
    let drafting = message.drafting.clone()?;
    let peer::Forecast { token_us, row_us, prefill_tokens_per_second } = message.forecast?;
    let layout = covey_actors::kv_wire::layout(&plan).ok()?;
    let is_sound = !plan.stages.is_empty()
        && plan.stages.iter().all(|stage| !stage.ranks.is_empty())
        && message.parallel > 0
        && drafting.depth <= Some(MAX_DRAFT_DEPTH)
        && layout.is_planned_for(message.parallel);
    let device_bytes = |entry: &DeviceBytes| {
        Some((DeviceId { node: entry.node?, number: entry.device }, entry.bytes))
    };
    let spare = |spare: &SpareCopy| {
        let stages = spare.stages.iter().map(|layers| layers.first as usize..layers.end as usize);
        Some((spare.node?, stages.collect()))
    };
    let planned = Planned {
        bytes: message.bytes.iter().map(device_bytes).collect::<Option<_>>()?,
        wide_bytes: message.wide_bytes.iter().map(device_bytes).collect::<Option<_>>()?,
        pool: PoolCost {
            pages: plan.kv_pages(),
            min_pages: message.min_pages,
            page_bytes: message.page_bytes.iter().map(device_bytes).collect::<Option<_>>()?,
        },
        vocabulary_size: message.vocabulary_size,
        spares: message.spares.iter().map(spare).collect::<Option<_>>()?,
        forecast: Forecast { token_us, row_us, prefill_tokens_per_second },
        cache: layout,
        parallel: message.parallel,
        download_bytes: message.download_bytes,
        keeps_kv: false,
        can_migrate_kv: message.can_migrate_kv,
        drafting,
        plan,
        summary,
    };
    is_sound.then_some(planned)
}
