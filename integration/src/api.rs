//! A client of a node's HTTP API.

use anyhow::{Result, ensure};
use eventsource_stream::Eventsource;
use futures::{StreamExt, TryStreamExt, future, stream::BoxStream};
use reqwest::{Client, Method, RequestBuilder, Response};
use serde_json::Value;

use crate::HANG_TIMEOUT;

/// The JSON of each event of a stream, up to `[DONE]`. Dropping it hangs up.
pub type Events = BoxStream<'static, Result<Value>>;

/// A client of one node.
#[derive(Clone)]
pub struct Api {
    url: String,
    headers: Vec<(&'static str, String)>,
}

impl Api {
    /// Creates a client of whatever listens at `address`.
    pub fn new(address: &str) -> Self {
        Self { url: format!("http://{address}"), headers: Vec::new() }
    }

    /// Sends this header with every request.
    #[must_use]
    pub fn with_header(mut self, name: &'static str, value: &str) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    /// The base URL, with no `/` at its end.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Posts any body, and returns the response whatever its status.
    pub async fn send(&self, route: &str, body: String) -> Result<Response> {
        let request = self.request(Method::POST, route)?;
        Ok(request.header("content-type", "application/json").body(body).send().await?)
    }

    /// Gets the text at a route, and fails on an error status.
    pub async fn get(&self, route: &str) -> Result<String> {
        Ok(self.request(Method::GET, route)?.send().await?.error_for_status()?.text().await?)
    }

    /// Posts a request that must succeed, and returns the reply.
    pub async fn post(&self, route: &str, request: &Value) -> Result<Value> {
        Ok(self.accepted(route, request).await?.json().await?)
    }

    /// Posts a streaming request that must be accepted, and returns its events.
    pub async fn stream(&self, route: &str, mut request: Value) -> Result<Events> {
        request["stream"] = true.into();
        let events = self.accepted(route, &request).await?.bytes_stream().eventsource();
        let events = events.try_take_while(|event| future::ok(event.data != "[DONE]"));
        Ok(events.map(|event| Ok(serde_json::from_str(&event?.data)?)).boxed())
    }

    fn request(&self, method: Method, route: &str) -> Result<RequestBuilder> {
        let client =
            Client::builder().no_proxy().tls_certs_only([]).read_timeout(HANG_TIMEOUT).build()?;
        let request = client.request(method, format!("{}{route}", self.url));
        Ok(self.headers.iter().fold(request, |request, (name, value)| request.header(*name, value)))
    }

    async fn accepted(&self, route: &str, request: &Value) -> Result<Response> {
        let response = self.send(route, request.to_string()).await?;
        let status = response.status();
        ensure!(status.is_success(), "{status}: {}", response.text().await?);
        Ok(response)
    }
}
