//! A client of the OpenAI API, which reaches any server over HTTP or this process's gateway with no
//! socket.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use axum::{
    Router,
    body::{Body, to_bytes},
    http::{Method, Request, header},
};
use eventsource_stream::{EventStreamError, Eventsource};
use futures::{Stream, StreamExt, stream};
use reqwest::Url;
use serde::Deserialize;
use serde_json::Value;
use tower::ServiceExt;

use crate::terminal::root_cause;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A server may be silent for the whole prefill of a long prompt.
const READ_TIMEOUT: Duration = Duration::from_secs(1800);

/// The longest reply that is not a stream.
const MAX_REPLY_BYTES: usize = 4 << 20;

/// How much of a reply that is not in OpenAI's error form is quoted.
const QUOTED_CHARACTERS: usize = 200;

pub struct Api {
    transport: Transport,
    key: Option<String>,
}

enum Transport {
    /// `base` ends where the routes begin: `http://host/v1/`.
    Http {
        client: reqwest::Client,
        base: Url,
    },
    InProcess(Router),
}

/// One event of a streamed reply.
#[derive(Debug, Default, PartialEq)]
pub struct Chunk {
    pub text: String,
    pub reasoning: String,
    pub finish_reason: Option<String>,
    pub usage: Option<Usage>,
}

impl Chunk {
    pub fn has_output(&self) -> bool {
        !self.text.is_empty() || !self.reasoning.is_empty()
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
pub struct Usage {
    pub prompt_tokens: u32,
    pub completion_tokens: u32,
    /// The prompt tokens that came from a prefix cache.
    #[serde(skip)]
    pub cached_tokens: u32,
}

/// Parses a server's address as people write it, with or without the scheme and `/v1`.
pub fn base_url(text: &str) -> Result<Url, String> {
    let text = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
    let mut url = Url::parse(&text)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"))
        .ok_or("write a URL like http://127.0.0.1:8080")?;
    let path = url.path().trim_end_matches('/');
    url.set_path(&format!("{}/v1/", path.strip_suffix("/v1").unwrap_or(path)));
    Ok(url)
}

impl Api {
    /// A client of the server at a [`base_url`].
    pub fn over_http(base: Url, key: Option<String>) -> Result<Self> {
        // A proxy would be timed with the server, and cannot reach our loopback address.
        let mut client = reqwest::Client::builder()
            .no_proxy()
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(READ_TIMEOUT);
        if base.scheme() == "http" {
            // Loading the system's certificates is slow, and fails in a container that has none.
            client = client.tls_certs_only([]);
        }
        let client = client.build().context("cannot set up TLS; install the CA certificates")?;
        Ok(Self { transport: Transport::Http { client, base }, key })
    }

    pub fn in_process(router: Router, key: String) -> Self {
        Self { transport: Transport::InProcess(router), key: Some(key) }
    }

    /// The names of the server's models.
    pub async fn models(&self) -> Result<Vec<String>> {
        let body = self.send(Method::GET, "models", String::new()).await?;
        let list: Value = serde_json::from_slice(&to_bytes(body, MAX_REPLY_BYTES).await?)
            .map_err(|_| anyhow!("the server's list of models is not JSON; check --url"))?;
        let models = list["data"].as_array().into_iter().flatten();
        Ok(models.filter_map(|model| model["id"].as_str().map(String::from)).collect())
    }

    /// Streams a completion from `route`. The stream ends with an error unless the server gave a
    /// finish reason, so that a cut reply never passes for a whole one. Dropping it hangs up.
    pub async fn stream(
        &self,
        route: &str,
        mut request: Value,
    ) -> Result<impl Stream<Item = Result<Chunk>> + Unpin + use<>> {
        request["stream"] = true.into();
        request["stream_options"] = serde_json::json!({"include_usage": true});
        let body = self.send(Method::POST, route, request.to_string()).await?;
        let events = body.into_data_stream().eventsource();
        Ok(Box::pin(stream::try_unfold((events, false), async |(mut events, finished)| {
            let data = match events.next().await {
                Some(Ok(event)) if event.data != "[DONE]" => event.data,
                Some(Err(EventStreamError::Transport(error))) => {
                    bail!("the reply broke off: {}; see the server's log", root_cause(&error))
                }
                Some(Err(error)) => bail!("the reply is not a stream of events: {error}"),
                _ if finished => return Ok(None),
                _ => bail!("the reply ended before it was finished; see the server's log"),
            };
            let chunk = parse_event(&data)?;
            let finished = finished || chunk.finish_reason.is_some();
            Ok(Some((chunk, (events, finished))))
        })))
    }

    async fn send(&self, method: Method, route: &str, body: String) -> Result<Body> {
        let mut request =
            Request::builder().method(method).header(header::CONTENT_TYPE, "application/json");
        if let Some(key) = &self.key {
            request = request.header(header::AUTHORIZATION, format!("Bearer {key}"));
        }
        let (status, body) = match &self.transport {
            Transport::Http { client, base } => {
                let request = request.uri(base.join(route)?.as_str()).body(body)?;
                let response = client.execute(request.try_into()?).await.map_err(|error| {
                    let cause = root_cause(&error);
                    anyhow!("no answer from {base}: {cause}; check that a server listens there")
                })?;
                (response.status(), Body::from_stream(response.bytes_stream()))
            }
            Transport::InProcess(router) => {
                let request = request.uri(format!("/v1/{route}")).header(header::HOST, "localhost");
                let response = router.clone().oneshot(request.body(Body::from(body))?).await?;
                (response.status(), response.into_body())
            }
        };
        if status.is_success() {
            return Ok(body);
        }
        let reply = to_bytes(body, MAX_REPLY_BYTES).await.unwrap_or_default();
        let reply = String::from_utf8_lossy(&reply);
        let message = serde_json::from_str(&reply).ok().and_then(|reply| error_message(&reply));
        match (status.as_u16(), message) {
            (401 | 403, _) => bail!("the server answered {status}; pass its key with --api-key"),
            (_, Some(message)) => bail!(message),
            (_, None) => {
                let quote: String = reply.trim().chars().take(QUOTED_CHARACTERS).collect();
                bail!("the server answered {status} for /v1/{route}: {quote:?}; check --url")
            }
        }
    }
}

/// OpenAI nests the message in an object; Ollama does not.
fn error_message(reply: &Value) -> Option<String> {
    reply["error"]["message"].as_str().or(reply["error"].as_str()).map(String::from)
}

fn parse_event(data: &str) -> Result<Chunk> {
    let event: Value = serde_json::from_str(data).context("an event of the reply is not JSON")?;
    if let Some(message) = error_message(&event) {
        bail!(message);
    }
    let choice = &event["choices"][0];
    let delta = &choice["delta"];
    let texts = [&choice["text"], &delta["content"]];
    let cached = event["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64();
    Ok(Chunk {
        text: texts.into_iter().filter_map(Value::as_str).collect(),
        reasoning: delta["reasoning_content"].as_str().unwrap_or_default().into(),
        finish_reason: choice["finish_reason"].as_str().map(String::from),
        usage: Usage::deserialize(&event["usage"]).ok().map(|usage| Usage {
            cached_tokens: cached.and_then(|cached| cached.try_into().ok()).unwrap_or(0),
            ..usage
        }),
    })
}

#[cfg(test)]
mod tests {
    use axum::http::StatusCode;
    use futures::TryStreamExt;
    use serde_json::json;

    use super::*;

    async fn reply(status: StatusCode, body: &'static str) -> Result<Vec<Chunk>> {
        let server = Router::new().fallback(move || async move { (status, body) });
        let api = Api::in_process(server, "key".into());
        api.stream("completions", json!({})).await?.try_collect().await
    }

    #[test]
    fn a_url_means_the_same_with_or_without_its_scheme_and_version() {
        for text in ["host:80", "http://host", "http://host/", "http://host/v1", "host/v1/"] {
            assert_eq!(base_url(text).unwrap().as_str(), "http://host/v1/");
        }
        assert_eq!(base_url("https://host/llm").unwrap().as_str(), "https://host/llm/v1/");
        assert!(base_url("ftp://host").is_err());
    }

    #[tokio::test]
    async fn a_stream_gives_text_then_its_finish_reason_and_usage() {
        let body = concat!(
            ": keep-alive\n\n",
            "data: {\"choices\":[{\"delta\":{\"content\":\"Hi\"}}],\"usage\":null}\r\n\r\n",
            "data: {\"choices\":[{\"text\":\"!\",\"finish_reason\":\"stop\"}]}\n\n",
            "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":9,\"completion_tokens\":2,",
            "\"prompt_tokens_details\":{\"cached_tokens\":4}}}\n\n",
            "data: [DONE]\n\n",
        );
        let usage = Usage { prompt_tokens: 9, completion_tokens: 2, cached_tokens: 4 };
        let expected = [
            Chunk { text: "Hi".into(), ..Chunk::default() },
            Chunk { text: "!".into(), finish_reason: Some("stop".into()), ..Chunk::default() },
            Chunk { usage: Some(usage), ..Chunk::default() },
        ];
        assert_eq!(reply(StatusCode::OK, body).await.unwrap(), expected);
    }

    #[tokio::test]
    async fn a_stream_that_is_cut_or_carries_an_error_is_a_failure() {
        let cut = reply(StatusCode::OK, "data: {\"choices\":[{\"text\":\"Hi\"}]}\n\n").await;
        assert!(cut.unwrap_err().to_string().contains("before it was finished"));
        let failed =
            reply(StatusCode::OK, "data: {\"error\":{\"message\":\"b is lost\"}}\n\n").await;
        assert_eq!(failed.unwrap_err().to_string(), "b is lost");
    }

    #[tokio::test]
    async fn a_refusal_gives_the_servers_message_or_the_flag_to_change() {
        let message = async |status, body| reply(status, body).await.unwrap_err().to_string();
        let too_long = r#"{"error":{"message":"too long"}}"#;
        assert_eq!(message(StatusCode::BAD_REQUEST, too_long).await, "too long");
        assert!(message(StatusCode::UNAUTHORIZED, "").await.contains("--api-key"));
        assert!(message(StatusCode::NOT_FOUND, "<html>").await.contains("--url"));
    }
}
