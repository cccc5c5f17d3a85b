//! The makers' own client libraries.

use covey_integration::{Cluster, Launch, stdout_of};

use crate::support::{ModelFile, SMOLLM, python};

#[tokio::test]
#[ignore = "needs the hub, and Python with the clients' packages"]
async fn the_official_clients_work_against_two_nodes() {
    let launches = ["a", "b"].map(|name| Launch::named(name).with(&["--api-key", "sesame"]));
    let cluster = Cluster::start(launches).await.unwrap();
    let model = ModelFile::converted(SMOLLM, "q8_0");
    let node = &cluster.nodes[1];
    node.load(&model.path, &["--split", "pipeline"]).unwrap();
    stdout_of(python("openai_client.py").args([node.api().url(), "sesame", "m"])).unwrap();
}
