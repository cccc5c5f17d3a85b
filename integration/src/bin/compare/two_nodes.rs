//! Compares two one-core nodes with one such node, and with llama.cpp's RPC on the same two cores.

use anyhow::Result;

use crate::{
    Arguments,
    ours::{Work, serve},
    peers::Rpc,
    print_titles,
    race::{MEASURES, race},
    stem,
};

const LONG_PROMPT: Work = Work { prefill: 2048, depth: 2048, streams: 1 };

pub async fn run(arguments: &Arguments) -> Result<()> {
    let [prefill, decode] = MEASURES;
    let works = |streams| {
        [
            ("one stream".to_owned(), Work::streams(1), decode),
            (format!("{streams} streams"), Work::streams(streams), decode),
            ("prefill of 2,048".to_owned(), LONG_PROMPT, prefill),
        ]
    };
    print_titles(&["Model", "Work", "Two nodes", "Against", "Ratio", "Rounds"]);
    for model in &arguments.models {
        let two = serve(model, 2, 1, arguments.isa).await?;
        let api = two.nodes[0].api();
        let row = async |name: String, work: Work, measure, rivals| {
            let results = race(arguments, async || work.time(&api).await, rivals).await?;
            let cells = results.cells(measure);
            let rounds = results.ours.len();
            println!("| {} | {name} | {cells} | {rounds} |", stem(model));
            anyhow::Ok(())
        };

        let one = serve(model, 1, 1, arguments.isa).await?;
        for (name, work, measure) in works(16) {
            row(name, work, measure, vec![work.rival("one node", one.nodes[0].api())]).await?;
        }
        if let Some(folder) = &arguments.llama_cpp {
            let rpc = Rpc::start(folder).await?;
            for (name, work, measure) in works(8) {
                row(name, work, measure, rpc.rivals(model, work)).await?;
            }
        }
    }
    Ok(())
}
