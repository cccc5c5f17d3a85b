//! The `covey` binary: flags, wiring and terminal output.
//!
//! - `cli`: the commands and their arguments.
//! - `settings`: flags, the environment and `config.toml`, read once into typed values.
//! - `commands`: what each command does.
//! - `runtime`: a node's actors and servers, wired together.
//! - `client`: the admin service and the HTTP API, from the outside.
//! - `bench`: the speed of any OpenAI-compatible server.
//! - `doctor`: checks of the machine, its network and its peers.
//! - `report`: the cluster and its plans, as tables.
//! - `terminal`: standard output, standard error and progress bars.

#![forbid(unsafe_code)]

mod bench;
mod cli;
mod client;
mod commands;
mod doctor;
mod report;
mod runtime;
mod settings;
mod terminal;

use clap::Parser;

fn main() {
    let cli = cli::Cli::parse();
    let environment = settings::Environment::of_process();
    let system = actix::System::new();
    let code = match system.block_on(commands::dispatch(cli, &environment)) {
        Ok(()) => 0,
        Err(error) if error.is::<terminal::ClosedPipe>() => 0,
        Err(error) => {
            terminal::fail(&error);
            1
        }
    };
    // Dropping the runtime would wait for threads that are reading a terminal or loading weights.
    std::process::exit(code);
}
