//! Routing, and the experts that follow it. Neither needs the host to know what was chosen.

use std::sync::{Mutex, MutexGuard, PoisonError};

use covey_backend::{Combine, Gating, Route, Router, RouterVectors};

use crate::buffer::Buffer;
use crate::kernel::{Kernel, MAX_EXPERTS, NONE};
use crate::products::Routing;
use crate::recorder::{Cost, Dispatch, Pending, Place, Recorder, params};

/// The experts chosen for each row.
#[derive(Default)]
pub struct Routes {
    /// For each choice, its expert and the bits of its weight.
    choices: Buffer,
    top_k: usize,
    experts: usize,
    results: Mutex<Results>,
}

/// What the chosen experts have made of their rows. It is kept with the routes, since other steps
/// may run before it is mixed.
#[derive(Default)]
pub(crate) struct Results {
    /// From this device: a row for each slot, of which only some may be computed.
    pub own: Buffer,
    /// The other slots' rows, in order.
    foreign: Buffer,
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
            inputs: &[Some(logits), bias, scales].map(|it| it.and_then(Buffer::block)),
            outputs: &[routes.choices.block()],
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

    /// Each choice is an expert that there is, whatever the device has done.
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

    /// Mixes results that are all on the device.
    pub fn mix_own(&mut self, routes: &Routes, combine: Combine, output: &mut Buffer) {
        let results = &*routes.results();
        self.weigh(routes, (results, NONE), results.own.columns, combine, output);
    }

    /// Mixes the results that are on the device in `own_slots` with the host's for all other slots.
    pub fn mix(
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
        own_slots.iter().for_each(|&slot| places[slot as usize] = NONE);
        places.iter_mut().filter(|place| **place != NONE).zip(0..).for_each(|(it, row)| *it = row);
        self.reshape(&mut results.foreign, slots, columns);
        if let Some(block) = results.foreign.block.clone() {
            let rows = host.chunks(columns).zip(&places).filter(|(_, place)| **place != NONE);
            self.upload(rows.map(|(row, _)| bytemuck::cast_slice(row)), Place::Block(block, 0));
        }
        let places = self.table(&places);
        self.weigh(routes, (results, places), columns, combine, output);
    }

    fn weigh(
        &mut self,
        Routes { choices, top_k, .. }: &Routes,
        (Results { own, foreign, .. }, places): (&Results, u32),
        columns: usize,
        combine: Combine,
        output: &mut Buffer,
    ) {
        let (adds, scale) = self.receive(combine, output, (choices.rows, columns));
        let params = params![columns, *top_k, places, adds, scale];
        self.by_rows(Kernel::Mix, ([choices, own, foreign], output), columns, params);
    }
}
