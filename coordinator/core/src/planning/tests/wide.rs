use super::*;
use crate::planning::{Recovery, Replanned, replan};

/// In the wide layout, a layer takes 140 MiB and `decode_us`.
fn with_wide(memory_mib: &[u64], options: LoadOptions, decode_us: f64) -> PlanInput {
    let mut input = input(memory_mib, options);
    for cpu in input.candidates.iter_mut().map(|node| &mut node.profile.devices[0]) {
        let cost = LayerCost { trunk_bytes: 140 * MIB, decode_us, ..cpu.layers[0].clone() };
        cpu.wide = Some(Box::new(DeviceProfile { layers: vec![cost; 8], ..cpu.clone() }));
    }
    input
}

fn wide_nodes(input: &PlanInput) -> Vec<String> {
    plan(input).unwrap().summary.wide_nodes
}

#[test]
fn spare_memory_buys_the_wide_layout_and_changes_nothing_else() {
    let input = with_wide(&[3000, 3000], auto(), 500.0);
    let wide = plan(&input).unwrap();
    let compact = planned(&[3000, 3000], auto());
    let node = input.candidates[0].id;
    assert_eq!(wide.summary.wide_nodes, ["a"]);
    assert_eq!(wide.plan, covey_proto::peer::Plan { wide_nodes: vec![node], ..compact.plan });
    assert_eq!(wide.bytes, compact.bytes);
    assert_eq!(wide.wide_bytes, [(DeviceId::cpu(node), 320 * MIB)].into());
    assert!((wide.summary.predicted_tokens_per_second - 1e6 / 6000.0).abs() < 1e-6);
}

#[test]
fn the_wide_layout_costs_no_context_no_node_and_no_speed() {
    // The default context takes all that the compact weights leave.
    assert!(wide_nodes(&with_wide(&[1500], auto(), 500.0)).is_empty());
    assert_eq!(wide_nodes(&with_wide(&[1500], context(2048), 500.0)), ["a"]);
    let tight = plan(&with_wide(&[900, 900], context(2048), 100.0)).unwrap();
    assert_eq!((stages(&tight), tight.summary.wide_nodes.len()), (vec![("a", 8)], 0));
    // Where memory is the limit, more bytes are slower.
    assert!(wide_nodes(&with_wide(&[3000], auto(), 1400.0)).is_empty());
    assert!(
        wide_nodes(&with_wide(&[3000], LoadOptions { is_compact: true, ..auto() }, 500.0))
            .is_empty()
    );
}

#[test]
fn each_node_of_a_pipeline_is_widened_on_its_own() {
    let options = LoadOptions { context: Some(2048), ..by_hand(&[("a", 4), ("b", 4)]) };
    assert_eq!(wide_nodes(&with_wide(&[500, 1000], options, 500.0)), ["b"]);
}

#[test]
fn memory_that_another_wide_layout_has_borrowed_is_not_to_spare() {
    let mut input = with_wide(&[1500], context(2048), 500.0);
    input.others_wide_bytes.insert(DeviceId::cpu(input.candidates[0].id), 400 * MIB);
    assert!(wide_nodes(&input).is_empty());
}

#[test]
fn a_plan_that_nobody_asked_for_keeps_the_layout_that_a_node_holds() {
    let input = with_wide(&[3000], auto(), 500.0);
    for held in [plan(&input).unwrap().plan, planned(&[3000], auto()).plan] {
        let input = PlanInput { previous: Some(held.clone()), ..input.clone() };
        let Ok(Replanned::Plan(next)) = replan(&input, &Recovery::default()) else { panic!() };
        assert_eq!(next.plan.wide_nodes, held.wide_nodes);
    }
}
