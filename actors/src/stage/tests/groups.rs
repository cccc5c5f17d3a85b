//! Tensor groups of real shards and CPU runners, whose messages the test carries in seeded orders.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::ControlFlow,
};

use covey_backend::KvType;
use covey_proto::peer::{CacheOps, Gather, KeyedBlock, StageRank, StepLimits};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;
use crate::{ExpertCounts, stage::group::MAX_EARLY_PARTS};

/// The node of the engine, which holds no rank.
const ENGINE: u8 = 99;

/// Each stage's layers, with the node and the share of each of its ranks.
type Layout<'a> = &'a [(Range<u32>, &'a [(u8, u32)])];

fn node(n: u8) -> NodeId {
    NodeId::from_key([n; 32])
}

/// Shards on links that keep their order, in virtual time.
struct Bench {
    shards: BTreeMap<(NodeId, ShardKey), LoadedShard>,
    first_nodes: BTreeMap<Epoch, Vec<NodeId>>,
    links: BTreeMap<[NodeId; 2], VecDeque<Body>>,
    /// This node's compute thread takes no message.
    hung: Option<NodeId>,
    /// Every send between these two nodes fails.
    cut: Option<[NodeId; 2]>,
    results: Vec<StepResult>,
    counts: Arc<ExpertCounts>,
    now: Duration,
    rng: StdRng,
}

impl Bench {
    fn new(seed: u64) -> Self {
        Self {
            shards: BTreeMap::new(),
            first_nodes: BTreeMap::new(),
            links: BTreeMap::new(),
            hung: None,
            cut: None,
            results: Vec::new(),
            counts: Arc::new(ExpertCounts::new(1024)),
            now: Duration::ZERO,
            rng: StdRng::seed_from_u64(seed),
        }
    }

    /// Loads one more model, under an epoch of its own.
    fn load(&mut self, recipe: &Synthetic, layout: Layout<'_>) -> Epoch {
        let stage = |(layers, ranks): &(Range<u32>, &[(u8, u32)])| PlannedStage {
            first_layer: layers.start,
            end_layer: layers.end,
            ranks: ranks
                .iter()
                .map(|&(n, share)| StageRank::new(DeviceId::cpu(node(n)), share))
                .collect(),
        };
        let stages = layout.iter().map(stage).collect();
        let plan = Plan { stages, context: 256, cache_groups: cache_groups(), ..Plan::default() };
        let counter = self.first_nodes.len() as u64;
        let epoch = Epoch { term: 1, coordinator: Some(node(ENGINE)), counter };
        self.first_nodes.insert(epoch, plan.stages[0].nodes().collect());
        let assign = Assign {
            pipeline: Some(PipelineId::serving("m")),
            epoch: Some(epoch),
            plan: Some(plan.clone()),
            step_limits: Some(StepLimits { max_rows: 256, concurrent_steps: 2 }),
            kv_migration: None,
        };
        let weights = Arc::new(recipe.build().unwrap());
        let device = CpuDevice::new(Cpu::new(1, Isa::best()).unwrap());
        for node in plan.nodes() {
            let Change::Hold(own) = HeldAssignments::new(node).handle_assign(assign.clone()) else {
                panic!("a node of the plan holds nothing");
            };
            for assignment in own {
                let mut runner = device.new_runner(Arc::new(|| {}));
                let go_on = &mut |_, _| ControlFlow::Continue(());
                runner.load(Arc::clone(&weights) as _, &assignment.shard_config(), go_on).unwrap();
                let exports = assignment.open_kv(&mut *runner, KvType::F16, None).unwrap();
                let passes = runner.warm_up(assignment.concurrent_steps).unwrap();
                let counts = Arc::clone(&self.counts);
                let shard = LoadedShard::new(runner, &assignment, Some(exports), passes, counts);
                self.shards.insert((node, assignment.key()), shard);
            }
        }
        epoch
    }

    fn post(&mut self, from: NodeId, to: NodeId, body: impl Into<Body>) {
        self.links.entry([from, to]).or_default().push_back(body.into());
    }

    /// Sends a step as an engine does.
    fn submit(&mut self, step: Step) {
        let nodes = self.first_nodes[&step.epoch.unwrap()].clone();
        Step { requests: 1, ..step }
            .for_ranks(&nodes, |to, step| self.post(node(ENGINE), to, step));
    }

    /// Delivers messages, from links that are picked at random, until none can be delivered.
    fn settle(&mut self) {
        loop {
            let is_ready = |(link, queue): (&[NodeId; 2], &VecDeque<Body>)| {
                (!queue.is_empty() && Some(link[1]) != self.hung).then_some(*link)
            };
            let ready: Vec<_> = self.links.iter().filter_map(is_ready).collect();
            if ready.is_empty() {
                return;
            }
            let [from, to] = ready[self.rng.random_range(0..ready.len())];
            let body = self.links.get_mut(&[from, to]).unwrap().pop_front().unwrap();
            self.now += Duration::from_micros(10);
            let key = (to, ShardKey::of(&body));
            if let Body::StepResult(result) = body {
                self.results.push(result);
            } else if let Some(shard) = self.shards.get_mut(&key) {
                shard.handle_message(from, body, self.now);
                self.drive(key);
            } else if let Some(refusal) = Waiter::of(from, &body).outdated() {
                self.post(to, refusal.to, refusal.body);
            }
        }
    }

    fn drive(&mut self, key: (NodeId, ShardKey)) {
        let shard = self.shards.get_mut(&key).unwrap();
        loop {
            while let Some((Transmit { to, body }, waiter)) = shard.poll_transmit(self.now) {
                if self.cut.is_some_and(|cut| cut.contains(&key.0) && cut.contains(&to)) {
                    let failure = Failure::new(FailureKind::Unavailable, "no link");
                    shard.handle_send_failure(to, waiter, failure, self.now);
                } else {
                    self.links.entry([key.0, to]).or_default().push_back(body);
                }
            }
            if !shard.compute(self.now) {
                break;
            }
        }
        if shard.is_reply_due() {
            shard.use_idle_time();
        }
    }

    fn pass_seconds(&mut self, seconds: u32) {
        for _ in 0..seconds {
            self.now += Duration::from_secs(1);
            let keys: Vec<_> = self.shards.keys().copied().collect();
            for key in keys {
                if Some(key.0) != self.hung {
                    self.shards.get_mut(&key).unwrap().handle_timeout(self.now);
                    self.drive(key);
                }
            }
            self.settle();
        }
    }

    /// Sends three chunks that score a prompt, and three steps of one token, all at once.
    fn submit_prompt(&mut self, epoch: Epoch) {
        let text: Vec<u32> = (0..140).map(|n| n * 7 % 256).collect();
        for rows in [0..50, 50..100, 100..135, 135..136, 136..137, 137..138] {
            let mut step = step(epoch, rows.start as u32, &text[rows.clone()]);
            if let Some(peer::span::Readout::TokenReadout(readout)) = &mut step.spans[0].readout {
                readout.scored = text[rows.start + 1..=rows.end].to_vec();
            }
            self.submit(step);
        }
    }

    /// What an epoch's steps have given, in order. None may have failed, and none may still wait.
    fn answers(&mut self, epoch: Epoch) -> Vec<peer::SpanResult> {
        self.settle();
        self.assert_idle();
        let own = self.results.iter().filter(|result| result.epoch == Some(epoch));
        let spans = |result: &StepResult| {
            assert_eq!(result.failure, None);
            result.spans.clone()
        };
        own.flat_map(spans).collect()
    }

    /// Checks that no shard waits for anything, once the last roll call has been answered.
    fn assert_idle(&mut self) {
        self.pass_seconds(6);
        for (_, shard) in self.shards.iter().filter(|((node, _), _)| Some(*node) != self.hung) {
            assert_eq!((shard.is_reply_due(), shard.next_deadline()), (false, None));
        }
    }

    /// The message of the one result that has come, which is a failure.
    fn only_failure(&mut self) -> String {
        self.settle();
        self.assert_idle();
        assert_eq!(self.results.len(), 1);
        self.results.remove(0).failure.unwrap().message
    }
}

const TRIO: Layout<'_> = &[(0..4, &[(0, 1), (1, 2), (2, 1)])];

/// One node's answers to the prompt, and how often it chose each expert.
fn alone(recipe: &Synthetic) -> (Vec<peer::SpanResult>, peer::ExpertUsage) {
    let mut bench = Bench::new(0);
    let epoch = bench.load(recipe, &[(0..4, &[(0, 1)])]);
    bench.submit_prompt(epoch);
    let answers = bench.answers(epoch);
    assert_eq!(answers.len(), 6);
    (answers, bench.counts.usage())
}

#[test]
fn groups_give_one_nodes_bits_and_expert_counts_in_any_order_of_arrival() {
    let layouts: [Layout<'_>; 4] = [
        &[(0..4, &[(0, 1), (1, 1)])],
        &[(0..4, &[(4, 3), (1, 1), (2, 5), (3, 1), (0, 2)])],
        &[(0..1, &[(0, 2), (1, 1)]), (1..3, &[(2, 1)]), (3..4, &[(1, 1), (2, 1), (0, 3)])],
        &[(0..2, &[(0, 1), (1, 1)]), (2..4, &[(1, 1), (0, 2)])],
    ];
    for recipe in [Synthetic::dense(), Synthetic::moe()] {
        let expected = alone(&recipe);
        for (seed, layout) in (0..).zip(layouts) {
            let mut bench = Bench::new(seed);
            let epoch = bench.load(&recipe, layout);
            bench.submit_prompt(epoch);
            assert!((bench.answers(epoch), bench.counts.usage()) == expected, "{layout:?}");
            let gathers = &bench.results[0].stats.as_ref().unwrap().gathers;
            for (cost, (_, ranks)) in gathers.iter().zip(layout) {
                assert_eq!([cost.wait_us > 0, cost.bytes() > 0], [ranks.len() > 1; 2]);
            }
        }
    }
}

#[test]
fn two_models_whose_groups_share_nodes_both_finish() {
    let recipes = [Synthetic::dense(), Synthetic::moe()];
    let mut bench = Bench::new(0);
    let first = bench.load(&recipes[0], TRIO);
    let second = bench.load(&recipes[1], &[(0..4, &[(2, 1), (1, 1), (0, 1)])]);
    bench.submit_prompt(first);
    // One node hears of the second model's steps before the first one's.
    let held_back = bench.links.remove(&[node(ENGINE), node(1)]).unwrap();
    bench.submit_prompt(second);
    bench.links.get_mut(&[node(ENGINE), node(1)]).unwrap().extend(held_back);
    for (epoch, recipe) in [first, second].into_iter().zip(&recipes) {
        assert!(bench.answers(epoch) == alone(recipe).0);
    }
}

#[test]
fn a_second_step_computes_while_the_first_waits_but_stays_behind_it() {
    let mut bench = Bench::new(0);
    let epoch = bench.load(&Synthetic::dense(), &[(0..4, &[(0, 1), (1, 1)])]);
    bench.submit_prompt(epoch);
    let mut steps_of_parts = Vec::new();
    while bench.results.is_empty() {
        bench.hung = Some(node(1));
        bench.settle();
        for body in bench.links.get(&[node(0), node(1)]).into_iter().flatten() {
            let Body::Gather(gather) = body else { panic!("a rank sent its peer {body:?}") };
            steps_of_parts.push(gather.step);
        }
        bench.hung = Some(node(0));
        bench.settle();
    }
    assert_eq!(steps_of_parts[0], 0);
    assert!(steps_of_parts.windows(2).any(|pair| pair == [50, 0]), "{steps_of_parts:?}");
}

#[test]
fn a_step_that_one_rank_refuses_ends_on_all_with_one_result() {
    for culprit in 0..3 {
        let mut bench = Bench::new(culprit.into());
        let epoch = bench.load(&Synthetic::dense(), TRIO);
        for n in 0..3 {
            let token = if n == culprit { u32::MAX } else { 1 };
            bench.post(node(ENGINE), node(n), step(epoch, 0, &[token]));
        }
        assert!(bench.only_failure().contains("vocabulary"));
        bench.submit(step(epoch, 0, &[1]));
        assert!(bench.only_failure().contains("out of order"));
    }
}

#[test]
fn the_parts_of_failed_steps_do_not_pile_up() {
    let mut bench = Bench::new(0);
    let epoch = bench.load(&Synthetic::dense(), TRIO);
    let failures = 2 * MAX_EARLY_PARTS as u64;
    for id in 0..failures {
        for (n, token) in [(0, 1), (1, 1), (2, u32::MAX)] {
            bench.post(node(ENGINE), node(n), Step { id, ..step(epoch, 0, &[token]) });
        }
        bench.only_failure();
    }
    bench.submit(Step { id: failures, ..step(epoch, 0, &[1]) });
    assert!(bench.answers(epoch)[0].sampled.is_some());
}

#[test]
fn only_the_rank_that_samples_decodes_the_sampler_input() {
    let mut bench = Bench::new(0);
    let epoch = bench.load(&Synthetic::dense(), TRIO);
    for garbled_ranks in [1..3, 0..1] {
        for n in 0..3 {
            let mut step = Step { id: (5 - garbled_ranks.start).into(), ..step(epoch, 0, &[1]) };
            if let Some(peer::span::Readout::TokenReadout(readout)) = &mut step.spans[0].readout
                && garbled_ranks.contains(&n)
            {
                readout.sampler_input = vec![0xff].into();
            }
            bench.post(node(ENGINE), node(n), step);
        }
        bench.settle();
    }
    assert!(bench.results.remove(0).spans[0].sampled.is_some());
    assert!(bench.only_failure().contains("sampler input"));
}

#[test]
fn a_part_that_is_malformed_or_one_of_too_many_fails_the_step_and_a_strangers_is_dropped() {
    for (sender, parts, reason) in [(7, 40, None), (1, 1, Some("")), (1, 40, Some("far ahead"))] {
        let mut bench = Bench::new(0);
        let epoch = bench.load(&Synthetic::dense(), TRIO);
        for index in 0..parts {
            let payload = vec![0; 3].into();
            let part = Gather { epoch: Some(epoch), index, payload, ..Gather::default() };
            bench.post(node(sender), node(2), part);
        }
        bench.settle();
        bench.submit(step(epoch, 0, &[1]));
        match reason {
            Some(reason) => assert!(bench.only_failure().contains(reason)),
            None => assert_eq!(bench.answers(epoch).len(), 1),
        }
    }
}

#[test]
fn a_cut_link_or_a_rank_with_another_plan_ends_the_step_at_once() {
    let mut bench = Bench::new(0);
    let epoch = bench.load(&Synthetic::dense(), TRIO);
    bench.cut = Some([node(1), node(2)]);
    bench.submit(step(epoch, 0, &[1]));
    assert_eq!(bench.only_failure(), "no link");

    bench.cut = None;
    bench.shards.retain(|&(holder, _), _| holder != node(2));
    bench.submit(step(epoch, 1, &[1]));
    bench.settle();
    bench.assert_idle();
    let failure = bench.results[0].failure.as_ref().unwrap();
    assert!(failure.message.contains("plan has changed"), "{failure}");
}

#[test]
fn the_rank_that_hangs_is_blamed_and_not_one_that_waits_for_it() {
    for hung in 0..3 {
        let mut bench = Bench::new(hung.into());
        let epoch = bench.load(&Synthetic::dense(), TRIO);
        bench.submit(step(epoch, 0, &[1]));
        // The rank's first part reaches only one of its peers, which then waits for both others.
        let lagging = [node(hung), node((hung + 1) % 3)];
        let Some(body) = bench.links.get_mut(&[node(ENGINE), node(hung)]).unwrap().pop_front()
        else {
            panic!("a rank got no step");
        };
        let key = (node(hung), ShardKey::of(&body));
        bench.shards.get_mut(&key).unwrap().handle_message(node(ENGINE), body, bench.now);
        bench.drive(key);
        bench.links.remove(&lagging).unwrap();
        bench.hung = Some(node(hung));
        bench.settle();

        bench.pass_seconds(40);
        assert_eq!(bench.results, []);
        bench.pass_seconds(10);
        bench.assert_idle();
        assert_eq!(bench.results.len(), if hung == 0 { 2 } else { 1 });
        assert!(bench.results.iter().all(|result| result.stalled_node == Some(node(hung))));
    }
}

#[test]
fn a_first_rank_that_hangs_after_its_peers_have_ended_the_step_is_blamed_too() {
    let mut bench = Bench::new(0);
    let epoch = bench.load(&Synthetic::dense(), &[(0..4, &[(0, 1), (1, 1)])]);
    bench.submit(step(epoch, 0, &[1]));
    let second = (node(1), ShardKey { epoch, stage: Some(0) });
    loop {
        bench.hung = Some(node(0));
        bench.settle();
        if !bench.shards[&second].is_reply_due() {
            break;
        }
        bench.hung = Some(node(1));
        bench.settle();
    }
    bench.pass_seconds(50);
    assert_eq!(bench.results[0].stalled_node, Some(node(0)));
    assert!(bench.only_failure().contains("did not answer"));
}

#[test]
fn a_rank_that_is_only_late_is_not_blamed() {
    let mut bench = Bench::new(0);
    let epoch = bench.load(&Synthetic::dense(), TRIO);
    bench.submit(step(epoch, 0, &[1]));
    let late = bench.links.remove(&[node(ENGINE), node(1)]).unwrap();
    bench.settle();
    bench.pass_seconds(100);
    bench.links.insert([node(ENGINE), node(1)], late);
    assert_eq!(bench.answers(epoch).len(), 1);
}

#[test]
fn an_import_ends_only_when_every_rank_has_ended_it_and_any_ranks_failure_counts() {
    let mut bench = Bench::new(0);
    let epoch = bench.load(&Synthetic::dense(), TRIO);
    let imports = vec![KeyedBlock { group: 0, block: 0, key: vec![1; 32].into() }];
    let cache_ops = Some(CacheOps { imports, ..CacheOps::default() });
    bench.submit(Step { epoch: Some(epoch), cache_ops, ..Step::default() });
    for n in 0..3 {
        bench.settle();
        assert_eq!(bench.results, []);
        let key = (node(n), ShardKey { epoch, stage: Some(0) });
        let shard = bench.shards.get_mut(&key).unwrap();
        while let Some(fetch) = shard.poll_fetch() {
            let block = vec![0; fetch.query.heads.len() * shard.runner().head_bytes(0, 0)];
            let lost = Failure::new(FailureKind::NotFound, "lost");
            shard.handle_fetched(fetch.id, if n == 2 { Err(lost) } else { Ok(vec![block.into()]) });
        }
        bench.drive(key);
    }
    assert_eq!(bench.answers(epoch), []);
    assert_eq!(bench.results[0].import_failure.as_ref().unwrap().message, "lost");
}
