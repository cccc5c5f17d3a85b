//! API keys, and the Host and Origin checks.

use axum::{body::Body, http::Request};
use serde_json::json;

use super::{
    fixture::{self, END},
    harness::{Answer, CHAT, Cluster, chat},
};
use crate::GatewayConfig;

async fn chat_with(cluster: &mut Cluster, headers: &[(&'static str, &str)]) -> Answer {
    let mut request = chat(json!({}));
    for (name, value) in headers {
        request.headers_mut().insert(*name, value.parse().unwrap());
    }
    cluster.exchange(request, &[END]).await
}

#[actix::test]
async fn any_key_or_the_admin_token_opens_the_api_and_nothing_else_does() {
    let config =
        GatewayConfig { api_keys: vec!["one".into(), "two".into()], ..GatewayConfig::default() };
    let admin = format!("Bearer {}", config.secret.borrow().admin_token());
    let mut cluster = Cluster::with(config, fixture::header());
    for value in ["Bearer one", "bearer two", &admin] {
        assert_eq!(chat_with(&mut cluster, &[("authorization", value)]).await.status, 200);
    }
    for value in ["Bearer ones", "Bearer ", "Basic one", "one"] {
        let answer = chat_with(&mut cluster, &[("authorization", value)]).await;
        assert_eq!(answer.json(401)["error"]["code"], "invalid_api_key");
        assert_eq!(answer.headers["www-authenticate"], "Bearer");
    }
    assert_eq!(cluster.get("/v1/models").await.status, 401);
    assert_eq!(cluster.get("/health").await.status, 200);
}

#[actix::test]
async fn curls_form_type_is_accepted_but_not_from_a_web_page() {
    let form = ("content-type", "application/x-www-form-urlencoded");
    let mut cluster = Cluster::start();
    assert_eq!(chat_with(&mut cluster, &[form]).await.status, 200);
    let page = ("origin", "https://page.example");
    assert_eq!(chat_with(&mut cluster, &[form, page]).await.status, 403);
}

#[actix::test]
async fn a_wrong_route_or_method_is_answered_in_the_error_form() {
    let mut cluster = Cluster::start();
    assert_eq!(cluster.get("/v2/chat").await.json(404)["error"]["code"], "unknown_url");
    let answer = cluster.get(CHAT).await;
    assert_eq!(answer.json(405)["error"]["code"], "method_not_allowed");
    assert_eq!(answer.headers["allow"], "POST");
}

#[actix::test]
async fn a_host_is_an_address_or_a_listed_name_and_a_refusal_names_the_flag() {
    let config = GatewayConfig { allowed_hosts: vec!["desk".into()], ..GatewayConfig::default() };
    let mut cluster = Cluster::with(config, fixture::header());
    for host in ["localhost:7400", "127.0.0.1", "[::1]:7400", "Desk:7400"] {
        assert_eq!(chat_with(&mut cluster, &[("host", host)]).await.status, 200, "{host}");
    }
    let answer = chat_with(&mut cluster, &[("host", "desk.example:7400")]).await;
    assert!(answer.status == 403 && answer.text.contains("--allow-host desk.example"));
}

#[actix::test]
async fn only_a_listed_origin_gets_cors_headers_and_its_preflight_needs_no_key() {
    let page = "https://page.example";
    let key = ("x-api-key", "one");
    let api_keys = vec!["one".into()];
    let allowed_origins = vec![page.into()];
    let config = GatewayConfig { api_keys, allowed_origins, ..GatewayConfig::default() };
    let mut cluster = Cluster::with(config, fixture::header());
    let preflight = Request::options(CHAT).header("origin", page);
    let preflight = preflight.header("access-control-request-headers", "x-api-key");
    let answer = cluster.exchange(preflight.body(Body::empty()).unwrap(), &[]).await;
    assert_eq!(answer.status, 204);
    assert_eq!(answer.headers["access-control-allow-headers"], "x-api-key");

    let answer = chat_with(&mut cluster, &[("origin", page), key]).await;
    assert!(answer.status == 200 && answer.headers["access-control-allow-origin"] == page);
    let answer = chat_with(&mut cluster, &[("origin", "https://other.example"), key]).await;
    assert!(answer.status == 403 && answer.text.contains("--allow-origin https://other.example"));
    assert!(!answer.headers.contains_key("access-control-allow-origin"));
}

#[actix::test]
async fn a_missing_key_is_refused_in_each_dialects_form() {
    let config = GatewayConfig { api_keys: vec!["one".into()], ..GatewayConfig::default() };
    let mut cluster = Cluster::with(config, fixture::header());
    assert_eq!(
        cluster.get("/v1/messages").await.json(401)["error"]["type"],
        "authentication_error"
    );
    assert!(cluster.get("/api/tags").await.json(401)["error"].is_string());
    let both = [("authorization", "Bearer placeholder"), ("x-api-key", "one")];
    assert_eq!(chat_with(&mut cluster, &both).await.status, 200);
}
