//! What this machine's running node knows.

use std::time::Duration;

use covey_gateway::report::word;
use covey_proto::{
    admin::{Model, Node, NodeState},
    peer::ModelState,
};
use tokio::time::timeout;

use super::Finding;
use crate::{client::Admin, settings::Settings};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn examine(settings: &Settings) -> Vec<Finding> {
    let about = |found| Finding::ok("node", found);
    let secret = match settings.cluster_secret() {
        Ok(Some(secret)) => secret,
        Ok(None) => return vec![about("this machine is in no cluster yet".into())],
        Err(error) => return vec![about(error.to_string()).fail("Then run this again.")],
    };
    let cluster = secret.cluster_id();
    let address = settings.admin;
    let Ok(mut admin) = Admin::connect(address, &secret.admin_token()).await else {
        let finding = about(format!("none runs at {address}; its cluster would be {cluster}"));
        return vec![finding.warn("Start it with `covey node join`, or give its --admin address.")];
    };
    let ask = async { Ok((admin.describe_node().await?.name, admin.status().await?)) };
    let (name, status) = match timeout(ANSWER_TIMEOUT, ask).await {
        Ok(Ok::<_, crate::client::CallError>(answers)) => answers,
        Ok(Err(error)) => return vec![about(error.to_string()).fail("The node's log tells more.")],
        Err(_) => {
            return vec![about(format!("{address} does not answer")).fail("Restart the node.")];
        }
    };
    let coordinator = &status.coordinator;
    let own = about(format!("{name} runs in cluster {cluster}, and {coordinator} coordinates"));
    let node_findings = status.nodes.iter().filter_map(member);
    [own].into_iter().chain(node_findings).chain(status.models.iter().filter_map(model)).collect()
}

fn member(node: &Node) -> Option<Finding> {
    let state = word(node.state().as_str_name());
    let detail = if node.detail.is_empty() { String::new() } else { format!(": {}", node.detail) };
    let finding = Finding::ok("cluster", format_args!("{} is {state}{detail}", node.name));
    Some(match node.state() {
        NodeState::Ready if node.detail.is_empty() => return None,
        NodeState::Ready => finding.warn("Check its cable or its Wi-Fi, and its power settings."),
        NodeState::Paused => finding,
        NodeState::Joining => finding.warn("If that lasts, run `covey doctor` there too."),
        NodeState::Lost => {
            finding.warn("Start it again, or drop it with `covey node forget NAME`.")
        }
        NodeState::Incompatible => finding.fail("Upgrade the older nodes."),
    })
}

fn model(model: &Model) -> Option<Finding> {
    let found = format_args!("{} is unavailable: {}", model.name, model.detail);
    let remedy = "It is tried again when the cluster changes. `covey model unload NAME` drops it.";
    (model.state() == ModelState::Unavailable).then(|| Finding::ok("model", found).fail(remedy))
}
