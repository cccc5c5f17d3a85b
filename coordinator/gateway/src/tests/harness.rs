//! A gateway on a mesh of one node, whose coordinator's messages come to the test.

use std::{sync::Arc, time::Duration};

use actix::{Actor, Context, Handler};
use axum::{
    Router,
    body::{Body as HttpBody, to_bytes},
    http::{HeaderMap, Request, StatusCode},
    response::Response,
};
use covey_actors::{Envelope, Mesh, Network};
use covey_formats::Header;
use covey_proto::{
    Body, Destination, Failure, FailureKind, NodeId,
    peer::{
        Accepted, ClusterView, Finished, Generated, Manners, ServedModel, Submit, Token,
        TokenLogprob, Tokens, finished::Reason, generated::Event,
    },
};
use covey_registry::{ConstraintCompiler, HeaderSource, TokenizerRegistry};
use covey_text::OutputConstraint;
use futures::{FutureExt, StreamExt, future};
use serde_json::{Value, json};
use tokio::{
    sync::{mpsc, watch},
    task::JoinHandle,
    time::timeout,
};
use tower::ServiceExt;

use super::fixture;
use crate::{Gateway, GatewayConfig};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const CONTEXT: u32 = 2000;
pub const CACHED_TOKENS: u32 = 2;

/// The timeout of every wait. Only a test that would otherwise hang reaches it.
const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Cluster {
    pub view: watch::Sender<ClusterView>,
    compiler: ConstraintCompiler,
    router: Router,
    mesh: Mesh,
    inbox: mpsc::UnboundedReceiver<Body>,
}

struct Forwarder(mpsc::UnboundedSender<Body>);

impl Actor for Forwarder {
    type Context = Context<Self>;
}

impl Handler<Envelope> for Forwarder {
    type Result = ();

    fn handle(&mut self, envelope: Envelope, _: &mut Context<Self>) {
        _ = self.0.send(envelope.body);
    }
}

impl Cluster {
    pub fn start() -> Self {
        Self::with(GatewayConfig::default(), fixture::header())
    }

    /// Starts a gateway whose model has a template with tools and reasoning.
    pub fn agent() -> Self {
        Self::agent_with(GatewayConfig::default())
    }

    pub fn agent_with(config: GatewayConfig) -> Self {
        let cluster = Self::with(config, fixture::header());
        cluster.set_manners(Manners {
            chat_template: fixture::AGENT_TEMPLATE.into(),
            ..Manners::default()
        });
        cluster
    }

    pub fn set_manners(&self, manners: Manners) {
        self.view.send_modify(|view| view.models[0].manners = Some(manners));
    }

    pub fn with(config: GatewayConfig, header: Header) -> Self {
        let header = Arc::new(header);
        Self::with_headers(config, Box::new(move |_| future::ok(header.clone()).boxed()))
    }

    pub fn with_headers(config: GatewayConfig, headers: HeaderSource) -> Self {
        let id = NodeId::from_key([1; 32]);
        let mesh = Network::alone(id, covey_actors::Secret::generate()).mesh().clone();
        let (sender, inbox) = mpsc::unbounded_channel();
        mesh.register(Destination::Coordinator, Forwarder(sender).start().recipient());
        let model = ServedModel {
            name: "m".into(),
            state: covey_proto::peer::ModelState::Ready.into(),
            header_digest: vec![7; 32].into(),
            holders: vec![id],
            context: CONTEXT,
            ..ServedModel::default()
        };
        let view = ClusterView {
            coordinator: Some(id),
            term: 1,
            models: vec![model],
            ..ClusterView::default()
        };
        let (view, receiver) = watch::channel(view);
        let registry = TokenizerRegistry::with_headers(headers);
        let compiler = ConstraintCompiler::new(registry.clone(), config.memory.clone());
        let gateway = Gateway::start(config, mesh.clone(), registry, receiver);
        Self { view, compiler, router: gateway.router(), mesh, inbox }
    }

    /// Compiles a request's constraint, as a scheduler on this node would.
    pub async fn compile(&self, submit: &Submit) -> Result<OutputConstraint, Failure> {
        let model = self.view.borrow().models.first().cloned();
        self.compiler.compile(model.as_ref(), submit).await
    }

    /// Begins a request, for a test that plays the coordinator a message at a time.
    pub fn begin(&self, request: Request<HttpBody>) -> JoinHandle<Response> {
        tokio::spawn(self.router.clone().oneshot(request).map(Result::unwrap))
    }

    /// Makes a request of a model that writes `script`, for every choice.
    pub async fn exchange(&mut self, request: Request<HttpBody>, script: &[u32]) -> Answer {
        let mut answer = Box::pin(Answer::of(self.begin(request)));
        let mut submits = Vec::new();
        loop {
            tokio::select! {
                answer = &mut answer => return Answer { submits, ..answer },
                Some(body) = self.inbox.recv() => if let Body::Submit(submit) = body {
                    self.play(&submit, script);
                    submits.push(submit);
                },
            }
        }
    }

    pub async fn post(&mut self, path: &str, body: Value, script: &[u32]) -> Answer {
        self.exchange(post(path, body), script).await
    }

    /// Sends a chat of one user message, with `fields` added.
    pub async fn chat(&mut self, fields: Value, script: &[u32]) -> Answer {
        self.exchange(chat(fields), script).await
    }

    pub async fn get(&mut self, path: &str) -> Answer {
        self.exchange(Request::get(path).body(HttpBody::empty()).unwrap(), &[]).await
    }

    /// Answers as the scheduler does, from wherever the submitted output ends.
    pub fn play(&self, submit: &Submit, script: &[u32]) {
        self.accept(submit);
        if submit.score_prompt {
            self.write(submit, 1, &submit.prompt[1..]);
        }
        let mut reason = Reason::Length;
        let allowed = script.iter().take(submit.max_tokens as usize);
        for (index, token) in allowed.enumerate().skip(submit.output.len()) {
            self.write(submit, submit.prompt.len() + index, &[*token]);
            if submit.end_tokens.contains(token) {
                reason = Reason::EndToken;
                break;
            }
        }
        self.finish(submit, reason);
    }

    pub fn accept(&self, submit: &Submit) {
        self.tell(submit, Event::Accepted(Accepted::default()));
    }

    /// Sends tokens. Each has the log-probability -0.5, and `x` and then `y` are the likeliest at
    /// its position.
    pub fn write(&self, submit: &Submit, position: usize, ids: &[u32]) {
        let count = submit.sampling.as_ref().unwrap().top_logprobs.unwrap_or(0);
        let top = [(b'x', -0.25), (b'y', f32::NEG_INFINITY)].into_iter().take(count as usize);
        let top: Vec<_> =
            top.map(|(id, logprob)| TokenLogprob { id: id.into(), logprob }).collect();
        let tokens = ids.iter().map(|&id| Token { id, logprob: -0.5, top: top.clone() }).collect();
        self.tell(submit, Event::Tokens(Tokens { position: position as u32, tokens }));
    }

    pub fn finish(&self, submit: &Submit, reason: Reason) {
        let finished = Finished {
            drafted: 0,
            accepted: 0,
            reason: reason.into(),
            cached_tokens: CACHED_TOKENS,
            prompt_us: 1500,
            predicted_us: 2500,
            traffic: None,
            embedding: if submit.pooling > 0 { embedding(submit) } else { Vec::new() },
        };
        self.tell(submit, Event::Finished(finished));
    }

    pub fn fail(&self, submit: &Submit, kind: FailureKind) {
        self.tell(submit, Event::Failed(Failure::new(kind, "it went wrong")));
    }

    fn tell(&self, submit: &Submit, event: Event) {
        let generated = Generated { request: submit.request, event: Some(event) };
        self.mesh.send(self.mesh.id(), generated).unwrap();
    }

    /// Waits for the next submit, and skips any cancels before it.
    pub async fn submitted(&mut self) -> Submit {
        loop {
            if let Body::Submit(submit) = with_timeout(self.inbox.recv()).await.unwrap() {
                return submit;
            }
        }
    }

    /// Waits for the next message, which must be a cancel, and gives its request.
    pub async fn cancelled(&mut self) -> u64 {
        match with_timeout(self.inbox.recv()).await.unwrap() {
            Body::Cancel(cancel) => cancel.request,
            other => panic!("expected a cancel, found {other:?}"),
        }
    }

    /// Begins a request, accepts it and writes the start of its answer.
    pub async fn running(
        &mut self,
        request: Request<HttpBody>,
        text: &str,
    ) -> (JoinHandle<Response>, Submit) {
        let response = self.begin(request);
        let submit = self.submitted().await;
        self.accept(&submit);
        self.write(&submit, submit.prompt.len(), &fixture::ids(text));
        (response, submit)
    }
}

/// Makes a vector whose last value is the prompt's length.
fn embedding(submit: &Submit) -> Vec<f32> {
    vec![3.0, 4.0, submit.prompt.len() as f32]
}

/// Gives the chunk that a silent stream sends after its `opening` ones.
pub async fn keep_alive(request: Request<HttpBody>, opening: usize) -> String {
    let config = GatewayConfig { keep_alive: Duration::from_millis(5), ..GatewayConfig::default() };
    let mut cluster = Cluster::with(config, fixture::header());
    let (response, _) = cluster.running(request, "").await;
    let chunks = with_timeout(response).await.unwrap().into_body().into_data_stream();
    let chunk = with_timeout(chunks.skip(opening).next()).await.unwrap().unwrap();
    String::from_utf8(chunk.to_vec()).unwrap()
}

/// Gives the reply of a stream that fails after its first words.
pub async fn broken_stream(request: Request<HttpBody>) -> Answer {
    let mut cluster = Cluster::start();
    let (response, submit) = cluster.running(request, "ab").await;
    cluster.fail(&submit, FailureKind::Internal);
    Answer::of(response).await
}

pub async fn with_timeout<T>(future: impl Future<Output = T>) -> T {
    timeout(TIMEOUT, future).await.expect("the gateway hangs")
}

/// Makes a POST request. It has no Content-Type, which the gateway must not need.
pub fn post(path: &str, body: impl ToString) -> Request<HttpBody> {
    Request::post(path).body(body.to_string().into()).unwrap()
}

pub fn chat(fields: Value) -> Request<HttpBody> {
    post(CHAT, conversation(fields))
}

/// Makes a body with one user message for the model `m`, with `fields` added.
pub fn conversation(fields: Value) -> Value {
    merge(json!({"model": "m", "messages": [{"role": "user", "content": "Hi"}]}), fields)
}

pub fn merge(mut body: Value, fields: Value) -> Value {
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

/// Joins the strings that `pointer` finds in `values`.
pub fn joined(values: &[Value], pointer: &str) -> String {
    values.iter().filter_map(|value| value.pointer(pointer)?.as_str()).collect()
}

/// Collects the values that `pointer` finds in `values`.
pub fn found(values: &[Value], pointer: &str) -> Value {
    values.iter().filter_map(|value| value.pointer(pointer).cloned()).collect()
}

#[derive(Debug)]
pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub text: String,
    pub submits: Vec<Submit>,
}

impl Answer {
    pub async fn of(response: JoinHandle<Response>) -> Self {
        let (parts, body) = with_timeout(response).await.unwrap().into_parts();
        let text = with_timeout(to_bytes(body, usize::MAX)).await.unwrap();
        let text = String::from_utf8(text.to_vec()).unwrap();
        Self { status: parts.status, headers: parts.headers, text, submits: Vec::new() }
    }

    /// The body, which must have come with this status.
    #[track_caller]
    pub fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text);
        serde_json::from_str(&self.text).unwrap()
    }

    /// The JSON of each server-sent event.
    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        assert_eq!(self.headers["content-type"], "text/event-stream", "{}", self.text);
        let data = self.text.lines().filter_map(|line| line.strip_prefix("data: "));
        data.filter(|&data| data != "[DONE]")
            .map(|data| serde_json::from_str(data).unwrap())
            .collect()
    }

    /// The JSON of each line.
    #[track_caller]
    pub fn lines(&self) -> Vec<Value> {
        assert_eq!(self.headers["content-type"], "application/x-ndjson", "{}", self.text);
        self.text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The text of the first prompt that was submitted.
    #[track_caller]
    pub fn prompt(&self) -> String {
        assert_eq!(self.status, 200, "{}", self.text);
        fixture::spell(&self.submits[0].prompt)
    }
}
