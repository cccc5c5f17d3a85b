//! `covey doctor`: what would keep this machine from serving well, and the remedy for each.
//!
//! - `machine`: its CPU, GPUs, memory, disk and UDP buffers.
//! - `node`: what its running node knows.
//! - `peers`: multicast, and the two ports and the version of every node that it knows of.
//! - `firewall`: each system's commands to open ports.

mod firewall;
mod machine;
mod node;
mod peers;

use std::fmt;

use anyhow::{Result, ensure};
use console::style;
use serde::Serialize;

use crate::{
    cli::Doctor,
    settings::Settings,
    terminal::{self, text},
};

/// The columns before a finding's text: its grade and its check.
const MARGIN: usize = 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Grade {
    Ok,
    /// It works, but not as well as it could.
    Warn,
    Fail,
}

#[derive(Debug, Serialize)]
struct Finding {
    grade: Grade,
    check: &'static str,
    /// It may quote a peer.
    found: String,
    /// Lines of our own.
    remedy: Option<String>,
}

impl Finding {
    fn ok(check: &'static str, found: impl fmt::Display) -> Self {
        Self { grade: Grade::Ok, check, found: found.to_string(), remedy: None }
    }

    fn warn(self, remedy: impl fmt::Display) -> Self {
        Self { grade: Grade::Warn, remedy: Some(remedy.to_string()), ..self }
    }

    fn fail(self, remedy: impl fmt::Display) -> Self {
        Self { grade: Grade::Fail, ..self.warn(remedy) }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let grade = match self.grade {
            Grade::Ok => style("ok  ").green(),
            Grade::Warn => style("warn").yellow(),
            Grade::Fail => style("FAIL").red().bold(),
        };
        writeln!(f, "{grade}  {:11}{}", self.check, text::line(&self.found))?;
        let mut remedy = self.remedy.iter().flat_map(|remedy| remedy.lines());
        remedy.try_for_each(|line| writeln!(f, "{:MARGIN$}{}", "", text::line(line)))
    }
}

/// Fails if any check does, after it has printed them all.
pub async fn run(settings: &Settings, doctor: Doctor) -> Result<()> {
    let invite = doctor.invite.as_deref().map(str::parse).transpose()?;
    let mut profiles = Vec::new();
    let mut report = |more: Vec<Finding>| {
        let lines: String = more.iter().map(Finding::to_string).collect();
        profiles.extend(more);
        if doctor.format.json { Ok(()) } else { terminal::print(&lines) }
    };
    report(machine::examine(settings))?;
    report(node::examine(settings).await)?;
    report(peers::examine(settings, invite).await)?;
    if doctor.format.json {
        terminal::print_json(&profiles)?;
    }
    let failed = profiles.iter().filter(|finding| finding.grade == Grade::Fail).count();
    ensure!(failed == 0, "{failed} of {} checks failed; each has its remedy", profiles.len());
    Ok(())
}
