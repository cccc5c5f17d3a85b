//! When a pipeline is planned again, and without which nodes.

use std::{collections::BTreeMap, time::Duration};

use covey_proto::{Failure, NodeId};

use super::cluster_state::{ClusterState, MemoryUsage, Restrictions, Roster};

/// An unavailable pipeline is tried again after a delay that doubles from the first of these to the second.
/// It is tried at once if the cluster changes, or if another pipeline gives up memory.
const MIN_DELAY: Duration = Duration::from_secs(2);
const MAX_DELAY: Duration = Duration::from_secs(60);

/// A pipeline is given up on when this many instances in a row break and none serves in between.
const MAX_BREAKDOWNS: u32 = 4;

/// What one pipeline's attempts at a plan have shown.
#[derive(Default)]
pub struct Retry {
    /// The nodes that the last attempt chose from.
    roster: Roster,
    /// Whether every link among those nodes had been measured.
    was_settled: bool,
    restrictions: Restrictions,
    /// The nodes that could not take their stage.
    excluded: BTreeMap<NodeId, Failure>,
    /// What the other pipelines took when this one was last planned.
    others: MemoryUsage,
    /// Whether something about the pipeline itself has changed since the last attempt.
    is_replan_requested: bool,
    /// How many instances have broken since one last served.
    breakdowns: u32,
    outage: Option<Outage>,
}

/// Why the pipeline was given up on, and when to try again.
struct Outage {
    failure: Failure,
    retry_at: Duration,
    delay: Duration,
}

impl Retry {
    /// Why the pipeline was given up on, unless it has served since.
    pub fn outage(&self) -> Option<&Failure> {
        self.outage.as_ref().map(|outage| &outage.failure)
    }

    /// Whether the last attempt is out of date: another would see other nodes or links, or was asked for.
    pub fn is_outdated(&self, cluster: &ClusterState) -> bool {
        self.is_replan_requested
            || self.roster != cluster.roster
            || self.restrictions != cluster.restrictions()
            || self.has_settled(cluster)
    }

    /// Whether every node that the last attempt saw is still there.
    pub fn none_lost(&self, cluster: &ClusterState) -> bool {
        self.roster
            .keys()
            .all(|&node| cluster.takes_work(node) || self.restrictions.avoided.contains(&node))
    }

    /// Whether a pipeline that has no instance should be planned now.
    pub fn is_due(&self, others: &MemoryUsage, cluster: &ClusterState) -> bool {
        self.outage.as_ref().is_none_or(|outage| {
            cluster.now >= outage.retry_at
                || self.is_outdated(cluster)
                || self.has_more_room(others)
        })
    }

    /// Whether the other pipelines have given up memory since this one was last planned.
    pub fn has_more_room(&self, others: &MemoryUsage) -> bool {
        self.others.iter().any(|(device, then)| others.get(device).unwrap_or(&0) < then)
    }

    /// Records what the other pipelines take while this one is planned.
    pub fn record_others(&mut self, others: &MemoryUsage) {
        self.others.clone_from(others);
    }

    /// Makes the next attempt due, as if the nodes had changed.
    pub fn request_replan(&mut self) {
        self.is_replan_requested = true;
    }

    /// Leaves a node out of the next plans.
    pub fn exclude(&mut self, node: NodeId, failure: Failure) {
        self.excluded.insert(node, failure);
    }

    /// The nodes to leave out now. One that has connected anew, perhaps after a repair, gets
    /// another chance; so do all of them once the links that were missing are up.
    pub fn exclusions(&mut self, cluster: &ClusterState) -> &BTreeMap<NodeId, Failure> {
        if self.has_settled(cluster) {
            self.excluded.clear();
        }
        self.excluded.retain(|node, _| self.roster.get(node) == cluster.roster.get(node));
        &self.excluded
    }

    /// The nodes that the last attempt left out, unless a missing link may have been the cause.
    pub fn lasting_exclusions(&self) -> impl Iterator<Item = (&NodeId, &Failure)> {
        self.was_settled.then_some(&self.excluded).into_iter().flatten()
    }

    /// A node that is left out, and why.
    pub fn first_exclusion(&self) -> Option<(NodeId, Failure)> {
        self.excluded.first_key_value().map(|(&node, failure)| (node, failure.clone()))
    }

    /// Counts an instance that broke, and says whether the next may start at once.
    pub fn allows_another_start(&mut self) -> bool {
        self.breakdowns = self.breakdowns.saturating_add(1);
        self.breakdowns < MAX_BREAKDOWNS
    }

    /// Records an attempt. What follows from it does not wait for the end of an earlier delay.
    pub fn record_attempt(&mut self, cluster: &ClusterState) {
        self.roster = cluster.roster.clone();
        self.was_settled = cluster.is_settled();
        self.restrictions = cluster.restrictions();
        self.is_replan_requested = false;
        if let Some(outage) = &mut self.outage {
            outage.retry_at = cluster.now;
        }
    }

    /// Records that the pipeline serves.
    pub fn record_success(&mut self) {
        self.outage = None;
        self.breakdowns = 0;
    }

    /// Records that nothing more can be done for now. The next attempt considers every node.
    pub fn give_up(&mut self, failure: Failure, others: &MemoryUsage, cluster: &ClusterState) {
        self.record_attempt(cluster);
        self.excluded.clear();
        let delay =
            self.outage.as_ref().map_or(MIN_DELAY, |outage| MAX_DELAY.min(outage.delay * 2));
        self.record_others(others);
        self.outage = Some(Outage { failure, retry_at: cluster.now + delay, delay });
    }

    /// Whether the links that the last attempt lacked have all been measured since.
    fn has_settled(&self, cluster: &ClusterState) -> bool {
        !self.was_settled && cluster.is_settled()
    }
}
