//! Blocks that move from one node to another by export and import.

use covey_proto::peer::{CacheOps, KeyedBlock, KvMigration};

use super::*;

/// Two stages that hold a prompt of 150 tokens, and have exported both of its pages.
struct Exported {
    lab: Lab,
    profile: ModelProfile,
    epoch: Epoch,
    /// The result of the step that follows the prompt.
    expected: StepResult,
}

fn pages() -> Vec<KeyedBlock> {
    let keyed = |block| KeyedBlock { group: 0, block, key: vec![block as u8; 32].into() };
    [3, 1].map(keyed).into()
}

impl Lab {
    async fn run(&mut self, step: Step) -> StepResult {
        self.send(0, step);
        let result = self.result().await;
        assert_eq!(result.failure, None);
        result
    }

    async fn run_ops(&mut self, epoch: Epoch, ops: CacheOps) -> Option<Failure> {
        let step = Step { epoch: Some(epoch), cache_ops: Some(ops), ..Step::default() };
        self.run(step).await.import_failure
    }
}

impl Exported {
    async fn new() -> Self {
        let mut lab = Lab::start(PLENTY).await;
        let profile = lab.profile(0, &lab.model(&Synthetic::dense())).await.unwrap();
        let epoch = lab.place("m", &profile, &[(0, 0..2), (1, 2..4)]).await.unwrap();
        lab.run(step(epoch, 0, &(0..150).collect::<Vec<_>>())).await;
        let expected = lab.run(step(epoch, 150, &[7])).await;
        let exports = CacheOps { exports: pages(), ..CacheOps::default() };
        assert_eq!(lab.run_ops(epoch, exports).await, None);
        Self { lab, profile, epoch, expected }
    }

    /// Gives the first node all layers. The second keeps its stage of the old plan.
    async fn move_layers(&mut self, has_imports: bool) -> Result<(), Failure> {
        self.lab.kv_migration = Some(KvMigration { epoch: Some(self.epoch), has_imports });
        self.epoch = self.lab.place("m", &self.profile, &[(0, 0..4)]).await?;
        Ok(())
    }

    async fn import(&mut self) -> Option<Failure> {
        let sources = vec![self.lab.nodes[1].id()];
        let imports = CacheOps { imports: pages(), sources, ..CacheOps::default() };
        self.lab.run_ops(self.epoch, imports).await
    }
}

#[actix::test]
async fn a_stage_keeps_its_own_layers_and_imports_its_new_ones() {
    let mut old = Exported::new().await;
    old.move_layers(true).await.unwrap();
    // The donor has only the moved layers, so a fetch of any other would fail.
    assert_eq!(old.import().await, None);
    assert_eq!(old.lab.run(step(old.epoch, 150, &[7])).await.spans, old.expected.spans);
}

#[actix::test]
async fn a_block_that_was_written_after_its_export_cannot_be_imported() {
    let mut old = Exported::new().await;
    old.lab.run(step(old.epoch, 150, &[8])).await;
    old.move_layers(true).await.unwrap();
    assert!(old.import().await.unwrap().message.contains("no node has"));
    // The stage is sound, and can compute the sequence again.
    old.lab.run(step(old.epoch, 0, &(0..150).collect::<Vec<_>>())).await;
    assert_eq!(old.lab.run(step(old.epoch, 150, &[7])).await.spans, old.expected.spans);
}

#[actix::test]
async fn a_stage_that_lacks_kv_which_no_import_will_bring_fails_to_load() {
    let failure = Exported::new().await.move_layers(false).await.unwrap_err();
    assert!(failure.message.contains("no longer there"), "{failure}");
}
