//! Runs the official client libraries, and an agent framework, against a cluster.

use covey_integration::{Cluster, Launch, stdout_of};

use crate::support::{GRANITE, ModelFile, SMOLLM, python};

const SCRIPTS: [&str; 4] =
    ["openai_client.py", "anthropic_client.py", "agent_framework.py", "ollama_client.py"];

#[tokio::test]
#[ignore = "needs the hub, and Python with the clients' packages"]
async fn the_official_clients_and_an_agent_work_against_two_nodes() {
    let launches = ["a", "b"].map(|name| Launch::named(name).with(&["--api-key", "sesame"]));
    let mut cluster = Cluster::start(launches).await.unwrap();
    let _coordinator = cluster.take_coordinator().unwrap();
    let node = &cluster.nodes[0];
    let model = ModelFile::converted(GRANITE, "q8_0");
    node.load(&model.path, &["--split", "pipeline", "--context", "2048"]).unwrap();
    for script in SCRIPTS {
        print!("{}", stdout_of(python(script).args([node.api().url(), "sesame", "m"])).unwrap());
    }
    assert!(!node.log().contains("sesame"));
}

#[tokio::test]
#[ignore = "needs the hub, and Python with the clients' packages"]
async fn sampled_replies_fit_their_nested_schemas() {
    let cluster = Cluster::named(&["a", "b"]).await.unwrap();
    let node = &cluster.nodes[1];
    let model = ModelFile::converted(SMOLLM, "q8_0");
    node.load(&model.path, &["--split", "pipeline", "--parallel", "40"]).unwrap();
    print!("{}", stdout_of(python("sampled_schemas.py").args([node.api().url(), "m"])).unwrap());
}
