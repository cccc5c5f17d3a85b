//! The admin calls that are about the node which receives them.

use std::time::Duration;

use covey_actors::{Invite, Network, WeightStore};
use covey_proto::{
    Failure, FailureKind,
    admin::{DescribeNodeResponse, Done, Node, RotateSecretResponse},
    peer::{ModelSource, ModelState, Presence, Progress, ServedModel},
};
use futures::{FutureExt, Stream, StreamExt, future, stream};
use tokio::sync::watch;

use crate::{CoordinatorHandle, catalog_acks::not_stored_message};

/// How long a call waits for the node's work to be on other nodes, which may first fetch weights.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(600);

/// The node that serves the admin calls.
#[derive(Clone)]
pub struct LocalNode {
    /// The node's `--name`.
    pub name: String,
    /// Where the node's HTTP API listens.
    pub api_address: String,
    /// Whether the secret comes from `COVEY_SECRET`.
    pub has_given_secret: bool,
    /// The node's network.
    pub network: Network,
    /// The node's weight store.
    pub weights: WeightStore,
    /// The node's coordinator actor.
    pub coordinator: CoordinatorHandle,
    /// This receives the reason for which the node should stop, once its work is on other nodes.
    pub stop: watch::Sender<Option<Presence>>,
}

impl LocalNode {
    pub(super) fn describe(&self) -> DescribeNodeResponse {
        let invite = Invite {
            secret: self.network.secret().borrow().clone(),
            addresses: self.network.addresses(),
        };
        let name = self.name.clone();
        let api_address = self.api_address.clone();
        DescribeNodeResponse { name, api_address, invite: invite.to_string() }
    }

    /// Pauses, resumes or stops the node, and waits until it is drained. The change goes on if the
    /// caller hangs up.
    pub(super) async fn change_presence(&self, presence: Presence) -> Result<Done, Failure> {
        let node = self.clone();
        let drain = tokio::spawn(async move {
            let is_drained = node.coordinator.set_presence(presence, DRAIN_TIMEOUT).await;
            let view = node.coordinator.view();
            let notes = if presence == Presence::Active {
                Vec::new()
            } else {
                view.borrow().models.iter().filter_map(outage).collect()
            };
            if is_drained && presence >= Presence::Stopping {
                node.stop.send_replace(Some(presence));
            }
            is_drained.then_some(Done { notes })
        });
        let message = "the node is paused, but a model still needs it; see `covey status`";
        let done = drain.await.ok().flatten();
        let done = done.ok_or(Failure::new(FailureKind::Unavailable, message))?;
        if presence < Presence::Stopping
            && let Some(failure) = self.coordinator.store_failure()
        {
            return Err(Failure::new(
                FailureKind::Unavailable,
                not_stored_message(&self.name, &failure),
            ));
        }
        Ok(done)
    }

    /// Rotates the secret, and gives it to those of the status's `nodes` that are not named in
    /// `without`.
    pub(super) async fn rotate(
        &self,
        nodes: Vec<Node>,
        without: &[String],
    ) -> Result<RotateSecretResponse, Failure> {
        let me = format!("{:#}", self.network.mesh().id());
        let others: Vec<_> = nodes.into_iter().filter(|node| node.id != me).collect();
        if let Some(name) =
            without.iter().find(|name| others.iter().all(|node| node.name != **name))
        {
            let message = format!("no other node is named {name:?}; `covey status` lists them");
            return Err(Failure::new(FailureKind::NotFound, message));
        }
        // A node that is connected but has never been shown to the user does not get the secret.
        let is_trusted =
            |id: &String| others.iter().any(|node| node.id == *id && !without.contains(&node.name));
        let linked: Vec<_> = self.network.mesh().links().borrow().keys().copied().collect();
        let peers = linked.into_iter().filter(|peer| is_trusted(&format!("{peer:#}"))).collect();
        let given: Vec<_> = self
            .network
            .rotate_secret(peers)
            .await
            .iter()
            .map(|peer| format!("{peer:#}"))
            .collect();
        if let Some(failure) = self.network.secret_failure().borrow().as_ref() {
            let message =
                not_stored_message(&self.name, &format!("cannot store the new secret ({failure})"));
            let message = format!("{message}; `covey node invite` prints the new invite");
            return Err(Failure::new(FailureKind::Unavailable, message));
        }
        let names = |was_given| {
            others
                .iter()
                .filter(|node| given.contains(&node.id) == was_given)
                .map(|node| node.name.clone())
                .collect()
        };
        Ok(RotateSecretResponse {
            invite: self.describe().invite,
            told: names(true),
            shut_out: names(false),
            is_from_environment: self.has_given_secret,
        })
    }

    /// Downloads and converts a model, and streams the progress. Dropping the stream stops the
    /// work.
    pub(super) fn download(
        &self,
        source: ModelSource,
    ) -> impl Stream<Item = Result<Progress, Failure>> + use<> {
        let (sender, seen) = watch::channel(Progress::default());
        let weights = self.weights.clone();
        let work = async move {
            weights.open(&source, move |progress| drop(sender.send(progress))).await.err()
        };
        let progress = stream::unfold(seen, async |mut seen| {
            seen.changed().await.ok()?;
            let progress = seen.borrow_and_update().clone();
            Some((Ok(progress), seen))
        });
        stream::select(
            progress,
            work.into_stream().filter_map(|failure| future::ready(failure.map(Err))),
        )
    }
}

fn outage(model: &ServedModel) -> Option<String> {
    let note = || format!("{} is now unavailable: {}.", model.name, model.detail);
    (model.state() == ModelState::Unavailable).then(note)
}
