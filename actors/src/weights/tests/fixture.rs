//! A tiny checkpoint, and a hub on loopback that serves one repository.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
};

use aws_lc_rs::digest::{SHA256, digest};
use axum::{
    Json, Router,
    extract::{Request, State},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use data_encoding::HEXLOWER;
use serde_json::{Map, Value, json};
use tokio_util::task::AbortOnDropHandle;

pub const REPO: &str = "owner/tiny";
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

pub type Files = BTreeMap<String, Vec<u8>>;

/// A checkpoint of one Llama layer in two files, whose every weight is `value`.
pub fn checkpoint(value: f32) -> Files {
    checkpoint_in(["one.safetensors", "two.safetensors"], value)
}

/// A checkpoint like [`checkpoint`], in files of these names, which may be equal.
pub fn checkpoint_in(shards: [&str; 2], value: f32) -> Files {
    let config = json!({
        "model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "vocab_size": 4,
        "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2,
        "max_position_embeddings": 128, "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
    });
    let tokenizer = json!({
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2, "c": 3}, "merges": ["a b"]},
    });
    let layer = |name: &str, shape: &[usize]| (format!("layers.0.{name}"), shape.to_vec());
    let mut first = vec![("embed_tokens".into(), vec![4, 64]), ("norm".into(), vec![64])];
    first
        .extend(["input", "post_attention"].map(|name| layer(&format!("{name}_layernorm"), &[64])));
    let attention = ["q", "k", "v", "o"].map(|name| format!("self_attn.{name}_proj"));
    let dense = ["gate", "up", "down"].map(|name| format!("mlp.{name}_proj"));
    let second = attention.iter().chain(&dense).map(|name| layer(name, &[64, 64])).collect();

    let mut by_shard = BTreeMap::<&str, Vec<_>>::new();
    for (shard, tensors) in shards.into_iter().zip([first, second]) {
        by_shard.entry(shard).or_default().extend(tensors);
    }
    let mut files = Files::new();
    let mut weight_map = Map::new();
    for (shard, tensors) in by_shard {
        let mut table = Map::new();
        let mut data = Vec::new();
        for (name, shape) in tensors {
            let name = format!("model.{name}.weight");
            let start = data.len();
            data.extend(value.to_le_bytes().repeat(shape.iter().product()));
            let entry =
                json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]});
            table.insert(name.clone(), entry);
            weight_map.insert(name, shard.into());
        }
        let table = Value::from(table).to_string().into_bytes();
        files.insert(shard.into(), [&table.len().to_le_bytes()[..], &table, &data].concat());
    }
    let index = json!({"weight_map": weight_map});
    for (name, json) in
        [("config", config), ("tokenizer", tokenizer), ("model.safetensors.index", index)]
    {
        files.insert(format!("{name}.json"), json.to_string().into());
    }
    files
}

#[derive(Default)]
pub struct Served {
    pub files: Files,
    pub ignores_ranges: bool,
    /// Refuses each request for bytes from here on.
    pub fails_from: Option<usize>,
    /// Sends no more than this many bytes of any range.
    pub cuts_after: Option<usize>,
    /// Refuses this many requests with a 429, and asks for a wait of a second.
    pub limited_requests: usize,
    /// Changes the last byte of each file as it is sent.
    pub is_corrupting: bool,
    pub requests: usize,
    /// The bytes sent of each file.
    pub sent: BTreeMap<String, usize>,
}

pub struct Hub {
    pub endpoint: String,
    served: Arc<Mutex<Served>>,
    _server: AbortOnDropHandle<()>,
}

impl Hub {
    pub async fn start(files: Files) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let served = Arc::new(Mutex::new(Served { files, ..Served::default() }));
        let router = Router::new().fallback(answer).with_state(Arc::clone(&served));
        let server = tokio::spawn(async { axum::serve(listener, router).await.unwrap() });
        Self { endpoint, served, _server: AbortOnDropHandle::new(server) }
    }

    pub fn served(&self) -> MutexGuard<'_, Served> {
        self.served.lock().unwrap()
    }
}

async fn answer(State(served): State<Arc<Mutex<Served>>>, request: Request) -> Response {
    let served = &mut *served.lock().unwrap();
    served.requests += 1;
    let header = |name| request.headers().get(name).map(|value| value.to_str().unwrap());
    let path = request.uri().path();
    if header("authorization") != Some("Bearer token") {
        return StatusCode::UNAUTHORIZED.into_response();
    } else if served.limited_requests > 0 {
        served.limited_requests -= 1;
        return (StatusCode::TOO_MANY_REQUESTS, [("ratelimit", r#""api";r=0;t=1"#)])
            .into_response();
    } else if path == format!("/api/models/{REPO}") {
        return Json(json!({"id": REPO, "sha": COMMIT})).into_response();
    } else if path == format!("/api/models/{REPO}/tree/{COMMIT}") {
        let entry = |(path, bytes): (&String, &Vec<u8>)| {
            let lfs = json!({"oid": HEXLOWER.encode(digest(&SHA256, bytes).as_ref())});
            json!({"type": "file", "path": path, "size": bytes.len(), "lfs": lfs})
        };
        return Json(Value::from_iter(served.files.iter().map(entry))).into_response();
    }
    let name = path.strip_prefix(&format!("/{REPO}/resolve/{COMMIT}/"));
    let Some((name, bytes)) = name.and_then(|name| served.files.get_key_value(name)) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let range = if served.ignores_ranges { None } else { header("range") };
    let (status, start, end) = match range.and_then(|text| text["bytes=".len()..].split_once('-')) {
        Some((first, last)) => (206, first.parse().unwrap(), last.parse::<usize>().unwrap() + 1),
        None => (200, 0, bytes.len()),
    };
    if served.fails_from.is_some_and(|from| start >= from) {
        return StatusCode::BAD_REQUEST.into_response();
    }
    let end = end.min(start.saturating_add(served.cuts_after.unwrap_or(usize::MAX)));
    *served.sent.entry(name.clone()).or_default() += end - start;
    let mut body = bytes[start..end].to_vec();
    if served.is_corrupting && end == bytes.len() {
        body[end - start - 1] ^= 1;
    }
    (StatusCode::from_u16(status).unwrap(), body).into_response()
}
