use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{Json, Router, routing::post};
use serde_json::Value;

use super::*;
use crate::client::Usage;

fn timing(start: Instant, [sent, first, last]: [u64; 3], usage: Usage) -> Timing {
    let at = |ms| start + Duration::from_millis(ms);
    Timing { sent: at(sent), first_token: at(first), last_token: at(last), usage }
}

#[test]
fn prefill_counts_only_the_tokens_that_the_server_computed() {
    let usage = Usage { prompt_tokens: 512, completion_tokens: 1, cached_tokens: 12 };
    let sample = Sample::prefill(&timing(Instant::now(), [0, 2000, 2100], usage));
    assert_eq!((sample.tokens_per_second, sample.first_token_ms), (250.0, 2000.0));
}

#[test]
fn decode_leaves_out_each_first_token_and_the_wait_for_it() {
    let start = Instant::now();
    let usage = Usage { completion_tokens: 51, ..Usage::default() };
    let timings = [timing(start, [0, 1000, 2000], usage), timing(start, [0, 1500, 3000], usage)];
    assert_eq!(Sample::decode(&timings[..1]).unwrap().tokens_per_second, 50.0);
    let together = Sample::decode(&timings).unwrap();
    assert_eq!((together.tokens_per_second, together.first_token_ms), (50.0, 1250.0));
}

#[test]
fn a_reply_in_one_piece_has_no_decode_speed() {
    let usage = Usage { completion_tokens: 64, ..Usage::default() };
    assert!(Sample::decode(&[timing(Instant::now(), [0, 900, 900], usage)]).is_err());
}

#[test]
fn a_summary_takes_the_median_of_an_odd_or_even_number_of_repeats() {
    let samples = [30.0, 10.0, 90.0, 20.0].map(|tokens_per_second| Sample {
        tokens_per_second,
        first_token_ms: 1.0,
        prompt_tokens: 1,
        output_tokens: 1,
    });
    assert_eq!(Summary::new(1, &samples[..3]).tokens_per_second, 30.0);
    assert_eq!(Summary::new(1, &samples).tokens_per_second, 25.0);
}

/// A server whose vocabulary spends two tokens on a word, and which adds ten of its own.
fn server(prompts: Arc<Mutex<Vec<String>>>) -> Router {
    let complete = move |Json(request): Json<Value>| async move {
        let prompt = request["prompt"].as_str().unwrap();
        prompts.lock().unwrap().push(prompt.into());
        let usage = json!({
            "prompt_tokens": 10 + 2 * prompt.split(' ').count(),
            "completion_tokens": request["max_tokens"],
        });
        let first = json!({"choices": [{"text": "a"}]});
        let last = json!({"choices": [{"text": "b", "finish_reason": "length"}], "usage": usage});
        format!("data: {first}\n\ndata: {last}\n\ndata: [DONE]\n\n")
    };
    Router::new().route("/v1/completions", post(complete))
}

#[tokio::test]
async fn prompts_have_the_asked_length_in_the_servers_tokens_and_never_repeat() {
    let prompts = Arc::default();
    let api = Api::in_process(server(Arc::clone(&prompts)), "key".into());
    let workload = Workload {
        prompt_tokens: 200,
        output_tokens: 7,
        depth: 40,
        streams: 3,
        repeats: 2,
        chat: false,
    };
    let report = measure(&api, "m", &workload, drop).await.unwrap();

    let shape = |test: &Summary| (test.streams, test.prompt_tokens, test.output_tokens);
    assert_eq!(shape(&report.prefill), (1, 200, 1));
    assert_eq!(shape(&report.decode), (1, 40, 7));
    assert_eq!(shape(&report.concurrent.unwrap()), (3, 40, 7));
    let distinct: HashSet<_> = prompts.lock().unwrap().iter().cloned().collect();
    assert_eq!(distinct.len(), 2 + 2 * (1 + 1 + 3));
}
