//! Runs the simulator: seeded trials, or elections at several sizes.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;
use covey_integration::simulator::{Bug, Tally, World, trial};

#[derive(Parser)]
enum Command {
    /// Runs one trial for each seed, and names those that fail
    Trials {
        /// How many
        #[arg(long, default_value_t = 10_000)]
        seeds: u64,
        /// The first seed
        #[arg(long, default_value_t = 0)]
        from: u64,
        /// Plant this
        #[arg(long)]
        bug: Option<Bug>,
    },
    /// Kills the coordinator of a cluster of each size, and times the election
    Elections {
        #[arg(default_values_t = [4, 16, 64, 256])]
        sizes: Vec<usize>,
    },
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Trials { seeds, from, bug } => {
            let mut tally = Tally::default();
            let errors = (from..from + seeds).filter_map(|seed| trial(seed, bug, &mut tally).err());
            let failed = errors.inspect(|error| println!("{error:#}")).count();
            println!("{failed} of {seeds} seeds failed; {tally:?}");
            ensure!(failed == 0, "replay one with `--from SEED --seeds 1`");
        }
        Command::Elections { sizes } => {
            println!(
                "| Nodes | From the kill until all follow, s | Messages meanwhile | Idle, messages a second |"
            );
            println!("|---|---|---|---|");
            sizes.into_iter().try_for_each(election)?;
        }
    }
    Ok(())
}

fn election(nodes: usize) -> Result<()> {
    const LIMIT: Duration = Duration::from_secs(30);
    const IDLE: Duration = Duration::from_secs(2);
    let mut world = World::new(&vec![1000; nodes], 0);
    world.probes = false;
    world.start_all()?;
    let all_follow =
        |node| move |world: &World| world.coordinators().iter().all(|&known| known == Some(node));
    let sent = |world: &World| world.hosts.iter().map(|host| host.sent).sum::<u64>();
    ensure!(world.run_until(LIMIT, all_follow(nodes - 1))?, "nobody was elected");
    let before = sent(&world);
    world.run(IDLE)?;
    let idle = sent(&world) - before;
    let killed_at = world.now();
    world.kill(nodes - 1);
    ensure!(world.run_until(LIMIT, all_follow(nodes - 2))?, "nobody was elected again");
    let time = world.now() - killed_at;
    let messages = sent(&world) - before - idle;
    println!("| {nodes} | {:.2} | {messages} | {} |", time.as_secs_f64(), idle / IDLE.as_secs());
    Ok(())
}
