//! A warm step through a stage's layers takes no memory from the allocator.

#![expect(unsafe_code, reason = "counting allocations takes an allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ops::ControlFlow;
use std::sync::Arc;

use covey_backend::KvType;
use covey_cpu::{Cpu, Isa};
use covey_model::{
    CacheLayout, Executor, ExecutorConfig, ExpertLocation, ForwardPass, Shares, Span, Step,
    Synthetic, Yield,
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

#[test]
fn a_warm_step_of_a_tensor_group_allocates_nothing() {
    for recipe in Synthetic::every_family() {
        let cpu = Arc::new(Cpu::new(1, Isa::best()).unwrap());
        let model = Arc::new(recipe.build().unwrap());
        let experts = ExpertLocation::WithLayer;
        let limits = ExecutorConfig { max_rows: 32, context: 128, experts, mtp: false };
        let layout = CacheLayout::simple(1);
        let shares = Shares::new(vec![1, 2]).unwrap();
        let mut ranks = [0, 1].map(|index| {
            let rank = shares.rank(index).unwrap();
            let mut executor =
                Executor::for_rank(cpu.clone(), model.clone(), limits, rank).unwrap();
            executor.load(0..3, |_, _| ControlFlow::Continue(())).unwrap();
            let kv = executor.new_kv(KvType::F16, &layout).unwrap();
            (executor, kv, ForwardPass::new(&*cpu))
        });
        let tables = &layout.simple_tables(&[0]);
        let mut allocations = |tokens: &[u32]| {
            let spans = &[Span { tokens, tables, ..Span::default() }];
            let before = ALLOCATIONS.get();
            for (executor, kv, pass) in &mut ranks {
                executor.begin(kv, &Step { spans, ..Step::default() }, pass).unwrap();
            }
            loop {
                let yields = ranks.each_mut().map(|(executor, kv, pass)| {
                    executor.advance(kv, pass, usize::MAX, |_| ()).unwrap()
                });
                if yields == [Yield::Done; 2] {
                    return ALLOCATIONS.get() - before;
                }
                for from in [0, 1] {
                    let [sender, (executor, kv, pass)] =
                        ranks.get_disjoint_mut([from, 1 - from]).unwrap();
                    while executor.prefetch(kv, pass) {}
                    executor.receive(pass, from, sender.2.outgoing().unwrap().bytes).unwrap();
                }
            }
        };
        let prompt: Vec<_> = (0..32).collect();
        for _ in 0..8 {
            allocations(&prompt);
        }
        let warm = [allocations(&[7]), allocations(&prompt[..4])];
        assert_eq!(warm, [0, 0], "{}", recipe.family.model_type);
    }
}
