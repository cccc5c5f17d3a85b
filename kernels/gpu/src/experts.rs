//! MoE routing, and the sum of the experts' outputs. Neither needs the host to know which experts
//! were selected.

use std::sync::{Mutex, MutexGuard, PoisonError};

use covey_backend::{Combine, Gating, Route, Router, RouterVectors};

use crate::buffer::Buffer;
use crate::command::{Cost, Dispatch, Location, Pending, params};
use crate::kernel::{Accumulation, Kernel, MAX_EXPERTS, NONE};
use crate::matmul::Routing;
use crate::recorder::Recorder;

/// The experts chosen for each row.
#[derive(Default)]
pub struct Routes {
    /// Each choice's expert, and the bits of its weight.
    choices: Buffer,
    top_k: usize,
    experts: usize,
    results: Mutex<Results>,
}

/// The selected experts' outputs. They are kept with the routes, since other steps may run before
/// they are combined.
#[derive(Default)]
pub(crate) struct Results {
    /// The outputs from this device. There is a row for each slot, but only the slots whose experts
    /// are on this device are computed.
    pub own: Buffer,
    /// The outputs of the other slots, in order, which come from the host.
    from_host: Buffer,
}

/// Routes that reach the host with the next wait.
#[derive(Debug)]
pub struct PendingRoutes {
    pending: Pending,
    experts: usize,
}

impl Routes {
    pub(crate) fn routing(&self) -> Routing<'_> {
        Routing { choices: &self.choices, top_k: self.top_k }
    }

    pub(crate) fn results(&self) -> MutexGuard<'_, Results> {
        self.results.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Panics unless these are routes of `input` to `experts` experts.
    pub(crate) fn assert_fits(&self, input: &Buffer, experts: usize) {
        assert_eq!((self.choices.rows, self.experts), (input.rows, experts), "the routes fit");
    }
}

impl Recorder {
    pub fn route(
        &mut self,
        router: Router,
        RouterVectors { bias, scales }: RouterVectors<&Buffer>,
        logits: &Buffer,
        routes: &mut Routes,
    ) {
        let Router { top_k, gating, scale, groups, kept_groups } = router;
        let experts = logits.columns;
        assert!(experts <= MAX_EXPERTS, "a workgroup has room for the scores");
        assert!((1..=experts).contains(&top_k), "a router chooses some of its experts");
        routes.top_k = top_k;
        routes.experts = experts;
        self.reshape(&mut routes.choices, logits.rows, 2 * top_k);
        let (is_sigmoid, divisor) = match gating {
            Gating::Sigmoid { normalised } => (true, u32::from(normalised)),
            Gating::SoftmaxOfTopK => (false, 1),
            Gating::Softmax => (false, 2),
        };
        self.dispatch(Dispatch {
            kernel: Kernel::Route,
            inputs: &[Some(logits), bias, scales].map(|buffer| buffer.and_then(Buffer::memory)),
            outputs: &[routes.choices.memory()],
            params: params![
                experts,
                top_k,
                groups,
                kept_groups,
                is_sigmoid,
                divisor,
                scale,
                bias.is_some(),
                scales.is_some(),
            ],
            workgroups: [1, logits.rows, 1],
            cost: Cost::of_buffers([logits]),
        });
    }

    pub fn request_routes(&mut self, routes: &Routes) -> PendingRoutes {
        PendingRoutes { pending: self.request(&routes.choices), experts: routes.experts }
    }

    /// Waits for the routes. Every choice is an expert that exists, whatever the device has done.
    pub fn collect_routes(&mut self, routes: &PendingRoutes, choices: &mut Vec<Route>) {
        let route = |&[expert, weight]: &[u32; 2]| Route {
            expert: expert.min(routes.experts as u32 - 1),
            weight: f32::from_bits(weight),
        };
        choices.clear();
        choices.extend(
            self.collect(&routes.pending).unwrap_or_default().as_chunks().0.iter().map(route),
        );
        choices.resize(routes.pending.len / 2, Route { expert: 0, weight: f32::NAN });
    }

    /// Combines expert outputs that are all on the device.
    pub fn combine_own_experts(&mut self, routes: &Routes, combine: Combine, output: &mut Buffer) {
        let results = &*routes.results();
        self.dispatch_combine(routes, results, NONE, results.own.columns, combine, output);
    }

    /// Combines the expert outputs that are on the device with the host's for all the other slots.
    pub fn combine_experts(
        &mut self,
        routes: &Routes,
        own_slots: &[u32],
        host: &[f32],
        combine: Combine,
        output: &mut Buffer,
    ) {
        let results = &mut *routes.results();
        let slots = routes.choices.rows * routes.top_k;
        let columns = host.len() / slots;
        let mut places = vec![0; slots];
        for &slot in own_slots {
            places[slot as usize] = NONE;
        }
        for (place, row) in places.iter_mut().filter(|place| **place != NONE).zip(0..) {
            *place = row;
        }
        self.reshape(&mut results.from_host, slots, columns);
        if let Some(memory) = results.from_host.memory.clone() {
            let rows = host.chunks(columns).zip(&places).filter(|(_, place)| **place != NONE);
            self.upload(
                rows.map(|(row, _)| bytemuck::cast_slice(row)),
                Location::Device(memory, 0),
            );
        }
        let places = self.table(&places);
        self.dispatch_combine(routes, results, places, columns, combine, output);
    }

    fn dispatch_combine(
        &mut self,
        Routes { choices, top_k, .. }: &Routes,
        Results { own, from_host, .. }: &Results,
        places: u32,
        columns: usize,
        combine: Combine,
        output: &mut Buffer,
    ) {
        self.prepare_output(combine, output, choices.rows, columns);
        let Accumulation { adds, scale } = combine.into();
        let params = params![columns, *top_k, places, adds, scale];
        self.by_rows(Kernel::CombineExperts, [choices, own, from_host], output, columns, params);
    }
}
