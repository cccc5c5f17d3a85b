//! `covey doctor`: finds what would keep this machine from serving well, and gives the remedy for
//! each finding.
//!
//! - `machine`: checks the CPU, GPUs, memory, disk and UDP buffers.
//! - `node`: reports what the machine's running node knows.
//! - `peers`: checks multicast, and the two ports and the version of every known node.
//! - `firewall`: each operating system's commands to open ports.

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
    /// The thing checked works, but not as well as it could.
    Warn,
    Fail,
}

#[derive(Debug, Serialize)]
struct Finding {
    grade: Grade,
    check: &'static str,
    /// What was found. It may quote a peer, so it is escaped to a single line.
    found: String,
    /// What to do about the finding. This is Covey's own text, and may have several lines.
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

/// Runs every check, prints the findings, and then fails if any check did.
pub async fn run(settings: &Settings, doctor: Doctor) -> Result<()> {
    let invite = doctor.invite.as_deref().map(str::parse).transpose()?;
    let mut findings = Vec::new();
    let mut report = |more: Vec<Finding>| {
        let lines: String = more.iter().map(Finding::to_string).collect();
        findings.extend(more);
        if doctor.format.json { Ok(()) } else { terminal::print(&lines) }
    };
    report(machine::examine(settings))?;
    report(node::examine(settings).await)?;
    report(peers::examine(settings, invite).await)?;
    if doctor.format.json {
        terminal::print_json(&findings)?;
    }
    let failed = findings.iter().filter(|finding| finding.grade == Grade::Fail).count();
    ensure!(failed == 0, "{failed} of {} checks failed; each has its remedy", findings.len());
    Ok(())
}
