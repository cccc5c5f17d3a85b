//! Plans for machines that are only described, from headers of the true sizes.

use std::fs;

use covey_formats::{BlockType, Header};
use covey_integration::{covey, published_config, refusal, stdout_of};
use covey_model::families::Settings;
use serde_json::Value;

use crate::support::{ModelFile, holders};

fn command(name: &str, description: &str) -> (std::process::Command, ModelFile) {
    let settings = Settings::read(published_config(name).unwrap()).unwrap();
    let header =
        Header::new(settings.metadata().clone(), settings.tensors(BlockType::Q8_0).unwrap());
    let model = ModelFile::made_by(|path| fs::write(path, header.unwrap().encode()).unwrap());
    let cluster = format!("{}.toml", model.path);
    fs::write(&cluster, description).unwrap();
    let mut plan = covey(&[]).unwrap();
    plan.args(["plan", &model.path, "--json", "--cluster", &cluster])
        .env("COVEY_DATA_DIR", format!("{cluster}.data"));
    (plan, model)
}

#[test]
fn the_largest_models_are_planned_wholly_in_memory() {
    let unequal = "node = [{memory = '40GiB'}, {memory = '24GiB', memory-gb-per-second = 100}, {memory = '16GiB'}]";
    for (name, description, nodes, least_gb) in [
        ("Qwen3-235B-A22B", "[[node]]\nmemory = '48GiB'\ncount = 4", 3..=4, 135.0),
        ("Kimi-K2", "[[node]]\nmemory = '96GiB'\ncount = 8", 7..=8, 600.0),
        ("gpt-oss-120b", unequal, 2..=3, 60.0),
    ] {
        let (mut plan, _file) = command(name, description);
        if name != "gpt-oss-120b" {
            plan.args(["--quant", "q4_k_m"]);
        }
        let plan: Value = serde_json::from_str(&stdout_of(&mut plan).unwrap()).unwrap();
        let sum = |list: &str, key: &str| -> f64 {
            plan[list]
                .as_array()
                .unwrap()
                .iter()
                .map(|entry| entry[key].as_f64().unwrap() / 1e9)
                .sum()
        };
        let held = sum("stages", "weight_bytes") + sum("expert_workers", "cache_bytes");
        let stages = plan["stages"].as_array().unwrap().iter();
        let ranks: usize = stages.map(|stage| stage["ranks"].as_array().unwrap().len()).sum();
        let used = ranks + plan["expert_workers"].as_array().unwrap().len();
        println!("{name}: {held:.0} GB on {used} nodes, with stages on {:?}", holders(&plan));
        assert!(nodes.contains(&used) && held >= least_gb, "{plan}");
        assert!(!plan["notes"].to_string().contains("from its disk"), "{plan}");
    }
}

#[test]
fn a_cluster_that_is_too_small_or_misdescribed_is_explained() {
    for (description, expected) in [
        ("[[node]]\nmemory = '1GiB'", "does not fit"),
        ("[[node]]\nmemory = 'plenty'", "with its unit"),
        ("[[node]]\nmemory = '8GiB'\ncount = 0", "no machine"),
        ("round-trip-ms = -1\n[[node]]\nmemory = '8GiB'", "round-trip-ms is -1"),
    ] {
        let (mut plan, _file) = command("gpt-oss-20b", description);
        let message = refusal(&mut plan).unwrap();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn an_unknown_tokenizer_is_refused_before_any_plan() {
    for (key, words) in [("pre", "pre-tokenizer \"novel\""), ("model", "model \"novel\"")] {
        let mut header = covey_model::Synthetic::dense().header().unwrap();
        header.metadata.insert(format!("tokenizer.ggml.{key}"), "novel");
        let bytes = [header.encode(), vec![0; header.file_bytes() as usize]].concat();
        let model = ModelFile::made_by(|path| fs::write(path, bytes).unwrap());
        let mut plan = covey(&[]).unwrap();
        plan.args(["plan", &model.path]).env("COVEY_DATA_DIR", format!("{}.data", model.path));
        assert!(refusal(&mut plan).unwrap().contains(words));
    }
}
