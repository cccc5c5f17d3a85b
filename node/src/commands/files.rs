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

use super::model_arg;
use crate::{
    cli::{Convert, Render},
    settings::{Settings, read_template},
    terminal::{self, text},
};

pub async fn convert(settings: &Settings, Convert { model, quant, output }: Convert) -> Result<()> {
    // The output is overwritten, so a typo must not be able to name one of the checkpoint's own
    // files.
    ensure!(is_gguf(&output), "--output {} must end in .gguf", output.display());
    let resolver = SourceResolver::new(settings.weights.clone());
    let source = parse_source(&model, quant.as_deref())?;
    let pinned = resolver.read_header(&source, terminal::local_progress()).await?.source;
    ensure!(
        !is_gguf(&pinned.quant) && !Path::new(&pinned.to_string()).is_file(),
        "{model} is already a GGUF file; convert a Hugging Face checkpoint, or use llama-quantize"
    );
    let folder = resolver.fetch(&source, terminal::local_progress()).await?;
    let conversion = Conversion::plan(&folder, conversion_type(&source.quant)?)?;

    // Ctrl-C abandons the work, so that the unfinished file is removed.
    let interrupted = Arc::new(AtomicBool::new(false));
    let interrupt = Arc::clone(&interrupted);
    actix::spawn(async move { interrupt.store(signal::ctrl_c().await.is_ok(), Ordering::Relaxed) });
    let progress_display = terminal::local_progress();
    let path = output.clone();
    let progress = move |done_bytes, total_bytes| {
        progress_display(Progress { activity: "converting".into(), done_bytes, total_bytes });
        if interrupted.load(Ordering::Relaxed) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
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
    let request = serde_json::from_str(strip_bom(&terminal::read_stdin()?))
        .context(r#"standard input must be a JSON chat request, like {"messages": [...]}"#)?;
    terminal::print_model_text(
        &template.render(&ChatRequest::from_json(&request)?, &ZonedDateTime::now())?,
    )
}

/// Reads a model's tokenizer and template, and none of its weights.
async fn vocabulary(settings: &Settings, model: &str) -> Result<Metadata> {
    let source = model_arg::source(settings, model, None).await?;
    let resolver = SourceResolver::new(settings.weights.clone());
    Ok(resolver.read_vocabulary(&source, terminal::local_progress()).await?)
}

/// Strips the byte-order mark with which Windows editors begin UTF-8.
fn strip_bom(text: &str) -> &str {
    text.trim_start_matches('\u{feff}')
}
