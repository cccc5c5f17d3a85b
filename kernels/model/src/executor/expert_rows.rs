//! A step's choices of experts, sorted so that each expert's rows lie together.

use covey_backend::{Backend, Route, RowGroup};

/// The order in which a rank runs the router's choices. It depends only on the choices, so all
/// ranks of a group lay their experts' activations out alike.
#[derive(Default)]
pub(crate) struct ExpertRows {
    /// The chosen experts in ascending order, each with its number of rows.
    pub groups: Vec<RowGroup>,
    /// The token behind each sorted row.
    pub sources: Vec<u32>,
    /// The sorted row of each choice.
    pub sorted_rows: Vec<u32>,
    choices: Vec<Route>,
    order: Vec<u32>,
}

impl ExpertRows {
    pub fn sort<B: Backend>(&mut self, backend: &B, routes: &B::Routes, top_k: usize) {
        let Self { groups, sources, sorted_rows, choices, order } = self;
        backend.read_routes(routes, choices);
        order.clear();
        order.extend(0..choices.len() as u32);
        order.sort_unstable_by_key(|&choice| (choices[choice as usize].expert, choice));
        groups.clear();
        sources.clear();
        sorted_rows.resize(order.len(), 0);
        for (row, &choice) in (0..).zip(&*order) {
            let weight = choices[choice as usize].expert as usize;
            match groups.last_mut() {
                Some(group) if group.weight == weight => group.rows += 1,
                _ => groups.push(RowGroup { weight, rows: 1 }),
            }
            sources.push(choice / top_k as u32);
            sorted_rows[choice as usize] = row;
        }
    }
}
