//! Commands that ask a node.

use anyhow::{Context, Result, bail};

use covey_actors::{Removal, SourceResolver, is_named, parse_source};
use covey_gateway::report as json;
use covey_proto::peer::ModelSource;

use super::{connect, described, model_arg};
use crate::{
    bench,
    cli::{Bench, Format, Load, Plan, Pull},
    client::Api,
    report::{coverage, tables},
    runtime,
    settings::Settings,
    terminal::{self, print, print_json, text::line},
};

pub async fn status(settings: &Settings, format: Format) -> Result<()> {
    let status = connect::node(settings).await?.status().await?;
    if format.json { print_json(&json::status(&status)) } else { print(&tables::status(&status)) }
}

pub async fn list(settings: &Settings, format: Format) -> Result<()> {
    let models = connect::node(settings).await?.status().await?.models;
    if format.json { print_json(&json::models(&models)) } else { print(&tables::models(&models)) }
}

pub async fn plan(
    settings: &Settings,
    Plan { format, cluster, load, machine }: Plan,
) -> Result<()> {
    let model = if let Some(path) = cluster {
        described::plan(settings, &path, load).await?
    } else {
        let request = model_arg::request(settings, &load.model, &load.flags).await?;
        let mut admin = match connect::node_if_any(settings, &machine).await? {
            Some(admin) => admin,
            None => runtime::embed(settings)?.0,
        };
        admin.plan(request).await?
    };
    if format.json { print_json(&json::model(&model)) } else { print(&tables::plan(&model)) }
}

pub async fn load(settings: &Settings, Load { model, flags }: Load) -> Result<()> {
    let request = model_arg::request(settings, &model, &flags).await?;
    let model = connect::node(settings).await?.load(request, terminal::load_progress()).await?;
    print(&tables::model(&model))
}

pub async fn unload(settings: &Settings, name: String) -> Result<()> {
    for note in connect::node(settings).await?.unload(name.clone()).await? {
        terminal::note(line(&note));
    }
    terminal::print_line(format_args!("{name} is unloaded."))
}

pub async fn pull(settings: &Settings, Pull { model, quant, machine }: Pull) -> Result<()> {
    let source = model_arg::source(settings, &model, quant.as_deref()).await?;
    match connect::node_if_any(settings, &machine).await? {
        Some(mut admin) => admin.pull(source, terminal::local_progress()).await?,
        None => drop(
            SourceResolver::new(settings.weights.clone())
                .open(&source, terminal::local_progress())
                .await?,
        ),
    }
    terminal::print_line(format_args!("{model} is on this machine."))
}

pub async fn remove(settings: &Settings, model: String) -> Result<()> {
    let source = parse_source(&model, None);
    let notes = match connect::node_if_any(settings, &Default::default()).await? {
        Some(mut admin) => admin.remove(model.clone(), source.ok()).await?,
        None => remove_here(settings, &model, &source?)?,
    };
    for note in &notes {
        terminal::note(line(note));
    }
    terminal::print_line(line(&format!("Whatever was cached of {model} is removed.")))
}

/// Removes a model's files from a machine whose node is not running, and returns any notes.
fn remove_here(settings: &Settings, model: &str, source: &ModelSource) -> Result<Vec<String>> {
    let mut others = runtime::stored_models(settings)?;
    others.retain(|other| !other.source.as_ref().is_some_and(|own| is_named(own, source)));
    match SourceResolver::new(settings.weights.clone()).remove(source, &others) {
        Removal::Removed => Ok(Vec::new()),
        Removal::InUse => Ok(vec![format!("The files of {model} that another model uses stay.")]),
        Removal::Absent => {
            bail!("this machine has nothing of {model}, and no node runs here to ask the others")
        }
    }
}

pub async fn coverage(settings: &Settings, name: String, format: Format) -> Result<()> {
    let usage = connect::node(settings).await?.expert_usage(name.clone()).await?;
    let curve = json::coverage::of(&usage).with_context(|| {
        format!("no expert of {name} has been selected yet; send it some requests first")
    })?;
    if format.json {
        print_json(&json::coverage::json(&name, &curve, 1))
    } else {
        print(&coverage::text(&curve))
    }
}

pub async fn bench(settings: &Settings, arguments: Bench) -> Result<()> {
    let api = match arguments.url {
        Some(url) => Api::over_http(url, arguments.api_key)?,
        None => connect::node(settings).await?.api(settings.admin).await?,
    };
    let model = match arguments.model {
        Some(model) => model,
        None => match &api.models().await?[..] {
            [only] => only.clone(),
            [] => bail!("the server has no model; load one first"),
            names => bail!("the server has {}; choose one with --model", names.join(", ")),
        },
    };
    let report = bench::measure(&api, &model, &arguments.workload, terminal::note).await?;
    if arguments.format.json { print_json(&report) } else { print(&report.to_string()) }
}
