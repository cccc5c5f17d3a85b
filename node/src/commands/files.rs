//! Commands that read a model's files and need no node.

use std::{
    fs,
    ops::ControlFlow,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::{Context, Result, ensure};
use covey_actors::{SourceResolver, conversion_type, is_gguf, parse_source};
use covey_convert::Conversion;
use covey_formats::Metadata;
use covey_proto::peer::Progress;
use covey_text::{ChatRequest, ChatTemplate, Tokenizer, ZonedDateTime};
use tokio::{signal, task::spawn_blocking};

use super::named;
use crate::{
    cli::{Convert, Render},
    settings::{Settings, read_template},
    terminal::{self, text},
};

pub async fn convert(settings: &Settings, Convert { model, quant, output }: Convert) -> Result<()> {
    // The file is replaced, so a slip of the hand must not be able to name the checkpoint's own.
    ensure!(is_gguf(&output), "--output {} must end in .gguf", output.display());
    let library = SourceResolver::new(settings.weights.clone());
    let source = parse_source(&model, quant.as_deref())?;
    let pinned = library.read_header(&source, terminal::own_meter()).await?.source;
    ensure!(
        !is_gguf(&pinned.quant) && !Path::new(&pinned.to_string()).is_file(),
        "{model} is already a GGUF file; convert a Hugging Face checkpoint, or use llama-quantize"
    );
    let folder = library.fetch(&source, terminal::own_meter()).await?;
    let conversion = Conversion::plan(&folder, conversion_type(&source.quant)?)?;

    // Ctrl-C abandons the work, so that the unfinished file is removed.
    let interrupted = Arc::new(AtomicBool::new(false));
    let interrupt = Arc::clone(&interrupted);
    actix::spawn(async move { interrupt.store(signal::ctrl_c().await.is_ok(), Ordering::Relaxed) });
    let meter = terminal::own_meter();
    let path = output.clone();
    let progress = move |done_bytes, total_bytes| {
        meter(Progress { activity: "converting".into(), done_bytes, total_bytes });
        match interrupted.load(Ordering::Relaxed) {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    };
    spawn_blocking(move || conversion.write(&path, progress)).await??;
    let size = text::bytes(fs::metadata(&output)?.len());
    terminal::print_line(format_args!("Wrote {} ({size}).", output.display()))
}

pub async fn tokenize(settings: &Settings, model: &str) -> Result<()> {
    let tokenizer = Tokenizer::from_metadata(&vocabulary(settings, model).await?)?;
    let tokens = tokenizer.encode_with_control(&terminal::read_stdin()?);
    terminal::print_line(serde_json::to_string(&tokens)?)
}

pub async fn render(settings: &Settings, render: Render) -> Result<()> {
    let metadata = vocabulary(settings, &render.model).await?;
    let mut template = match &render.chat_template {
        Some(path) => ChatTemplate::for_model(&read_template(path)?, &metadata)?,
        None => ChatTemplate::from_metadata(&metadata)?,
    };
    if let Some(bos) = &render.bos {
        template = template.with_bos(bos);
    }
    if let Some(eos) = &render.eos {
        template = template.with_eos(eos);
    }
    let request = serde_json::from_str(without_mark(&terminal::read_stdin()?))
        .context(r#"standard input must be a JSON chat request, like {"messages": [...]}"#)?;
    terminal::print_model_text(
        &template.render(&ChatRequest::from_json(&request)?, &ZonedDateTime::now())?,
    )
}

/// A model's tokenizer and template. No weights are read.
async fn vocabulary(settings: &Settings, model: &str) -> Result<Metadata> {
    let source = named::source(settings, model, None).await?;
    let library = SourceResolver::new(settings.weights.clone());
    Ok(library.read_vocabulary(&source, terminal::own_meter()).await?)
}

/// Windows editors begin UTF-8 with a byte-order mark, which is no part of the text.
fn without_mark(text: &str) -> &str {
    text.trim_start_matches('\u{feff}')
}
