//! Which node should be the coordinator, and what this one gives it: the idle models' plans and caches.

use std::ops::Range;

use covey_proto::{
    DeviceId, MAX_DRAFT_DEPTH, NodeId,
    peer::{
        DeviceBytes, Exclusion, LayerRange, LeadershipTransfer, PlannedDrafts, PrefixCache,
        Presence, SpareCopy, TransferredModel,
    },
};

use super::{Leader, World, deployment::Deployment};
use crate::{
    action::Outbox,
    catalog::Catalog,
    planning::{Planned, PoolCost},
    scheduler::DraftConfig,
};

impl Leader {
    /// Whether this node holds no stage while a follower does, and a transfer would disturb nothing.
    pub fn is_misplaced(&self, world: &World, catalog: &Catalog) -> bool {
        let agrees = |&node: &NodeId| {
            world
                .members
                .heartbeat(node)
                .is_some_and(|beat| beat.catalog_digest == catalog.digest())
        };
        let is_better = |node| world.takes_work(node) && self.layers_on(node) > 0;
        self.layers_on(world.me) == 0
            && self.pending_calls.is_empty()
            && self.deployments.values().all(Deployment::is_at_rest)
            && self.transferee(world).is_some_and(is_better)
            && world.roster.keys().all(agrees)
    }

    /// Of the steady followers that reach all others, the one that runs the most layers.
    pub fn transferee(&self, world: &World) -> Option<NodeId> {
        let members = world.members;
        let is_able = |&node: &NodeId| {
            node != world.me
                && members.presence(node) < Presence::Stopping
                && !members.is_flapping(node, world.now)
                && world.roster.keys().all(|&peer| members.serial(node, peer).is_some())
        };
        let able = world.roster.keys().copied().filter(is_able);
        able.max_by_key(|&node| (world.takes_work(node), self.layers_on(node)))
    }

    fn layers_on(&self, node: NodeId) -> usize {
        let pipelines = self.deployments.values().filter_map(|model| model.pipeline.as_ref());
        let stages = pipelines.flat_map(|pipeline| &pipeline.planned.plan.stages);
        stages.filter(|stage| stage.node == Some(node)).map(|stage| stage.layers().len()).sum()
    }

    /// What the next coordinator needs. This one must issue no step afterwards.
    pub fn to_transfer(&self, world: &World) -> LeadershipTransfer {
        let idle = self.deployments.iter().filter(|(_, deployment)| deployment.is_at_rest());
        let models = idle.filter_map(|(name, deployment)| {
            let pipeline = deployment.pipeline.as_ref()?;
            // A GPU's pools take their memory at once, so it has no room for an old and a new one.
            let cache = if pipeline.planned.plan.uses_gpu() {
                PrefixCache::default()
            } else {
                pipeline.scheduler()?.snapshot()
            };
            let exclusions = deployment.retry.lasting_exclusions().map(|(&node, failure)| {
                Exclusion { node: Some(node), failure: Some(failure.clone()) }
            });
            let mut model = encode(&pipeline.planned);
            model.summary.get_or_insert_default().failovers = deployment.failovers;
            Some(TransferredModel {
                exclusions: exclusions.collect(),
                name: name.clone(),
                wanted: Some(deployment.wanted.clone()),
                cache: Some(cache),
                ..model
            })
        });
        let roster = world.roster.keys().copied().collect();
        LeadershipTransfer { term: world.term, roster, models: models.collect() }
    }

    /// Goes on with the last coordinator's models. Any that cannot be taken over is planned anew.
    pub fn inherit(
        &mut self,
        models: Vec<TransferredModel>,
        world: &World,
        catalog: &Catalog,
        out: &mut Outbox,
    ) {
        for model in models {
            let wanted =
                catalog.get(&model.name).filter(|&wanted| model.wanted.as_ref() == Some(wanted));
            if let Some(wanted) = wanted
                && let Some(planned) = decode(&model)
                && !self.deployments.contains_key(&model.name)
            {
                let mut deployment = Deployment::new(&model.name, wanted.clone());
                deployment.failovers = planned.summary.failovers;
                deployment.adopt(planned, world, &mut self.counter, out);
                if let Some((pipeline, cache)) = deployment.pipeline.as_mut().zip(model.cache) {
                    pipeline.inherit(cache);
                }
                for Exclusion { node, failure } in model.exclusions {
                    deployment.retry.exclude(node.unwrap_or_default(), failure.unwrap_or_default());
                }
                // The forecast counted the trip to the last coordinator, and that one may have been
                // fetching weights for a better plan.
                deployment.retry.note_news();
                self.deployments.insert(model.name, deployment);
            }
        }
    }
}

fn encode(planned: &Planned) -> TransferredModel {
    let Planned { plan, summary, bytes, pool, vocabulary_size, spares, drafts } = planned.clone();
    let DraftConfig { depth, windows, model, mtp: _, step_us: (token_us, row_us) } = drafts;
    let (model, model_token_us) = model.unzip();
    let model_token_us = model_token_us.unwrap_or_default();
    let device_bytes = |(device, bytes): (DeviceId, u64)| DeviceBytes {
        node: Some(device.node),
        device: device.number,
        bytes,
    };
    let range =
        |layers: Range<usize>| LayerRange { first: layers.start as u32, end: layers.end as u32 };
    let spare = |(node, stages): (NodeId, Vec<_>)| SpareCopy {
        node: Some(node),
        stages: stages.into_iter().map(range).collect(),
    };
    TransferredModel {
        plan: Some(plan),
        summary: Some(summary),
        bytes: bytes.into_iter().map(device_bytes).collect(),
        page_bytes: pool.page_bytes.into_iter().map(device_bytes).collect(),
        min_pages: pool.min_pages,
        vocabulary_size,
        spares: spares.into_iter().map(spare).collect(),
        drafts: Some(PlannedDrafts { depth, windows, model, model_token_us, token_us, row_us }),
        ..TransferredModel::default()
    }
}

/// Gives `None` for a plan that no planner makes, and that a scheduler could not run.
fn decode(model: &TransferredModel) -> Option<Planned> {
    let plan = model.plan.clone()?;
    let summary = model.summary.clone()?;
    let drafts = model.drafts.clone()?;
    let layout = covey_actors::kv_wire::layout(&plan).ok()?;
    let is_sound = !plan.stages.is_empty()
        && summary.parallel > 0
        && drafts.depth <= Some(MAX_DRAFT_DEPTH)
        && layout.is_planned_for(summary.parallel);
    let device_bytes = |entry: &DeviceBytes| {
        Some((DeviceId { node: entry.node?, number: entry.device }, entry.bytes))
    };
    let spare = |spare: &SpareCopy| {
        let stages = spare.stages.iter().map(|layers| layers.first as usize..layers.end as usize);
        Some((spare.node?, stages.collect()))
    };
    let planned = Planned {
        bytes: model.bytes.iter().map(device_bytes).collect::<Option<_>>()?,
        pool: PoolCost {
            pages: plan.kv_pages(),
            min_pages: model.min_pages,
            page_bytes: model.page_bytes.iter().map(device_bytes).collect::<Option<_>>()?,
        },
        vocabulary_size: model.vocabulary_size,
        spares: model.spares.iter().map(spare).collect::<Option<_>>()?,
        drafts: DraftConfig {
            depth: drafts.depth,
            windows: drafts.windows,
            model: drafts.model.map(|name| (name, drafts.model_token_us)),
            mtp: plan.mtp,
            step_us: (drafts.token_us, drafts.row_us),
        },
        plan,
        summary,
    };
    is_sound.then_some(planned)
}
