//! Runs real stage workers on synthetic models. Each test plays their coordinator.

mod experts;
mod gpu;
mod groups;
mod migration;

use std::{
    fs,
    ops::Range,
    path::Path,
    sync::atomic::{AtomicI64, Ordering},
};

use covey_cpu::Isa;
use covey_model::Synthetic;
use covey_proto::{
    DeviceId, Epoch,
    peer::{
        self, ExpertPlan, ModelProfile, ModelRevision, Plan, PlannedStage, Sampling, Span, Step,
        StepResult, StepStats, Token,
    },
};

use super::*;
use crate::{
    parse_source,
    testing::{Inbox, Node, patiently, weights_config},
};

const PLENTY: u64 = 1 << 30;
const PAGES: u32 = 4;

/// Two nodes with a stage worker each. The first node's inbox gets what is sent to the coordinator.
struct Lab {
    nodes: [Node; 2],
    reports: [watch::Receiver<Vec<StageReport>>; 2],
    inbox: Inbox<Envelope>,
    counter: u64,
    /// The plans from now on hold their experts this way.
    experts: Option<ExpertPlan>,
    kv_migration: Option<peer::KvMigration>,
    /// The nodes of the latest plan's first stage, after its first rank.
    first_peers: Vec<NodeId>,
    headroom_bytes: Arc<AtomicI64>,
    /// The expert hits of all steps so far are summed here.
    stats: StepStats,
}

impl Lab {
    async fn start(memory_bytes: u64) -> Self {
        Self::with_gpu(memory_bytes, None).await
    }

    /// Gives the first node a GPU, which a cut names as node 2.
    async fn with_gpu(memory_bytes: u64, mut gpu: Option<Arc<dyn Device>>) -> Self {
        let nodes = Node::pair().await;
        let headroom_bytes = Arc::new(AtomicI64::new(i64::MAX));
        let reports = nodes.each_ref().map(|node| {
            let data_dir = node.folder.path().to_owned();
            let mesh = node.mesh().clone();
            let store = WeightStore::start(weights_config(&data_dir, None), mesh.clone());
            let cpu = Cpu::new(1, Isa::best()).unwrap();
            let histories = Arc::new(Histories::new(&data_dir));
            let headroom_bytes = Arc::clone(&headroom_bytes);
            let headroom_bytes = Box::new(move || headroom_bytes.load(Ordering::Relaxed));
            let config = StageConfig {
                cpu,
                accelerators: gpu.take().into_iter().collect(),
                budget: Budget::new(memory_bytes),
                data_dir,
                histories,
                headroom_bytes,
            };
            StageWorker::launch(config, mesh, store).unwrap()
        });
        let inbox = nodes[0].inbox(Destination::Coordinator);
        let stats = StepStats::default();
        Self {
            inbox,
            nodes,
            reports,
            counter: 0,
            experts: None,
            kv_migration: None,
            first_peers: Vec::new(),
            headroom_bytes,
            stats,
        }
    }

    fn send(&self, node: usize, body: impl Into<Body>) {
        self.nodes[0].mesh().send(self.nodes[node % 2].id(), body).unwrap();
    }

    /// Sends a step to every rank of the first stage, whose first rank is on `node`.
    fn submit(&self, node: usize, step: Step) {
        let nodes = [&[self.nodes[node % 2].id()], &self.first_peers[..]].concat();
        step.for_ranks(&nodes, |to, step| self.nodes[0].mesh().send(to, step).unwrap());
    }

    fn model(&self, recipe: &Synthetic) -> PathBuf {
        let path = self.nodes[0].folder.path().join("model.gguf");
        recipe.write(&path).unwrap();
        path
    }

    async fn profile(&mut self, node: usize, path: &Path) -> Result<ModelProfile, Failure> {
        let source = parse_source(path.to_str().unwrap(), None).unwrap();
        self.send(
            node,
            ProfileRequest {
                id: 9,
                measures_interruptions: false,
                model_revision: Some(ModelRevision {
                    source: Some(source),
                    ..ModelRevision::default()
                }),
                kv_type: String::new(),
            },
        );
        let mut answer = self.inbox.next().await.body;
        while let Body::ProfileReply(ProfileReply { outcome: Some(Outcome::Working(_)), .. }) =
            answer
        {
            answer = self.inbox.next().await.body;
        }
        match answer {
            Body::ProfileReply(ProfileReply {
                id: 9,
                outcome: Some(Outcome::Profile(profile)),
            }) => profile.unfit.clone().map_or(Ok(profile), Err),
            Body::ProfileReply(ProfileReply {
                id: 9,
                outcome: Some(Outcome::Failure(failure)),
            }) => Err(failure),
            other => panic!("expected a profile reply, found {other:?}"),
        }
    }

    /// Tells both nodes of a plan under a new epoch, and waits for its stages to load.
    async fn place(
        &mut self,
        model: &str,
        profile: &ModelProfile,
        cut: &[(usize, Range<u32>)],
    ) -> Result<Epoch, Failure> {
        let stage = |(node, layers): &(usize, Range<u32>)| {
            let device = DeviceId { node: self.nodes[node % 2].id(), number: *node as u32 / 2 };
            PlannedStage::on(device, layers.clone())
        };
        self.place_stages(model, profile, cut.iter().map(stage).collect()).await
    }

    async fn place_stages(
        &mut self,
        model: &str,
        profile: &ModelProfile,
        stages: Vec<PlannedStage>,
    ) -> Result<Epoch, Failure> {
        self.first_peers = stages.iter().take(1).flat_map(|stage| stage.nodes().skip(1)).collect();
        let plan = Plan {
            model_revision: Some(ModelRevision {
                source: profile.source.clone(),
                header_digest: profile.header_digest.clone(),
                readers: self.nodes.iter().map(Node::id).collect(),
                ..ModelRevision::default()
            }),
            stages,
            context: 256,
            cache_groups: cache_groups(),
            experts: self.experts.clone(),
            ..Plan::default()
        };
        let used = plan.nodes();
        let concurrent_steps =
            1 + u32::from(plan.calls().next().is_some() || !self.first_peers.is_empty());
        self.counter += 1;
        let epoch = Epoch { term: 1, coordinator: Some(self.nodes[0].id()), counter: self.counter };
        let assign = Assign {
            pipeline: Some(PipelineId::serving(model)),
            epoch: Some(epoch),
            plan: Some(plan),
            step_limits: Some(covey_proto::peer::StepLimits { max_rows: 256, concurrent_steps }),
            kv_migration: self.kv_migration,
        };
        for node in 0..2 {
            // A donor keeps its old stage.
            if self.kv_migration.is_none() || used.contains(&self.nodes[node].id()) {
                self.send(node, assign.clone());
            }
        }
        let outcome = |reports: &Vec<StageReport>| {
            let report = reports.iter().find(|report| report.epoch == Some(epoch))?;
            report.state.clone().filter(|state| !matches!(state, State::Loading(_)))
        };
        for node in (0..2).filter(|&node| used.contains(&self.nodes[node].id())) {
            let settled = self.reports[node].wait_for(|reports| outcome(reports).is_some());
            if let Some(State::Failed(failure) | State::DeviceFailed(failure)) =
                outcome(&patiently(settled).await.unwrap())
            {
                return Err(failure);
            }
        }
        Ok(epoch)
    }

    async fn result(&mut self) -> StepResult {
        match self.inbox.next().await.body {
            Body::StepResult(result) => result,
            other => panic!("expected a step's result, found {other:?}"),
        }
    }

    /// Scores a prompt of two pages in three chunks that are all in flight at once, and then samples
    /// some tokens. `first` is the node of the first stage.
    async fn generate(&mut self, epoch: Epoch, first: usize) -> Vec<Token> {
        let prompt: Vec<u32> = (0..151).map(|n| n * 7 % 256).collect();
        for start in [0, 50, 100] {
            let mut step = step(epoch, start as u32, &prompt[start..start + 50]);
            if let Some(peer::span::Readout::TokenReadout(readout)) = &mut step.spans[0].readout {
                readout.scored = prompt[start + 1..=start + 50].to_vec();
            }
            self.submit(first, step);
        }
        let mut tokens = Vec::new();
        for position in 148..160 {
            let StepResult { mut spans, failure, stats, .. } = self.result().await;
            assert_eq!(failure, None);
            stats.unwrap().hits.into_iter().for_each(|hits| self.stats.add_hits(hits));
            let span = spans.remove(0);
            tokens.extend(span.scored.into_iter().chain(span.sampled));
            if (150..159).contains(&position) {
                self.submit(first, step(epoch, position, &[tokens.last().unwrap().id]));
            }
        }
        tokens
    }
}

fn cache_groups() -> Vec<peer::CacheGroup> {
    let slots =
        peer::CacheGroup { kind: peer::CacheKind::Slot.into(), window_tokens: 0, blocks: 1 };
    vec![peer::CacheGroup { blocks: PAGES, ..peer::CacheGroup::default() }, slots]
}

fn step(epoch: Epoch, position: u32, tokens: &[u32]) -> Step {
    let sampling = Sampling {
        temperature: 0.9,
        top_p: 0.95,
        repeat_penalty: 1.0,
        seed: 11,
        top_logprobs: Some(3),
        ..Sampling::default()
    };
    let tokens = tokens.to_vec();
    let tables = crate::kv_wire::simple_tables(&cache_groups(), &[3, 1]);
    let input = peer::SamplerInput { sampling: Some(sampling), ..peer::SamplerInput::default() };
    let readout = peer::TokenReadout::new(&input, Vec::new(), Some(peer::Sample::default()));
    let readout = Some(peer::span::Readout::TokenReadout(readout));
    let span = Span { position, tokens, tables, readout, ..Span::default() };
    Step { epoch: Some(epoch), id: position.into(), spans: vec![span], ..Step::default() }
}

/// Sums a profile's terms for a whole dense model on one CPU, as the planner does.
fn planned_bytes(profile: &ModelProfile) -> u64 {
    let cpu = &profile.devices[0];
    let weight_bytes: u64 = cpu.layers.iter().map(|layer| layer.trunk_bytes).sum();
    let kv_bytes: u64 = profile
        .layers
        .iter()
        .flat_map(|layer| &layer.states)
        .map(|state| state.block_bytes * u64::from(PAGES))
        .sum();
    let head_bytes = cpu.head.as_ref().unwrap().bytes;
    weight_bytes + kv_bytes + head_bytes + cpu.scratch_bytes + profile.tokenizer_bytes
}

#[actix::test]
async fn every_cut_across_two_nodes_gives_the_bits_of_one_stage() {
    for recipe in [Synthetic::dense(), Synthetic::moe()] {
        let mut lab = Lab::start(PLENTY).await;
        let profile = lab.profile(0, &lab.model(&recipe)).await.unwrap();
        let epoch = lab.place("m", &profile, &[(0, 0..4)]).await.unwrap();
        let expected = lab.generate(epoch, 0).await;
        assert_eq!(expected.len(), 162);
        assert!(expected.iter().all(|token| token.logprob < 0.0 && token.top.len() == 3));
        for (first, at) in [(0, 1), (0, 3), (1, 2)] {
            let epoch =
                lab.place("m", &profile, &[(first, 0..at), (1 - first, at..4)]).await.unwrap();
            assert_eq!(lab.generate(epoch, first).await, expected, "cut at {at}");
        }
    }
}

#[actix::test]
async fn two_ranks_give_the_bits_of_one_stage_after_each_change_of_their_shares() {
    for recipe in [Synthetic::dense(), Synthetic::moe()] {
        let mut lab = Lab::start(PLENTY).await;
        let profile = lab.profile(0, &lab.model(&recipe)).await.unwrap();
        let epoch = lab.place("m", &profile, &[(0, 0..4)]).await.unwrap();
        let expected = lab.generate(epoch, 0).await;
        for ranks in [&[(0, 1), (1, 1)][..], &[(0, 1), (1, 3)], &[(1, 1), (0, 3)], &[(1, 1)]] {
            let rank = |&(node, share): &(usize, u32)| {
                peer::StageRank::new(DeviceId::cpu(lab.nodes[node].id()), share)
            };
            let group = PlannedStage {
                first_layer: 0,
                end_layer: 4,
                ranks: ranks.iter().map(rank).collect(),
            };
            let epoch = lab.place_stages("m", &profile, vec![group]).await.unwrap();
            assert_eq!(lab.generate(epoch, ranks[0].0).await, expected, "{ranks:?}");
        }
    }
}

#[actix::test]
async fn a_device_that_holds_several_stages_of_one_plan_gives_the_bits_of_one_stage() {
    let mut lab = Lab::start(PLENTY).await;
    let profile = lab.profile(0, &lab.model(&Synthetic::dense())).await.unwrap();
    let epoch = lab.place("m", &profile, &[(0, 0..4)]).await.unwrap();
    let expected = lab.generate(epoch, 0).await;
    for cut in [
        &[(0, 0..1), (1, 1..2), (0, 2..3), (1, 3..4)][..],
        &[(0, 0..1), (0, 1..3), (0, 3..4)],
        &[(0, 0..2), (1, 2..3), (0, 3..4)],
    ] {
        let epoch = lab.place("m", &profile, cut).await.unwrap();
        assert_eq!(lab.generate(epoch, 0).await, expected, "{cut:?}");
    }
}

#[actix::test]
async fn a_stale_assignment_is_ignored_and_a_stale_or_bad_step_is_refused() {
    let mut lab = Lab::start(PLENTY).await;
    let profile = lab.profile(1, &lab.model(&Synthetic::dense())).await.unwrap();
    let old = lab.place("m", &profile, &[(1, 0..4)]).await.unwrap();
    let expected = lab.generate(old, 1).await;
    let new = lab.place("m", &profile, &[(1, 0..4)]).await.unwrap();
    lab.send(
        1,
        Assign { pipeline: Some(PipelineId::serving("m")), epoch: Some(old), ..Assign::default() },
    );

    let mut beyond_the_pool = step(new, 0, &[1]);
    beyond_the_pool.spans[0].tables = crate::kv_wire::simple_tables(&cache_groups(), &[PAGES]);
    for (bad, reason) in [
        (step(old, 0, &[1]), "plan has changed"),
        (Step { stage: 1, ..step(new, 0, &[1]) }, "plan has changed"),
        (beyond_the_pool, "block 4"),
        (step(new, 0, &[u32::MAX]), "vocabulary"),
        (step(new, 0, &[]), "no tokens"),
        (Step { activations: vec![0; 3].into(), ..step(new, 0, &[1]) }, "not whole"),
    ] {
        lab.send(1, bad.clone());
        let result = lab.result().await;
        assert_eq!((result.epoch, result.spans.len()), (bad.epoch, 0));
        assert!(result.failure.unwrap().message.contains(reason), "{reason}");
    }
    assert_eq!(lab.generate(new, 1).await, expected);
}

#[actix::test]
async fn a_node_takes_exactly_what_the_planner_counts_and_a_release_frees_it() {
    let mut roomy = Lab::start(PLENTY).await;
    let profile = roomy.profile(0, &roomy.model(&Synthetic::dense())).await.unwrap();

    let mut short = Lab::start(planned_bytes(&profile) - 1).await;
    let failure = short.place("m", &profile, &[(0, 0..4)]).await.unwrap_err();
    assert!(failure.message.contains("--memory"), "{failure}");

    let mut exact = Lab::start(planned_bytes(&profile)).await;
    exact.place("a", &profile, &[(0, 0..4)]).await.unwrap();
    exact.place("a", &profile, &[(0, 0..4)]).await.unwrap();
    exact.place("a", &profile, &[]).await.unwrap();
    let epoch = exact.place("b", &profile, &[(0, 0..4)]).await.unwrap();
    assert_eq!(exact.reports[0].borrow().len(), 1);
    assert_eq!(exact.generate(epoch, 0).await.len(), 162);
}

#[actix::test]
async fn times_are_measured_once_unless_their_file_is_damaged() {
    let mut lab = Lab::start(PLENTY).await;
    let path = lab.model(&Synthetic::moe());
    let profile = lab.profile(1, &path).await.unwrap();
    let layers = &profile.devices[0].layers;
    assert!(layers.iter().all(|layer| layer.decode_us > 0.0 && layer.prefill_us > 0.0));
    assert_eq!(lab.profile(1, &path).await.unwrap().devices, profile.devices);

    let profiles = fs::read_dir(lab.nodes[1].folder.path().join("profiles")).unwrap();
    let [file] = &profiles.map(|entry| entry.unwrap().path()).collect::<Vec<_>>()[..] else {
        panic!("expected one file of times")
    };
    let mut stored: serde_json::Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    stored["head_us"] = 1e9.into();
    fs::write(file, stored.to_string()).unwrap();
    let head_us = |profile: ModelProfile| profile.devices[0].head.as_ref().unwrap().us;
    assert_eq!(head_us(lab.profile(1, &path).await.unwrap()), 1e9);
    fs::write(file, "{").unwrap();
    assert!(head_us(lab.profile(1, &path).await.unwrap()) < 1e9);
}

#[actix::test]
async fn a_missing_foreign_or_changed_file_gets_one_clear_failure() {
    let mut lab = Lab::start(PLENTY).await;
    let path = lab.model(&Synthetic::dense());
    let profile = lab.profile(0, &path).await.unwrap();
    let failure = lab.place("m", &profile, &[(0, 2..9)]).await.unwrap_err();
    assert_eq!(failure.kind(), FailureKind::Invalid);

    lab.model(&Synthetic { seed: 1, ..Synthetic::dense() });
    let failure = lab.place("m", &profile, &[(0, 0..4)]).await.unwrap_err();
    assert!(failure.message.contains("has changed"), "{failure}");
    fs::write(&path, "not a model, though long enough for one's first bytes").unwrap();
    assert!(lab.profile(0, &path).await.unwrap_err().message.contains("not a GGUF file"));
    fs::remove_file(&path).unwrap();
    assert_eq!(lab.profile(0, &path).await.unwrap_err().kind(), FailureKind::NotFound);
}

#[actix::test]
async fn other_weights_under_the_same_header_are_loaded_afresh() {
    let mut lab = Lab::start(PLENTY).await;
    let path = lab.model(&Synthetic::dense());
    let profile = lab.profile(0, &path).await.unwrap();
    let epoch = lab.place("m", &profile, &[(0, 0..4)]).await.unwrap();
    let before = lab.generate(epoch, 0).await;

    let start = Synthetic::dense().header().unwrap().data_offset() as usize;
    let original = fs::read(&path).unwrap();
    let other = fs::read(lab.model(&Synthetic { seed: 1, ..Synthetic::dense() })).unwrap();
    fs::write(&path, [&original[..start], &other[start..]].concat()).unwrap();
    let fresh = lab.place("n", &profile, &[(1, 0..4)]).await.unwrap();
    let expected = lab.generate(fresh, 1).await;
    assert_ne!(expected, before);
    let epoch = lab.place("m", &profile, &[(0, 0..4)]).await.unwrap();
    assert_eq!(lab.generate(epoch, 0).await, expected);
}
