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
