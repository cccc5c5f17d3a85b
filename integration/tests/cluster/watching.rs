//! A cluster through the tools that people watch it with: a browser, a terminal, Prometheus's
//! checker, an OpenTelemetry receiver and grpcurl.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use covey_integration::{Cluster, Launch, covey, stdout_of};
use covey_model::Synthetic;
use serde_json::Value;

use crate::support::{ModelFile, answers, await_serving, completion, python};

const MARKUP: &str = "<img src=x onerror=alert(1)>";

/// A model whose answer is still running when a slow client comes to stop it.
fn rambling_model(recipe: Synthetic) -> ModelFile {
    ModelFile::synthetic(Synthetic { context: 65_536, ..recipe })
}

#[tokio::test]
#[ignore = "needs Chromium, and Python with Playwright"]
async fn the_dashboard_loads_a_model_chats_and_shows_a_lost_nodes_layers_move() {
    let launches =
        ["a", MARKUP, "c"].map(|name| Launch::named(name).with(&["--api-key", "sesame"]));
    let cluster = Cluster::start(launches).await.unwrap();
    let model = rambling_model(Synthetic::moe());
    let [a, _, c] = &cluster.nodes[..] else { unreachable!() };
    let token = a.run(&["node", "token"]).unwrap();
    let mut browser = python("dashboard.py");
    browser.args([a.api().url(), "sesame", token.trim(), &model.path]);
    browser.args([&c.process_id().to_string(), concat!(env!("CARGO_TARGET_TMPDIR"), "/dashboard")]);
    stdout_of(&mut browser).unwrap();
}

#[test]
#[ignore = "needs Python with pexpect"]
fn a_chat_has_history_and_ctrl_c_stops_only_the_answer() {
    let model = rambling_model(Synthetic::dense());
    let binary = covey(&[]).unwrap();
    stdout_of(python("terminal.py").arg(binary.get_program()).arg(&model.path)).unwrap();
}

#[tokio::test]
#[ignore = "needs Python with OpenTelemetry's protocol and gRPC"]
async fn a_request_is_one_trace_across_two_nodes_that_holds_none_of_its_text() {
    let mut receiver = python("otlp_receiver.py");
    let mut receiver = receiver.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(receiver.stdout.take().unwrap()).lines().map(Result::unwrap);
    let launches = [("a", "grpc"), ("b", "http/protobuf")].map(|(name, protocol)| {
        let endpoint = format!("OTEL_EXPORTER_OTLP_ENDPOINT={}", lines.next().unwrap());
        let protocol = format!("OTEL_EXPORTER_OTLP_PROTOCOL={protocol}");
        Launch { wrapper: vec!["env".into(), endpoint, protocol], ..Launch::named(name) }
    });
    let mut cluster = Cluster::start(launches).await.unwrap();
    let model = ModelFile::synthetic(Synthetic::moe());
    let node = &cluster.nodes[0];
    node.load(&model.path, &["--split", "experts", "--layers", "a=2,b=2"]).unwrap();

    let trace = "4bf92f3577b34da6a3ce929d0e0e4736";
    let caller = "00f067aa0ba902b7";
    let api = node.api().with_header("traceparent", &format!("00-{trace}-{caller}-01"));
    api.post("/v1/completions", &completion("a private matter", 4, 0.0)).await.unwrap();
    for node in &mut cluster.nodes {
        node.stop().unwrap();
        assert!(!node.log().contains("private"));
    }
    drop(receiver.stdin.take());
    let spans: Vec<Value> = lines.map(|line| serde_json::from_str(&line).unwrap()).collect();
    assert!(receiver.wait().unwrap().success());

    assert!(
        spans.iter().all(|span| span["trace"] == trace && !span.to_string().contains("private"))
    );
    let lineage = |span: &Value| {
        let parent = |span: &&Value| spans.iter().find(|other| other["id"] == span["parent"]);
        let lineage: Vec<_> = std::iter::successors(Some(span), parent).collect();
        assert_eq!(lineage.last().unwrap()["parent"], caller, "{span}");
        lineage.iter().map(|span| span["name"].as_str().unwrap()).collect::<Vec<_>>().join(" < ")
    };
    let found: Vec<_> = spans.iter().map(|span| (span["node"].as_str(), lineage(span))).collect();
    let stage = "stage < schedule < sequence < POST /v1/completions";
    for node in ["a", "b"] {
        for lineage in [stage.to_owned(), format!("experts < {stage}")] {
            assert!(found.contains(&(Some(node), lineage)), "{found:?}");
        }
    }
}

#[tokio::test]
#[ignore = "needs promtool and grpcurl"]
async fn promtool_accepts_the_metrics_and_grpcurl_calls_by_reflection() {
    let mut cluster = Cluster::named(&["a", r#"b "\"#, "c"]).await.unwrap();
    let model = ModelFile::synthetic(Synthetic::moe());
    cluster.nodes[0].load(&model.path, &["--split", "experts"]).unwrap();
    // The node that dies must not be the coordinator. Leadership stays put once the coordinator
    // holds a stage.
    let is_settled = |status: &Value| {
        let stages = status["models"][0]["stages"].as_array();
        stages.into_iter().flatten().any(|stage| stage["node"] == status["coordinator"])
    };
    cluster.nodes[0].await_status(is_settled).await.unwrap();
    let node = cluster.take_coordinator().unwrap();
    cluster.nodes[0].kill().unwrap();
    node.await_nodes(2).await.unwrap();
    await_serving(&node).await;
    answers(&node.api()).await;
    let settled = node.await_status(is_settled).await.unwrap();

    let (metrics, file) =
        (node.api().get("/metrics").await.unwrap(), node.data_dir().join("metrics"));
    fs::write(&file, &metrics).unwrap();
    stdout_of(Command::new("promtool").args(["check", "metrics"]).stdin(File::open(file).unwrap()))
        .unwrap();
    for name in [
        "first_token_seconds_count",
        "cached_tokens_total",
        "cluster_kv_capacity_tokens",
        "cluster_link_round_trip_seconds",
        "cluster_decode_seconds_total",
        "cluster_expert_selections_total",
        "cluster_failovers_total",
    ] {
        let samples = metrics.lines().filter(|line| line.starts_with(&format!("covey_{name}{{")));
        let values = samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        assert!(values.sum::<f64>() > 0.0, "{name} in {metrics}");
    }

    let grpcurl = |flags: &[&str], request| {
        stdout_of(
            Command::new("grpcurl")
                .arg("-plaintext")
                .args(flags)
                .args([node.admin_address(), request]),
        )
    };
    assert!(grpcurl(&[], "list").unwrap().contains("covey.admin.v1.Admin"));
    let status = "covey.admin.v1.Admin/Status";
    assert!(grpcurl(&[], status).unwrap_err().to_string().contains("Unauthenticated"));
    let bearer = format!("authorization: Bearer {}", node.run(&["node", "token"]).unwrap().trim());
    let status: Value = serde_json::from_str(&grpcurl(&["-H", &bearer], status).unwrap()).unwrap();
    assert_eq!(status["coordinator"], settled["coordinator"]);
}
