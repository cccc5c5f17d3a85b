//! Checks every kernel against the scalar reference, and what a step may cost. The tests run on the
//! first adapter, which in CI is lavapipe.

mod kernels;
mod steps;

use std::sync::{Arc, LazyLock};

use crate::*;

const MEMORY_BYTES: u64 = 256 << 20;

fn adapter() -> Adapter {
    adapters().into_iter().next().expect("the machine has a GPU or a software renderer")
}

/// Returns one device with every optional feature, and one with none.
fn devices() -> &'static [Arc<WgpuDevice>; 2] {
    static DEVICES: LazyLock<[Arc<WgpuDevice>; 2]> = LazyLock::new(|| {
        let adapter = adapter();
        let all = Features { subgroups: true, f16: true, packed_dot: true };
        let options = Options { features: all, ..adapter.options(MEMORY_BYTES) };
        [options, Options { features: Features::default(), ..options }]
            .map(|options| adapter.open(options).unwrap())
    });
    &DEVICES
}
