//! The first rank of a tensor group of two, whose peer the fuzzer plays.

use std::{ops::ControlFlow, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use bytes::Bytes;
use covey_actors::{Change, ExpertCounts, HeldAssignments, LoadedShard};
use covey_backend::KvType;
use covey_cpu::{Cpu, Isa};
use covey_device::{CpuDevice, Device};
use covey_model::Synthetic;
use covey_proto::{Body, DeviceId, NodeId, PipelineId, peer::*};

pub struct Rank {
    shard: LoadedShard,
    last_step: u64,
    now: Duration,
    /// The part that the rank last sent in a step's first gather. Its peer's has the same length.
    first_part: Bytes,
}

fn node(rank: u8) -> NodeId {
    NodeId::from_key([rank; 32])
}

impl Rank {
    pub fn load(model: &Synthetic) -> Result<Self> {
        let ranks = [0, 1].map(|rank| StageRank::new(DeviceId::cpu(node(rank)), 1)).into();
        let plan = Plan {
            stages: vec![PlannedStage { first_layer: 0, end_layer: model.layers, ranks }],
            context: 256,
            cache_groups: vec![CacheGroup { blocks: 4, ..Default::default() }],
            ..Default::default()
        };
        let assign = Assign {
            pipeline: Some(PipelineId::serving("m")),
            epoch: Some(Epoch::default()),
            plan: Some(plan),
            ..Default::default()
        };
        let Change::Hold(shards) = HeldAssignments::new(node(0)).handle_assign(assign) else {
            bail!("the rank was not assigned");
        };
        let mut runner = CpuDevice::new(Cpu::new(1, Isa::best())?).new_runner(Arc::new(|| {}));
        let go_on = &mut |_, _| ControlFlow::Continue(());
        runner.load(Arc::new(model.build()?), &shards[0].shard_config(), go_on)?;
        let exports = shards[0].open_kv(&mut *runner, KvType::F16, None)?;
        let passes = runner.warm_up(1)?;
        let counts = Arc::new(ExpertCounts::new(1024));
        let shard = LoadedShard::new(runner, &shards[0], Some(exports), passes, counts);
        Ok(Self { shard, last_step: 0, now: Duration::ZERO, first_part: Bytes::new() })
    }

    pub fn first_part(&self) -> Bytes {
        self.first_part.clone()
    }

    /// Begins a step, gives it `gather` as the peer's message for each of its first few gathers, and
    /// then aborts it. Whatever the message, the step must have exactly one result.
    pub fn take(&mut self, step: Step, gather: Gather) {
        self.last_step += 1;
        let id = self.last_step;
        let mut results = self.deliver(Step { id, ..step }.into());
        // A part that fits no gather of this step is kept, and must go when the step ends.
        for ahead in 0..4 {
            let index = gather.index.wrapping_add(ahead);
            results += self.deliver(Gather { step: id, index, ..gather.clone() }.into());
        }
        self.now += Duration::from_secs(6);
        self.shard.handle_timeout(self.now);
        let signal = Some(gather::Signal::Abort(gather::Abort::default()));
        results += self.deliver(Gather { step: id, signal, ..Gather::default() }.into());
        assert_eq!((results, self.shard.next_deadline()), (1, None));
    }

    /// Hands over a message of the peer, and returns how many results follow from it.
    fn deliver(&mut self, body: Body) -> usize {
        self.shard.handle_message(node(1), body, self.now);
        let mut results = 0;
        loop {
            while let Some((transmit, _)) = self.shard.poll_transmit(self.now) {
                match transmit.body {
                    Body::StepResult(_) => results += 1,
                    Body::Gather(Gather { index: 0, signal: None, payload, .. }) => {
                        self.first_part = payload;
                    }
                    _ => {}
                }
            }
            if !self.shard.compute(self.now) {
                return results;
            }
        }
    }
}
