//! Commands that change who is in the cluster, and who takes work.

use anyhow::Result;
use covey_proto::peer::Presence;

use super::connect;
use crate::{
    cli::Invite,
    settings::Settings,
    terminal::{self, text::line},
};

pub async fn invite(settings: &Settings, Invite { rotate, without }: Invite) -> Result<()> {
    let mut admin = connect::node(settings).await?;
    if !rotate {
        return terminal::print_line(admin.describe_node().await?.invite);
    }
    let rotated = admin.rotate_secret(without).await?;
    for (names, outcome) in [
        (rotated.told, "Given the new secret"),
        (
            rotated.shut_out,
            "Shut out, until they run `covey node join --replace` with the new invite",
        ),
    ] {
        if !names.is_empty() {
            terminal::note(line(&format!("{outcome}: {}.", names.join(", "))));
        }
    }
    if rotated.is_from_environment {
        terminal::note(
            "COVEY_SECRET has the old secret. Unset it, and each node uses the one that it stored.",
        );
    }
    terminal::print_line(rotated.invite)
}

pub async fn set_presence(settings: &Settings, presence: Presence) -> Result<()> {
    let mut admin = connect::node(settings).await?;
    let name = admin.describe_node().await?.name;
    for note in admin.set_presence(presence).await? {
        terminal::note(line(&note));
    }
    let outcome = match presence {
        Presence::Active => "takes work again",
        Presence::Paused => "is paused, also after a restart. `covey node resume` undoes that",
        Presence::Stopping => "is stopping",
        Presence::Leaving => "has left the cluster",
    };
    terminal::print_line(line(&format!("{name} {outcome}.")))
}

pub async fn forget(settings: &Settings, name: String) -> Result<()> {
    connect::node(settings).await?.forget(name.clone()).await?;
    terminal::print_line(line(&format!("{name} is forgotten.")))
}
