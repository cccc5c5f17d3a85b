//! Connects to this machine's node.

use anyhow::{Context, Result};

use crate::{
    client::Admin,
    settings::{MachineFlags, Settings},
    terminal,
};

pub fn token(settings: &Settings) -> Result<String> {
    let secret = settings.cluster_secret()?.with_context(|| {
        format!(
            "no node has run from {}; start one with `covey node join`, or give a node's \
             --data-dir or COVEY_SECRET",
            settings.data_dir.display()
        )
    })?;
    Ok(secret.admin_token())
}

/// Connects to the node, for a command that needs one.
pub async fn node(settings: &Settings) -> Result<Admin> {
    Admin::connect(settings.admin, &token(settings)?).await
}

/// Connects to the node if one runs, for a command that can otherwise embed one. The `machine`
/// flags apply only to an embedded node, so the user is told when they are ignored.
pub async fn node_if_any(settings: &Settings, machine: &MachineFlags) -> Result<Option<Admin>> {
    let admin = match settings.cluster_secret()? {
        _ if settings.admin_given => Some(node(settings).await?),
        Some(secret) => Admin::connect(settings.admin, &secret.admin_token()).await.ok(),
        None => None,
    };
    if admin.is_some() && *machine != MachineFlags::default() {
        terminal::note(format_args!(
            "Using the node at {}, which keeps its own name, memory, threads, devices and cache.",
            settings.admin
        ));
    }
    Ok(admin)
}
