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

use crate::{CoordinatorHandle, catalog_acks::unstored};

/// How long a call waits for the node's work to be on other nodes, which may first fetch weights.
const HANDOVER_LIMIT: Duration = Duration::from_secs(600);

/// The node that serves the admin calls.
#[derive(Clone)]
pub struct LocalNode {
    /// Its `--name`.
    pub name: String,
    /// Where its HTTP API listens.
    pub api_address: String,
    /// Whether its secret is from `COVEY_SECRET`.
    pub has_given_secret: bool,
    /// Its network.
    pub network: Network,
    /// Its weight store.
    pub weights: WeightStore,
    /// Its coordinator actor.
    pub coordinator: CoordinatorHandle,
    /// Is told why the node should stop, once its work is elsewhere.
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

    /// The node goes on with it if the caller hangs up.
    pub(super) async fn give_up_work(&self, presence: Presence) -> Result<Done, Failure> {
        let node = self.clone();
        let handover = tokio::spawn(async move {
            let is_relieved = node.coordinator.set_presence(presence, HANDOVER_LIMIT).await;
            let view = node.coordinator.view();
            let notes = view
                .borrow()
                .models
                .iter()
                .filter(|_| presence != Presence::Active)
                .filter_map(outage)
                .collect();
            if is_relieved && presence >= Presence::Stopping {
                node.stop.send_replace(Some(presence));
            }
            is_relieved.then_some(Done { notes })
        });
        let message = "the node is paused, but a model still needs it; see `covey status`";
        let done = handover.await.ok().flatten();
        let done = done.ok_or(Failure::new(FailureKind::Unavailable, message))?;
        match self.coordinator.store_failure().filter(|_| presence < Presence::Stopping) {
            Some(failure) => {
                Err(Failure::new(FailureKind::Unavailable, unstored(&self.name, &failure)))
            }
            None => Ok(done),
        }
    }

    /// `nodes` are those of the status.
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
        // A node that is linked and has never been shown to the user gets nothing.
        let is_trusted =
            |id: &String| others.iter().any(|node| node.id == *id && !without.contains(&node.name));
        let linked: Vec<_> = self.network.mesh().links().borrow().keys().copied().collect();
        let peers = linked.into_iter().filter(|peer| is_trusted(&format!("{peer:#}"))).collect();
        let given: Vec<_> =
            self.network.rotate_secret(peers).await.iter().map(|it| format!("{it:#}")).collect();
        if let Some(failure) = self.network.secret_failure().borrow().as_ref() {
            let message = unstored(&self.name, &format!("cannot store the new secret ({failure})"));
            let message = format!("{message}; `covey node invite` prints the new invite");
            return Err(Failure::new(FailureKind::Unavailable, message));
        }
        let names = |was_given| {
            others
                .iter()
                .filter(|it| given.contains(&it.id) == was_given)
                .map(|it| it.name.clone())
                .collect()
        };
        Ok(RotateSecretResponse {
            invite: self.describe().invite,
            told: names(true),
            shut_out: names(false),
            is_from_environment: self.has_given_secret,
        })
    }

    /// The progress of a download and a conversion, which stop if it is dropped.
    pub(super) fn download(
        &self,
        source: ModelSource,
    ) -> impl Stream<Item = Result<Progress, Failure>> + use<> {
        let (meter, seen) = watch::channel(Progress::default());
        let weights = self.weights.clone();
        let work = async move { weights.open(&source, move |it| drop(meter.send(it))).await.err() };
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
