//! What each command does.
//!
//! - `connect`: connects to this machine's node.
//! - `cluster`: commands that ask a node.
//! - `membership`: commands that change who is in the cluster.
//! - `described`: a plan for machines that are only described.
//! - `run`, `chat`: loads a model, and talks to it.
//! - `model_arg`: resolves MODEL, which may be the name of a loaded model.
//! - `hint`: what a model that was not found may have been meant to be.
//! - `files`: commands that read a model's files and need no node.
//! - `perplexity`: how well a model predicts a text.
//! - `inspect`: a model's description.

mod chat;
mod cluster;
mod connect;
mod described;
mod files;
mod hint;
mod inspect;
mod membership;
mod model_arg;
mod perplexity;
mod run;

use anyhow::Result;
use clap::CommandFactory;
use covey_proto::peer::Presence;

use crate::{
    cli::{Cli, Command, ExpertsCommand, ModelCommand, NodeCommand},
    doctor,
    runtime::{self, Traces},
    settings::{Environment, NodeFlags, Settings},
    terminal::{self, logs},
};

pub async fn dispatch(Cli { command, location }: Cli, environment: &Environment) -> Result<()> {
    let (flags, log_filter) = match &command {
        Command::Node(NodeCommand::Join(join)) => (join.flags.clone(), "error,covey=info"),
        Command::Run(run) => ((&run.machine).into(), "error"),
        Command::Plan(plan) => ((&plan.machine).into(), "error"),
        Command::Model(ModelCommand::Pull(pull)) => ((&pull.machine).into(), "error"),
        Command::Perplexity(perplexity) => ((&perplexity.machine).into(), "error"),
        Command::Doctor(doctor) => {
            (NodeFlags { peers: doctor.flags.clone(), ..Default::default() }, "error")
        }
        _ => (NodeFlags::default(), "error"),
    };
    let settings = Settings::read(location, flags, environment)?;
    let traces = match command {
        Command::Node(NodeCommand::Join(_)) => Traces::start(environment, &settings.name)?,
        _ => None,
    };
    let log_filter = environment.text("COVEY_LOG")?.unwrap_or(log_filter);
    logs::start(log_filter, traces.as_ref().map(Traces::tracer))?;

    let typed = command.model().map(String::from);
    let outcome = execute(&settings, command).await;
    if let Some(traces) = traces {
        traces.flush().await;
    }
    match (outcome, typed) {
        (Err(error), Some(typed)) => Err(hint::add(error, &typed, &settings).await),
        (outcome, _) => outcome,
    }
}

async fn execute(settings: &Settings, command: Command) -> Result<()> {
    match command {
        Command::Run(run) => run::run(settings, run).await,
        Command::Node(NodeCommand::Join(join)) => {
            let invite = join.invite.as_deref().map(str::parse).transpose()?;
            runtime::serve(settings, invite, join.replace).await
        }
        Command::Node(NodeCommand::Invite(invite)) => membership::invite(settings, invite).await,
        Command::Node(NodeCommand::Pause) => {
            membership::set_presence(settings, Presence::Paused).await
        }
        Command::Node(NodeCommand::Resume) => {
            membership::set_presence(settings, Presence::Active).await
        }
        Command::Node(NodeCommand::Stop) => {
            membership::set_presence(settings, Presence::Stopping).await
        }
        Command::Node(NodeCommand::Leave) => {
            membership::set_presence(settings, Presence::Leaving).await
        }
        Command::Node(NodeCommand::Forget { name }) => membership::forget(settings, name).await,
        Command::Node(NodeCommand::Token) => terminal::print_line(connect::token(settings)?),
        Command::Status(format) => cluster::status(settings, format).await,
        Command::Plan(plan) => cluster::plan(settings, plan).await,
        Command::Model(command) => model(settings, command).await,
        Command::Experts(ExpertsCommand::Coverage { name, format }) => {
            cluster::coverage(settings, name, format).await
        }
        Command::Bench(bench) if bench.gpu => crate::bench::gpu::report(),
        Command::Bench(bench) => cluster::bench(settings, bench).await,
        Command::Perplexity(arguments) => perplexity::perplexity(settings, arguments).await,
        Command::Doctor(arguments) => doctor::run(settings, arguments).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "covey", &mut script);
            terminal::print(&String::from_utf8(script)?)
        }
    }
}

async fn model(settings: &Settings, command: ModelCommand) -> Result<()> {
    match command {
        ModelCommand::Load(load) => cluster::load(settings, load).await,
        ModelCommand::List(format) => cluster::list(settings, format).await,
        ModelCommand::Unload { name } => cluster::unload(settings, name).await,
        ModelCommand::Pull(pull) => cluster::pull(settings, pull).await,
        ModelCommand::Remove { model } => cluster::remove(settings, model).await,
        ModelCommand::Inspect(inspect) => inspect::inspect(settings, inspect).await,
        ModelCommand::Convert(convert) => files::convert(settings, convert).await,
        ModelCommand::Tokenize { model } => files::tokenize(settings, &model).await,
        ModelCommand::Render(render) => files::render(settings, render).await,
    }
}
