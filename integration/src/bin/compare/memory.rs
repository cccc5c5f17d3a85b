//! Sends requests up to every limit to a node with a small `--memory`. It measures what ten times
//! the size costs, the node's peak memory under a seeded mix of them, and how long a plain chat
//! waits beside that mix.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use covey_integration::{Api, Launch, Node};
use covey_model::Synthetic;
use futures::future::try_join_all;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::{Arguments, print_titles, stem};

const CAP_MIB: u64 = 256;
const CONTEXT: u32 = 4096;
const CLIENTS: u64 = 6;
const REQUESTS_PER_CLIENT: usize = 12;

/// A node's CPU time counts in hundredths of a second, so a cheap request is repeated until it has
/// taken this long.
const MIN_CPU_TIME: Duration = Duration::from_millis(300);
const MAX_REPEATS: u32 = 200;

const CHAT: &str = "/v1/chat/completions";

/// One way for a request to be large.
struct Kind {
    name: &'static str,
    route: &'static str,
    /// The size at which such a request meets its limit.
    max_size: usize,
    /// The fields that a request of some size has, beside those of a plain chat.
    fields: fn(usize) -> Value,
}

const KINDS: &[Kind] = &[
    Kind { name: "Messages", route: CHAT, max_size: 170_000, fields: messages },
    Kind {
        name: "Messages, counted",
        route: "/v1/messages/count_tokens",
        max_size: 30_000,
        fields: messages,
    },
    Kind { name: "Bytes of text", route: CHAT, max_size: 8_000_000, fields: text },
    Kind {
        name: "Bytes of text, counted",
        route: "/v1/messages/count_tokens",
        max_size: 4_000_000,
        fields: text,
    },
    Kind {
        name: "JSON values",
        route: CHAT,
        max_size: 500_000,
        fields: |size| json!({"unknown": vec![0; size]}),
    },
    Kind {
        name: "Optional properties",
        route: CHAT,
        max_size: 500,
        fields: |size| with_schema(object(size, false)),
    },
    Kind {
        name: "Required properties",
        route: CHAT,
        max_size: 1000,
        fields: |size| with_schema(object(size, true)),
    },
    Kind { name: "Objects in a schema", route: CHAT, max_size: 1000, fields: objects },
    Kind { name: "Values of an `enum`", route: CHAT, max_size: 30_000, fields: enumeration },
    Kind { name: "Patterns", route: CHAT, max_size: 1000, fields: patterns },
    Kind { name: "`anyOf`s in an `allOf`", route: CHAT, max_size: 120, fields: crossed_unions },
    Kind { name: "Choices under a schema", route: CHAT, max_size: 128, fields: guided_choices },
    Kind { name: "Log-probabilities", route: CHAT, max_size: 524_288, fields: logprobs },
    Kind {
        name: "Texts to embed",
        route: "/v1/embeddings",
        max_size: 2048,
        fields: |size| json!({"input": vec!["a"; size]}),
    },
];

pub async fn run(arguments: &Arguments) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let seeded = [folder.path().join("seeded.gguf").to_string_lossy().into_owned()];
    Synthetic { context: CONTEXT, ..Synthetic::dense() }.write(&seeded[0])?;
    for model in if arguments.models.is_empty() { &seeded[..] } else { &arguments.models } {
        let node = Launch::named("a").with(&["--memory", &format!("{CAP_MIB}MiB")]).start().await?;
        node.load(model, &["--context", &CONTEXT.to_string()])?;
        print_titles(&["Input", "Sizes", "Statuses", "CPU ms", "Ratios"]);
        for kind in KINDS {
            print_costs(&node, kind).await?;
        }
        println!();
        print_titles(&[
            "Model",
            "Seed",
            "Answered",
            "Refused",
            "Hung up",
            "Peak MiB",
            "Chat alone, ms",
            "Beside the mix: median, longest",
        ]);
        for seed in 0..arguments.rounds {
            print_mix(&node, &stem(model), seed.into()).await?;
        }
        ensure!(node.peak_resident_bytes()? <= CAP_MIB << 20, "the node has passed its --memory");
    }
    Ok(())
}

async fn print_costs(node: &Node, kind: &Kind) -> Result<()> {
    let sizes = [100, 10, 1].map(|part| kind.max_size / part);
    let mut statuses = Vec::new();
    let mut costs_ms = Vec::new();
    for size in sizes {
        let body = body((kind.fields)(size));
        statuses.push(send(&node.api(), kind.route, body.clone()).await?);
        let before = node.cpu_time()?;
        let mut repeats = 0;
        while repeats < MAX_REPEATS && node.cpu_time()? - before < MIN_CPU_TIME {
            send(&node.api(), kind.route, body.clone()).await?;
            repeats += 1;
        }
        costs_ms.push((node.cpu_time()? - before).as_secs_f64() * 1e3 / f64::from(repeats));
    }
    let ratios: Vec<_> = costs_ms.windows(2).map(|pair| pair[1] / pair[0]).collect();
    println!("| {} | {sizes:?} | {statuses:?} | {costs_ms:.1?} | {ratios:.1?} |", kind.name);
    Ok(())
}

async fn print_mix(node: &Node, model: &str, seed: u64) -> Result<()> {
    let api = node.api();
    let mut alone_ms = Vec::new();
    for _ in 0..9 {
        alone_ms.push(plain_chat_ms(&api).await?);
    }
    // The bodies are made first, so that making them delays no chat.
    let plans: Vec<_> = (0..CLIENTS).map(|client| plan(seed * CLIENTS + client)).collect();
    let mix = try_join_all(plans.into_iter().map(|plan| client(&api, plan)));
    let mut beside_ms = Vec::new();
    let chats = async {
        loop {
            match plain_chat_ms(&api).await {
                Ok(time_ms) => beside_ms.push(time_ms),
                Err(error) => return error,
            }
            sleep(Duration::from_millis(100)).await;
        }
    };
    let statuses = tokio::select! {
        statuses = mix => statuses?.concat(),
        error = chats => return Err(error),
    };
    let answered = statuses.iter().filter(|&&status| status == Some(200)).count();
    let hung_up = statuses.iter().filter(|status| status.is_none()).count();
    let refused = statuses.len() - answered - hung_up;
    let peak_mib = node.peak_resident_bytes()? >> 20;
    alone_ms.sort_by(f64::total_cmp);
    beside_ms.sort_by(f64::total_cmp);
    ensure!(!beside_ms.is_empty(), "no chat was answered beside the mix");
    let [alone, median, longest] = [
        alone_ms[alone_ms.len() / 2],
        beside_ms[beside_ms.len() / 2],
        beside_ms[beside_ms.len() - 1],
    ];
    println!(
        "| {model} | {seed} | {answered} | {refused} | {hung_up} | {peak_mib} | {alone:.0} | {median:.0}, {longest:.0} |"
    );
    Ok(())
}

struct Planned {
    route: &'static str,
    body: String,
    /// The client hangs up after this long.
    hang_up_after: Duration,
}

/// Plans one client's requests. Half of them are at their limit, and the client hangs up on a
/// fifth.
fn plan(seed: u64) -> Vec<Planned> {
    let mut rng = StdRng::seed_from_u64(seed);
    let request = |_| {
        let kind = &KINDS[rng.random_range(0..KINDS.len())];
        let size =
            if rng.random_bool(0.5) { kind.max_size } else { rng.random_range(1..kind.max_size) };
        let hang_up_ms = if rng.random_bool(0.2) { rng.random_range(1..300) } else { 600_000 };
        let hang_up_after = Duration::from_millis(hang_up_ms);
        Planned { route: kind.route, body: body((kind.fields)(size)), hang_up_after }
    };
    (0..REQUESTS_PER_CLIENT).map(request).collect()
}

/// Sends one client's requests, and returns the status of each that it waited for.
async fn client(api: &Api, plan: Vec<Planned>) -> Result<Vec<Option<u16>>> {
    let mut statuses = Vec::new();
    for Planned { route, body, hang_up_after } in plan {
        statuses.push(timeout(hang_up_after, send(api, route, body)).await.ok().transpose()?);
    }
    Ok(statuses)
}

async fn send(api: &Api, route: &str, body: String) -> Result<u16> {
    let response = api.send(route, body).await?;
    let status = response.status();
    let text = response.text().await?;
    ensure!(!status.is_server_error(), "{status}: {text}");
    Ok(status.as_u16())
}

async fn plain_chat_ms(api: &Api) -> Result<f64> {
    let started = Instant::now();
    let status = send(api, CHAT, body(json!({}))).await?;
    ensure!(status == 200, "a plain chat got {status}");
    Ok(started.elapsed().as_secs_f64() * 1e3)
}

fn body(mut fields: Value) -> String {
    let plain = [
        ("model", json!("m")),
        ("max_tokens", json!(4)),
        ("seed", json!(1)),
        ("messages", json!([{"role": "user", "content": "Hi"}])),
    ];
    for (name, value) in plain {
        if fields[name].is_null() {
            fields[name] = value;
        }
    }
    fields.to_string()
}

fn messages(size: usize) -> Value {
    let message = |index| json!({"role": (["user", "assistant"][index % 2]), "content": "a"});
    json!({"messages": Value::from_iter((0..size | 1).map(message))})
}

fn text(size: usize) -> Value {
    let mut rng = StdRng::seed_from_u64(0);
    let letter = |_| if rng.random_bool(0.15) { ' ' } else { rng.random_range('a'..='z') };
    json!({"messages": [{"role": "user", "content": String::from_iter((0..size).map(letter))}]})
}

fn with_schema(schema: Value) -> Value {
    json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}})
}

fn record(size: usize, is_required: bool, property: impl Fn(usize) -> Value) -> Value {
    let names = (0..size).map(|index| format!("p{index}"));
    let required = if is_required { Value::from_iter(names.clone()) } else { json!([]) };
    let properties = Value::from_iter(names.zip((0..size).map(property)));
    json!({"type": "object", "properties": properties, "required": required})
}

fn object(size: usize, is_required: bool) -> Value {
    record(size, is_required, |_| json!({"type": "string"}))
}

fn objects(size: usize) -> Value {
    with_schema(record(size, true, |_| object(4, false)))
}

fn enumeration(size: usize) -> Value {
    with_schema(json!({"enum": Value::from_iter((0..size).map(|index| format!("v{index}")))}))
}

fn patterns(size: usize) -> Value {
    let string =
        |index| json!({"type": "string", "pattern": format!(r"^\w+-{index}[a-f]{{2,9}}$")});
    with_schema(record(size, true, string))
}

fn crossed_unions(size: usize) -> Value {
    let side = |key: String| json!({"properties": {&key: {"type": "string"}}, "required": [key]});
    let union = |index| json!({"anyOf": [side(format!("a{index}")), side(format!("b{index}"))]});
    with_schema(json!({"type": "object", "allOf": Value::from_iter((0..size).map(union))}))
}

fn guided_choices(size: usize) -> Value {
    let mut fields = with_schema(object(50, false));
    fields["n"] = size.into();
    fields
}

fn logprobs(size: usize) -> Value {
    let tokens = 195;
    let choices = (size / 21 / tokens).max(1);
    json!({"logprobs": true, "top_logprobs": 20, "n": choices, "max_tokens": tokens, "ignore_eos": true})
}
