//! A node that opens ports and runs until it is stopped.

use std::{
    future, io,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use covey_actors::{Identity, Invite, Network, NetworkConfig};
use covey_core::admin::routes;
use covey_gateway::Tls;
use covey_proto::{admin::LoadRequest, peer::Presence};
use futures::{FutureExt, future::OptionFuture};
use tokio::{net::TcpListener, signal};
use tonic::transport::{Server, server::TcpIncoming};

use super::{Services, awake, data_dir::DataDir};
use crate::{
    client::{Admin, CallError, reachable},
    settings::{LoadFlags, Settings},
    terminal,
};

/// The pause before `--model` is tried again.
const LOAD_RETRY: Duration = Duration::from_secs(2);

/// How long a node that gets a stop signal waits for others to take its work.
const HANDOVER_LIMIT: Duration = Duration::from_secs(30);

/// How long the node's own clients' requests have to finish first. They must get their last events
/// before a service manager kills the node, which Docker does after 10 s.
const REQUESTS_LIMIT: Duration = Duration::from_secs(5);

/// How long the node's last answers have to be sent.
const FLUSH_TIME: Duration = Duration::from_millis(100);

/// Runs a node, and returns when it is told to stop.
pub async fn serve(settings: &Settings, invite: Option<Invite>, replace: bool) -> Result<()> {
    settings.check_access()?;
    let model = settings.model.as_deref().map(|model| LoadFlags::default().request(model));
    let model = model.transpose()?;
    let tls = settings.tls.as_ref().map(|files| Tls::load(&files.certificate, &files.key));
    let tls = tls.transpose()?;
    let stopped = stop_signal().context("cannot listen for signals")?;
    exit_when_an_actor_panics();

    let api = bind(settings.api, "--api").await?;
    let admin = bind(settings.admin, "--admin").await?;
    let api_address = api.local_addr()?;
    let admin_address = admin.local_addr()?;
    // The `covey` command may not trust the certificate, so it gets a plain port, under the same keys.
    let plain = match tls {
        Some(_) => Some(bind((Ipv4Addr::LOCALHOST, 0).into(), "--api").await?),
        None => None,
    };
    let own_address = plain.as_ref().unwrap_or(&api).local_addr()?;
    let data_dir = DataDir::lock(&settings.data_dir)?;
    let (invited, inviters) = invite.map(|invite| (invite.secret, invite.addresses)).unzip();
    let cluster = data_dir.choose_cluster(invited, settings.secret.clone(), replace)?;
    let inviters = inviters.iter().flatten().map(SocketAddr::to_string);
    let network = Network::start(NetworkConfig {
        identity: Identity::load_or_create(&settings.data_dir)?,
        name: settings.name.clone(),
        secret: cluster.secret.clone(),
        listen: settings.listen,
        peers: settings.peers.iter().cloned().chain(inviters).collect(),
        mdns: settings.mdns,
        data_dir: settings.data_dir.clone(),
    })
    .await?;

    let invite = Invite { secret: cluster.secret.clone(), addresses: network.addresses() };
    let token = cluster.secret.admin_token();
    let catalog_dir = Some(data_dir.catalog_dir(&cluster)?);
    let services = super::start(settings, network.clone(), catalog_dir, own_address.to_string())?;
    data_dir.store_cluster(&cluster)?;
    if !settings.may_sleep {
        awake::start(network.mesh().clone(), services.stage_reports.clone())?;
    }

    let listen: Vec<_> = invite.addresses.iter().map(SocketAddr::to_string).collect();
    tracing::info!(
        listen = %listen.join(","), api = %api_address, admin = %admin_address,
        "{} is running in cluster {}", settings.name, cluster.secret.cluster_id()
    );
    let scheme = if tls.is_some() { "https" } else { "http" };
    tracing::info!("the dashboard is at {scheme}://{}", reachable(api_address));
    if cluster.is_new {
        terminal::note("Created a cluster. To add a machine, run `covey node join` there with:");
        terminal::print_line(&invite)?;
    }

    let own_admin = Admin::in_process(routes(services.node.clone()), &token);
    let admin = TcpIncoming::from(admin).with_nodelay(Some(true));
    let serve_api = |listener, tls| {
        covey_gateway::serve(listener, services.api.clone(), tls, services.request_memory.clone())
    };
    let plain = plain.map(|listener| serve_api(listener, None));
    let outcome = tokio::select! {
        () = serve_api(api, tls) => Ok(()),
        Some(()) = OptionFuture::from(plain) => Ok(()),
        served = Server::builder().add_routes(routes(services.node.clone())).serve_with_incoming(admin) => {
            served.context("the admin server stopped")
        }
        () = network.rejected_as_duplicate() => Err(anyhow!(
            "the cluster rejected this node: a node that started earlier has the same key, so \
             one data folder is a copy of the other; delete {}, and start again",
            settings.data_dir.join("identity").display()
        )),
        error = load_at_start(own_admin, model) => Err(error).context("cannot load --model"),
        outcome = stop(&services, settings, stopped) => outcome,
    };
    network.shutdown().await;
    outcome
}

/// Returns when the node should stop, with its clients answered and its work on other nodes. A second
/// signal ends the wait.
async fn stop(
    Services { node, gateway, .. }: &Services,
    settings: &Settings,
    stopped: impl Future<Output = ()>,
) -> Result<()> {
    let mut stop_requests = node.stop.subscribe();
    let presence = tokio::select! {
        () = stopped => None,
        presence = stop_requests.wait_for(Option::is_some) => *presence?,
    };
    if presence == Some(Presence::Leaving) {
        node.network.secret().borrow().forget(&settings.data_dir)?;
    }
    let second_signal = stop_signal()?.shared();
    let grace = tokio::time::timeout(REQUESTS_LIMIT, second_signal.clone());
    gateway.close(grace.map(drop)).await;
    if presence.is_none() && !node.network.mesh().links().borrow().is_empty() {
        tracing::info!("moving this node's work to the others; signal again to stop at once");
        tokio::select! {
            _ = node.coordinator.set_presence(Presence::Stopping, HANDOVER_LIMIT) => {}
            () = second_signal => {}
        }
    }
    tokio::time::sleep(FLUSH_TIME).await;
    Ok(())
}

async fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    TcpListener::bind(address).await.map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => anyhow!(
            "{address} is already in use, perhaps by another node; stop that, or choose another \
             port with {flag}"
        ),
        _ => anyhow!("cannot listen on {address}: {error}; choose another address with {flag}"),
    })
}

/// Loads `--model`, retrying through temporary failures such as an election or nodes that have yet
/// to join. This returns only with a permanent failure.
async fn load_at_start(mut admin: Admin, request: Option<LoadRequest>) -> CallError {
    let Some(request) = request else { return future::pending().await };
    let mut last_logged = String::new();
    loop {
        let attempt = async {
            if admin.status().await?.models.iter().all(|model| model.name != request.name) {
                admin.load(request.clone(), terminal::load_progress()).await?;
            }
            Ok::<_, CallError>(())
        };
        match attempt.await {
            Ok(()) => return future::pending().await,
            Err(error) if !error.is_retryable() => return error,
            Err(error) if error.to_string() != last_logged => {
                last_logged = error.to_string();
                tracing::warn!("waiting to load {}: {last_logged}", request.name);
            }
            Err(_) => {}
        }
        tokio::time::sleep(LOAD_RETRY).await;
    }
}

/// Makes a panic in an actor end the process. The cluster recovers from a node that is gone, but
/// not from one that sends heartbeats without a stage worker. The actors' threads are those whose
/// names start with `covey-`.
fn exit_when_an_actor_panics() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        if std::thread::current().name().is_some_and(|name| name.starts_with("covey-")) {
            std::process::exit(101);
        }
    }));
}

fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    let mut terminate = signal::unix::signal(signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut terminate = signal::windows::ctrl_close()?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            Ok(()) = signal::ctrl_c() => {}
        }
    })
}
