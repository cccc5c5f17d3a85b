//! Fuzzes the handlers of the stage worker's, the expert worker's and the weight store's frames.
//!
//! An input is one frame for a real node that holds a small model with experts. Its epoch is made
//! the current one, and its source that model's file, so nothing else is ever read. A gather goes to a
//! rank of the same model, as if from its one peer.

#![no_main]

mod rank;
mod seeds;

use std::time::Duration;

use actix::{Actor, Context, Handler, System, SystemRunner};
use anyhow::Result;
use covey_actors::{Envelope, Network, Secret, digest, kv_wire, parse_source};
use covey_integration::start_worker;
use covey_model::{Spec, Synthetic};
use covey_proto::{Body, Destination, DeviceId, Epoch, NodeId, peer::*};
use prost::Message;
use tempfile::TempDir;
use tokio::{sync::watch, time::timeout};

/// How long the node has to deal with a frame before the next is sent.
const PATIENCE: Duration = Duration::from_millis(200);

thread_local! {
    static NODE: (SystemRunner, std::cell::RefCell<Node>) = {
        let system = System::new();
        let node = system.block_on(async { Node::start() }).expect("a node");
        (system, node.into())
    };
}

libfuzzer_sys::fuzz_target!(init: NODE.with(|(_, node)| seeds::write(node.borrow().seeds())), |bytes: &[u8]| {
    if let Some(body) = Frame::decode(bytes).ok().and_then(|frame| frame.body) {
        NODE.with(|(system, node)| system.block_on(node.borrow_mut().take(body)));
    }
});

struct Node {
    network: Network,
    me: NodeId,
    plan: Plan,
    epoch: Epoch,
    reports: watch::Receiver<Vec<StageReport>>,
    /// The id of the last step that has ended.
    ended: watch::Receiver<u64>,
    /// Whether the node holds `plan`, and no fuzzed one.
    is_sound: bool,
    rank: rank::Rank,
    _folder: TempDir,
}

struct Sink(watch::Sender<u64>);

impl Actor for Sink {
    type Context = Context<Self>;
}

impl Handler<Envelope> for Sink {
    type Result = ();

    fn handle(&mut self, envelope: Envelope, _: &mut Context<Self>) {
        if let Body::StepResult(result) = envelope.body {
            self.0.send_replace(result.id);
        }
    }
}

impl Node {
    fn start() -> Result<Self> {
        let folder = TempDir::new()?;
        let me = NodeId::from_key([1; 32]);
        let model = Synthetic::moe();
        let path = folder.path().join("model.gguf");
        model.write(&path)?;
        let expert_count =
            Spec::from_header(&model.header()?)?.expert_counts().sum::<usize>() as u32;
        let network = Network::alone(me, Secret::generate());
        let mesh = network.mesh().clone();
        let (sink, ended) = watch::channel(0);
        mesh.register(Destination::Coordinator, Sink(sink).start().recipient());
        let (store, reports) = start_worker(&mesh, folder.path(), 256 << 20, Vec::new())?;
        let source = Some(parse_source(&path.to_string_lossy(), None)?);
        // A model revision with no id stands for whatever weights its source has.
        let header_digest = digest(&model.header()?).to_vec().into();
        let model_revision =
            ModelRevision { source, header_digest, readers: vec![me], ..ModelRevision::default() };
        let ModelRevision { source, header_digest, .. } = model_revision.clone();
        let wanted = Some(WantedModel { source, header_digest, ..Default::default() });
        let entries = vec![CatalogEntry { model: wanted, ..Default::default() }];
        store.follow_catalog(watch::channel(Catalog { entries }).1);
        let node = Some(me);
        let experts = ExpertPlan {
            shares: vec![ExpertShare {
                device: 0,
                node,
                experts: (0..expert_count).collect(),
                cache_bytes: 1 << 20,
            }],
            expert_groups: vec![ExpertGroup {
                members: vec![ExpertGroupMember { node, ..Default::default() }],
            }],
            ..Default::default()
        };
        let plan = Plan {
            model_revision: Some(model_revision),
            stages: vec![PlannedStage::on(DeviceId::cpu(me), 0..4)],
            context: 256,
            cache_groups: vec![CacheGroup { blocks: 4, ..Default::default() }],
            experts: Some(experts),
            ..Default::default()
        };
        let epoch = Epoch { term: 1, coordinator: node, counter: 0 };
        let mut started = Self {
            network,
            me,
            plan,
            epoch,
            reports,
            ended,
            is_sound: false,
            rank: rank::Rank::load(&model)?,
            _folder: folder,
        };
        // This gives the seeds a part of the right length.
        started.rank.take(started.step(0), Gather::default());
        Ok(started)
    }

    fn step(&self, id: u64) -> Step {
        let sampling = Sampling {
            temperature: 1.0,
            top_k: 9,
            top_p: 0.9,
            repeat_penalty: 1.1,
            top_logprobs: Some(2),
            logit_bias: vec![LogitBias { token: 1, bias: 1.0 }],
            ..Default::default()
        };
        let counts = vec![TokenCount { token: 1, in_output: 1 }];
        let input = SamplerInput { sampling: Some(sampling), counts, ..Default::default() };
        let readout = TokenReadout::new(&input, vec![2], Some(Sample::default()));
        let span = Span {
            tokens: vec![1, 2],
            tables: kv_wire::simple_tables(&self.plan.cache_groups, &[0]),
            readout: Some(span::Readout::TokenReadout(readout)),
            ..Default::default()
        };
        let epoch = Some(self.epoch);
        let copies = vec![BlockCopy { group: 0, from: 0, to: 1 }];
        let cache_ops = Some(CacheOps { copies, ..Default::default() });
        Step { epoch, id, cache_ops, spans: vec![span], ..Default::default() }
    }

    fn assign(&self) -> Assign {
        Assign {
            pipeline: Some(covey_proto::PipelineId::serving("m")),
            plan: Some(self.plan.clone()),
            ..Default::default()
        }
    }

    fn seeds(&self) -> Vec<Vec<u8>> {
        let model_revision = self.plan.model_revision.clone();
        let rows = vec![0; 256].into();
        let key = bytes::Bytes::from(vec![7; 32]);
        let keyed = |block| vec![KeyedBlock { group: 0, block, key: key.clone() }];
        let transfers = CacheOps {
            exports: keyed(0),
            imports: keyed(1),
            sources: vec![self.me],
            ..Default::default()
        };
        let kv_migration = KvMigration { epoch: None, has_imports: true };
        let stages = vec![LayerRange { shares: vec![1, 2], ..Default::default() }];
        let signal = |signal| Gather { signal: Some(signal), ..Default::default() }.into();
        let bodies: [Body; 14] = [
            Gather { payload: self.rank.first_part(), ..Default::default() }.into(),
            signal(gather::Signal::RollCall(Default::default())),
            signal(gather::Signal::Abort(gather::Abort {
                failure: None,
                stalled_node: Some(self.me),
            })),
            self.step(1).into(),
            self.assign().into(),
            Assign { kv_migration: Some(kv_migration), ..self.assign() }.into(),
            ProfileRequest {
                id: 1,
                model_revision: model_revision.clone(),
                kv_type: "f32".into(),
                measures_interruptions: false,
            }
            .into(),
            ExpertCall { rows, experts: vec![1], sources: vec![0], ..Default::default() }.into(),
            ExpertReply { results: vec![0; 256].into(), ..Default::default() }.into(),
            BlockRequest { id: 1, layer: 1, keys: vec![key.clone()], first_head: 0, end_head: 1 }
                .into(),
            Step { cache_ops: Some(transfers), ..self.step(2) }.into(),
            PieceRequest {
                id: 1,
                model_revision: Default::default(),
                tensor: 1,
                piece: 0,
                is_for_reader: true,
                known_hash: Default::default(),
                part: Some(PiecePart { start: 4, end: 20 }),
            }
            .into(),
            HeaderRequest { digest: self.plan.model_revision().header_digest.clone() }.into(),
            Prefetch { id: 1, model_revision, stages, model: "m".into() }.into(),
        ];
        bodies.map(|body| Frame { body: Some(body) }.encode_to_vec()).into()
    }

    /// Hands a frame over, and waits for a step that is sent after it.
    async fn take(&mut self, mut body: Body) {
        if !std::mem::replace(&mut self.is_sound, true) {
            assert!(self.load(self.assign(), 100 * PATIENCE).await, "the sound plan does not load");
        }
        let epoch = Some(self.epoch);
        let source = self.plan.model_revision().source.clone();
        let pin = |model_revision: &mut Option<ModelRevision>| {
            model_revision.get_or_insert_default().source = source.clone()
        };
        match &mut body {
            Body::Step(step) => step.epoch = epoch,
            Body::Gather(gather) => {
                let gather = std::mem::take(gather);
                let step = self.step(0);
                return self.rank.take(step, gather);
            }
            Body::ExpertCall(call) => call.epoch = epoch,
            Body::ExpertReply(reply) => reply.epoch = epoch,
            Body::ProfileRequest(request) => pin(&mut request.model_revision),
            Body::Prefetch(prefetch) => pin(&mut prefetch.model_revision),
            Body::Assign(assign) => {
                if let Some(plan) = &mut assign.plan {
                    pin(&mut plan.model_revision);
                }
                if let Some(kv_migration) = &mut assign.kv_migration {
                    kv_migration.epoch = epoch;
                }
                self.is_sound = false;
                if !self.load(assign.clone(), PATIENCE).await {
                    return;
                }
            }
            _ => {}
        }
        if matches!(body.destination(), Destination::Stage | Destination::Weights) && self.is_sound
        {
            self.send(body);
        }
        let id = self.ended.borrow().wrapping_add(1 << 32);
        self.send(self.step(id));
        timeout(PATIENCE, self.ended.wait_for(|ended| *ended == id)).await.ok();
    }

    /// Sends an assignment under a new epoch, and says whether the node has become ready.
    async fn load(&mut self, assign: Assign, limit: Duration) -> bool {
        self.epoch.counter += 1;
        let epoch = Some(self.epoch);
        self.send(Assign {
            pipeline: Some(covey_proto::PipelineId::serving("m")),
            epoch,
            ..assign
        });
        let state =
            |all: &[StageReport]| all.iter().find(|report| report.epoch == epoch)?.state.clone();
        let is_over = |all: &Vec<StageReport>| {
            all.is_empty() && limit == PATIENCE
                || state(all).is_some_and(|state| !matches!(state, stage_report::State::Loading(_)))
        };
        timeout(limit, self.reports.wait_for(is_over)).await.ok();
        matches!(state(&self.reports.borrow()), Some(stage_report::State::Ready(_)))
    }

    fn send(&self, body: impl Into<Body>) {
        self.network.mesh().send(self.me, body).expect("a node reaches itself");
    }
}
