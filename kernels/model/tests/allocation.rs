//! A warm step through a stage's layers takes no memory from the allocator.

#![expect(unsafe_code, reason = "counting allocations takes an allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ops::ControlFlow;
use std::sync::Arc;

use covey_backend::KvType;
use covey_cpu::{Cpu, Isa};
use covey_model::{
    CacheLayout, Executor, ExecutorConfig, ExpertLocation, ForwardPass, Span, Step, Synthetic,
};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: all requests go to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_warm_step_allocates_nothing() {
    for recipe in Synthetic::every_family() {
        let cpu = Cpu::new(1, Isa::best()).unwrap();
        let model = recipe.build().unwrap();
        let limits = ExecutorConfig {
            max_rows: 32,
            context: 128,
            experts: ExpertLocation::WithLayer,
            mtp: false,
        };
        let mut pass = ForwardPass::new(&cpu);
        let mut executor = Executor::new(Arc::new(cpu), Arc::new(model), limits).unwrap();
        executor.load(0..3, |_, _| ControlFlow::Continue(())).unwrap();
        let layout = CacheLayout::simple(1);
        let tables = &layout.simple_tables(&[0]);
        let mut kv = executor.new_kv(KvType::F16, &layout).unwrap();
        let mut allocations = |position, tokens: &[u32]| {
            let spans = &[Span { position, tokens, tables, ..Span::default() }];
            let before = ALLOCATIONS.get();
            executor.run(&mut kv, &Step { spans, ..Step::default() }, &mut pass).unwrap();
            ALLOCATIONS.get() - before
        };
        let prompt: Vec<_> = (0..32).collect();
        assert!(allocations(0, &prompt) > 0);
        // Buffers change places, so each takes a few steps to reach its largest size.
        for _ in 0..8 {
            allocations(0, &prompt);
        }
        let warm = [allocations(32, &[7]), allocations(33, &prompt[..4])];
        assert_eq!(warm, [0, 0], "{}", recipe.family.model_type);
    }
}
