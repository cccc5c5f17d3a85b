//! The dashboard's routes, and the metrics.

use std::sync::{Arc, Mutex};

use axum::{body::Body, http::Request};
use covey_proto::{
    admin::{Done, Model, Node, StatusResponse},
    peer::{admin_call::Request as Call, admin_reply::Reply},
};
use futures::{StreamExt, stream};
use serde_json::json;

use super::{
    fixture::{self, END},
    harness::{Answer, Cluster, post},
};
use crate::GatewayConfig;

/// A gateway with these keys, its admin token, and the calls that have reached its coordinator.
fn start(keys: &[&str]) -> (Cluster, String, Arc<Mutex<Vec<Call>>>) {
    let calls = Arc::new(Mutex::new(Vec::new()));
    let heard = calls.clone();
    let admin = move |call: Call| {
        let nodes = vec![Node { name: "a \"b\" \\".into(), ..Node::default() }];
        let reply = match &call {
            Call::Status(_) => Reply::Status(StatusResponse { nodes, ..Default::default() }),
            Call::Load(load) => Reply::Model(Model { name: load.name.clone(), ..Model::default() }),
            _ => Reply::Done(Done::default()),
        };
        heard.lock().unwrap().push(call);
        stream::iter([reply]).boxed()
    };
    let api_keys = keys.iter().map(ToString::to_string).collect();
    let config = GatewayConfig { api_keys, admin: Arc::new(admin), ..GatewayConfig::default() };
    let token = config.secret.borrow().admin_token();
    (Cluster::with(config, fixture::header()), token, calls)
}

async fn send(cluster: &mut Cluster, mut request: Request<Body>, key: &str) -> Answer {
    request.headers_mut().insert("authorization", format!("Bearer {key}").parse().unwrap());
    cluster.exchange(request, &[]).await
}

#[actix::test]
async fn the_page_is_public_and_what_it_shows_needs_a_key() {
    let (mut cluster, ..) = start(&["key"]);
    let page = cluster.get("/").await;
    assert_eq!(page.status, 200);
    assert!(page.headers.contains_key("content-security-policy"));
    assert_eq!(cluster.get("/dashboard/main.js").await.status, 200);
    for path in ["/cluster/status", "/cluster/access", "/metrics"] {
        assert_eq!(cluster.get(path).await.status, 401, "{path}");
        let request = Request::get(path).body(Body::empty()).unwrap();
        assert_eq!(send(&mut cluster, request, "key").await.status, 200, "{path}");
    }
}

#[actix::test]
async fn only_the_admin_token_changes_the_cluster_even_where_the_api_is_open() {
    let load = || post("/cluster/load", json!({"source": "owner/repo", "context": 64}));
    let unload = || post("/cluster/unload", json!({"name": "m"}));
    for keys in [&["key"][..], &[]] {
        let (mut cluster, token, calls) = start(keys);
        for request in [load(), unload()] {
            assert_eq!(send(&mut cluster, request, "key").await.status, 403);
        }
        let bad = post("/cluster/load", json!({"source": "owner/repo", "split": "thin"}));
        assert_eq!(send(&mut cluster, bad, &token).await.json(400)["error"]["param"], "split");
        assert!(calls.lock().unwrap().is_empty());

        let loaded = send(&mut cluster, load(), &token).await.lines();
        assert_eq!(loaded[0]["model"]["name"], "owner/repo");
        assert_eq!(send(&mut cluster, unload(), &token).await.status, 200);
        assert!(matches!(calls.lock().unwrap()[..], [Call::Load(_), Call::Unload(_)]));
    }
}

#[actix::test]
async fn metrics_count_tokens_and_refusals_and_keep_no_name_that_a_client_made_up() {
    let (mut cluster, ..) = start(&[]);
    cluster.chat(json!({}), &[97, 98, END]).await.json(200);
    cluster.chat(json!({"model": "made-up"}), &[]).await.json(404);
    let text = cluster.get("/metrics").await.text;
    for line in [
        r#"covey_first_token_seconds_count{model="m"} 1"#,
        r#"covey_between_tokens_seconds_count{model="m"} 2"#,
        r#"covey_output_tokens_total{model="m"} 3.0"#,
        r#"covey_cached_tokens_total{model="m"} 2.0"#,
        r#"covey_sequences_total{model="m",outcome="finished"} 1.0"#,
        r#"covey_http_responses_total{code="404"} 1.0"#,
        r#"covey_cluster_node_state{node="a \"b\" \\",state="joining"} 1.0"#,
    ] {
        assert!(text.lines().any(|found| found == line), "no {line} in {text}");
    }
    assert!(!text.contains("made-up"));
}
