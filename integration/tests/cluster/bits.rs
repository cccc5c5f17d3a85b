//! The answer is the same, bit for bit, whatever the placement, instruction set or batch.

use covey_cpu::Isa;
use covey_integration::{Cluster, Launch};
use covey_model::Synthetic;
use futures::future::join_all;

use crate::support::{ModelFile, answers, answers_to, completion, holders, prose};

/// Loads the model on one node, and then over all of them.
pub async fn a_pipeline_gives_one_nodes_bits(cluster: &Cluster, model: &str) {
    let first = &cluster.nodes[0];
    let plan = first.load(model, &["--context", "1024", "--split", "pipeline"]).unwrap();
    assert_eq!(holders(&plan).len(), cluster.nodes.len());
    let mut piped = Vec::new();
    for node in &cluster.nodes {
        crate::support::await_serving(node).await;
        piped.push(answers(&node.api()).await);
    }

    let layers = &plan["stages"][cluster.nodes.len() - 1]["layers"][1];
    let whole = format!("{}={layers}", first.name());
    let plan = first.load(model, &["--context", "1024", "--layers", &whole]).unwrap();
    assert_eq!(holders(&plan), [first.name()]);
    let alone = answers(&first.api()).await;
    assert_ne!(alone[0], alone[1], "sampling changed nothing");
    assert_eq!(piped, vec![alone; cluster.nodes.len()]);
}

pub async fn every_isa_and_thread_count_agrees(model: &str, prompt: &str) {
    let mut all = Vec::new();
    for (index, isa) in Isa::available().into_iter().chain([Isa::best()]).enumerate() {
        let threads = (1 + index % 3).to_string();
        let launch = Launch::named("a").with(&["--isa", isa.name(), "--threads", &threads]);
        let node = launch.start().await.unwrap();
        node.load(model, &["--context", "1024"]).unwrap();
        all.push(answers_to(&node.api(), prompt).await);
        assert_eq!(all[0], all[index], "{isa} on {threads} threads");
    }
}

#[tokio::test]
async fn three_nodes_give_the_bits_of_one_through_each_endpoint() {
    let cluster = Cluster::named(&["a", "b", "c"]).await.unwrap();
    for recipe in [Synthetic::dense(), Synthetic::moe()] {
        let model = ModelFile::synthetic(Synthetic { context: 1024, ..recipe });
        a_pipeline_gives_one_nodes_bits(&cluster, &model.path).await;
    }
}

#[tokio::test]
async fn the_instruction_set_and_the_threads_change_no_bit() {
    let model = ModelFile::synthetic(Synthetic { context: 1024, ..Synthetic::moe() });
    every_isa_and_thread_count_agrees(&model.path, &prose()[..800]).await;
}

#[tokio::test]
async fn batching_preemption_and_the_prefix_cache_change_no_bit() {
    let cluster = Cluster::named(&["a", "b"]).await.unwrap();
    // Eight sequences need four times the small pool. With the large pool, sliding windows get
    // pages of their own.
    const SMALL_POOL: &str = "1024";
    for (family, kv_tokens) in
        [("llama", SMALL_POOL), ("qwen3_5_text", SMALL_POOL), ("gemma4_text", "8192")]
    {
        let recipe = Synthetic::every_family().find(|recipe| recipe.family.model_type == family);
        let model = ModelFile::synthetic(Synthetic { context: 1024, ..recipe.unwrap() });
        let recomputed_tokens =
            concurrent_requests_get_the_answers_of_lone_ones(&cluster, &model, kv_tokens).await;
        assert!(recomputed_tokens > 0 || kv_tokens != SMALL_POOL, "{family} saw no pre-emption");
    }
}

/// Returns how many tokens the concurrent requests computed again. Only a pre-emption causes that.
async fn concurrent_requests_get_the_answers_of_lone_ones(
    cluster: &Cluster,
    model: &ModelFile,
    kv_tokens: &str,
) -> u64 {
    let node = &cluster.nodes[0];
    let api = cluster.nodes[0].api();
    let text = prose();
    let ask = async |index: usize| {
        let request = completion(&text[..150 + 40 * index], 200, 0.8);
        api.post("/v1/completions", &request).await.unwrap()
    };

    node.load(&model.path, &["--parallel", "1", "--no-prefix-cache"]).unwrap();
    let calm = join_all((0..8).map(&ask)).await;
    node.load(&model.path, &["--split", "pipeline", "--kv-tokens", kv_tokens]).unwrap();
    let crowded = join_all((0..8).map(&ask)).await;
    for (calm, crowded) in calm.iter().zip(&crowded) {
        assert_eq!(calm["choices"], crowded["choices"]);
    }
    let uncached_tokens = |usage: &serde_json::Value| {
        usage["prompt_tokens"].as_u64().unwrap()
            - usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
    };
    let needed_tokens: u64 = crowded.iter().map(|answer| uncached_tokens(&answer["usage"])).sum();
    let is_idle = |status: &serde_json::Value| {
        let model = &status["models"][0];
        model["activity"]["running"] == 0 && model["work"]["output_tokens"].as_u64() > Some(0)
    };
    let status = node.await_status(is_idle).await.unwrap();
    let prefill_tokens = status["models"][0]["work"]["prefill_tokens"].as_u64().unwrap();

    ask(4).await;
    let again = ask(4).await;
    assert!(again["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() > 200);
    assert_eq!(again["choices"], calm[4]["choices"]);
    prefill_tokens.checked_sub(needed_tokens).unwrap()
}
