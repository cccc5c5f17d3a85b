//! Runs stages whose experts are on an expert worker, or on disk.

use covey_formats::BlockType;
use covey_proto::peer::{ExpertCall, ExpertGroup, ExpertGroupMember, ExpertHits, ExpertShare};

use super::*;

impl Lab {
    /// Holds the experts apart in the plans from now on. Each of `stages` calls all of the `holders`.
    /// Each holder has every expert, and memory for this `share` of them, but for at least two.
    pub(super) fn hold_apart(
        &mut self,
        profile: &ModelProfile,
        stages: &[usize],
        holders: &[usize],
        share: f64,
    ) {
        let layers = || profile.layers.iter().filter_map(|layer| layer.experts);
        let bytes: u64 = layers().map(|layer| u64::from(layer.count) * layer.bytes).sum();
        let shares = holders.iter().map(|&node| ExpertShare {
            node: Some(self.nodes[node].id()),
            experts: (0..layers().map(|layer| layer.count).sum()).collect(),
            cache_bytes: (bytes as f64 * share) as u64,
            device: 0,
        });
        let expert_group = |stage: &usize| {
            let nodes = [stage].into_iter().chain(holders.iter().filter(|node| *node != stage));
            let member = |&node: &usize| Some(self.nodes[node].id());
            ExpertGroup {
                members: nodes
                    .map(member)
                    .map(|node| ExpertGroupMember { node, ..Default::default() })
                    .collect(),
            }
        };
        let shares = shares.collect();
        let expert_groups = stages.iter().map(expert_group).collect();
        self.experts =
            Some(ExpertPlan { shares, expert_groups, heat: Vec::new(), is_forced: true });
    }

    fn take_hits(&mut self, node: usize) -> ExpertHits {
        let id = Some(self.nodes[node].id());
        self.stats.hits.extract_if(.., |hits| hits.node == id).next().unwrap()
    }
}

#[actix::test]
async fn any_memory_for_experts_on_a_stage_and_a_worker_gives_the_bits_of_one_stage() {
    let floats = Synthetic { weights: BlockType::F16, ..Synthetic::moe() };
    let mut lab = Lab::start(PLENTY).await;
    for recipe in Synthetic::every_moe_family().chain([floats]) {
        let family = recipe.family.model_type;
        let profile = lab.profile(0, &lab.model(&recipe)).await.unwrap();
        let layers = profile.layers.len() as u32;
        let one = &[(0, 0..layers)][..];
        let two = &[(0, 0..2), (1, 2..layers)][..];
        lab.experts = None;
        let epoch = lab.place("m", &profile, one).await.unwrap();
        let expected = lab.generate(epoch, 0).await;
        let selections = lab.take_hits(0).selections();

        for (cut, holders) in [(one, &[0][..]), (one, &[0, 1]), (two, &[0, 1])] {
            for share in [0.0, 0.4, 1.0] {
                let case = format!("{family}, {cut:?}, {holders:?}, {share}");
                lab.hold_apart(&profile, &[0, 1][..cut.len()], holders, share);
                let epoch = lab.place("m", &profile, cut).await.unwrap();
                assert_eq!(lab.generate(epoch, 0).await, expected, "{case}");
                let hits: Vec<_> = holders.iter().map(|&node| lab.take_hits(node)).collect();
                assert_eq!(
                    hits.iter().map(ExpertHits::selections).sum::<u64>(),
                    selections,
                    "{case}"
                );
                assert_eq!(hits.iter().any(|hits| hits.missed > 0), share < 1.0, "{case}");
            }
        }
    }
}

#[actix::test]
async fn a_machine_that_runs_short_takes_the_experts_memory_and_gives_it_back() {
    let mut lab = Lab::start(PLENTY).await;
    let profile = lab.profile(0, &lab.model(&Synthetic::moe())).await.unwrap();
    lab.hold_apart(&profile, &[0], &[0], 1.0);
    let epoch = lab.place("m", &profile, &[(0, 0..4)]).await.unwrap();
    let expected = lab.generate(epoch, 0).await;
    assert_eq!(lab.take_hits(0).missed, 0);
    for (headroom_bytes, misses) in [(i64::MIN, true), (i64::MAX, false)] {
        lab.headroom_bytes.store(headroom_bytes, Ordering::Relaxed);
        let adapted = async {
            loop {
                assert_eq!(lab.generate(epoch, 0).await, expected);
                if (lab.take_hits(0).missed > 0) == misses {
                    break;
                }
            }
        };
        patiently(adapted).await;
    }
}

#[actix::test]
async fn a_failed_read_on_a_stage_or_a_worker_fails_the_step_and_names_the_file() {
    for holders in [&[0][..], &[0, 1]] {
        let mut lab = Lab::start(PLENTY).await;
        let path = lab.model(&Synthetic::moe());
        let profile = lab.profile(0, &path).await.unwrap();
        lab.hold_apart(&profile, &[0], holders, 1.0);
        lab.experts.as_mut().unwrap().shares.last_mut().unwrap().cache_bytes = 0;
        let epoch = lab.place("m", &profile, &[(0, 0..4)]).await.unwrap();
        let file = fs::File::options().write(true).open(&path).unwrap();
        file.set_len(file.metadata().unwrap().len() / 2).unwrap();
        lab.send(0, step(epoch, 0, &[1, 2, 3]));
        let failure = lab.result().await.failure.unwrap();
        assert!(failure.message.contains(path.to_str().unwrap()), "{failure}");
    }
}

#[actix::test]
async fn malformed_calls_leave_a_worker_unharmed() {
    let mut lab = Lab::start(PLENTY).await;
    let profile = lab.profile(0, &lab.model(&Synthetic::moe())).await.unwrap();
    lab.hold_apart(&profile, &[0], &[0, 1], 1.0);
    let epoch = lab.place("m", &profile, &[(0, 0..4)]).await.unwrap();
    let expected = lab.generate(epoch, 0).await;
    let row = 4 * profile.hidden_size as usize;
    for (bytes, experts, sources) in [
        (row, vec![u32::MAX], vec![0]),
        (row, vec![0], vec![1]),
        (row, vec![0, 1], vec![0]),
        (4, vec![0], vec![0]),
    ] {
        let epoch = Some(epoch);
        let rows = vec![0; bytes].into();
        lab.send(
            1,
            ExpertCall { epoch, id: u64::MAX, rows, experts, sources, ..Default::default() },
        );
    }
    assert_eq!(lab.generate(epoch, 0).await, expected);
}
