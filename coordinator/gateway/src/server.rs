//! Accepts HTTP connections, with TLS if it is configured, and bounds what idle clients can cost.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use axum::Router;
use covey_memory::{Priority, RequestMemory};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use rustls::{
    ServerConfig,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::{
    io::{self, AsyncRead, AsyncWrite},
    net::TcpListener,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_io_timeout::TimeoutWriter;
use tokio_rustls::TlsAcceptor;

use crate::limits::{HEAD_TIMEOUT, LINGER_TIMEOUT, MAX_CONNECTIONS, MAX_HEAD_BYTES, WRITE_TIMEOUT};

/// The memory of a connection's task and its buffers. TLS doubles it.
const CONNECTION_BYTES: usize = 2 * MAX_HEAD_BYTES;

/// The pause after a failed accept, which usually means that the process is out of files.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A certificate chain and its key.
#[derive(Clone)]
pub struct Tls(TlsAcceptor);

/// A certificate or a key cannot be used.
#[derive(Debug, thiserror::Error)]
#[error(
    "cannot use {path} for TLS: {problem}; --tls-cert and --tls-key take a matching pair of PEM files"
)]
pub struct TlsError {
    path: PathBuf,
    problem: String,
}

impl Tls {
    /// Reads the certificate chain and its key from two PEM files.
    pub fn load(certificate: &Path, key: &Path) -> Result<Self, TlsError> {
        fn blame(path: &Path, problem: impl ToString) -> TlsError {
            TlsError { path: path.to_owned(), problem: problem.to_string() }
        }
        let chain: Vec<_> = CertificateDer::pem_file_iter(certificate)
            .and_then(Iterator::collect)
            .map_err(|cause| blame(certificate, cause))?;
        let secret = PrivateKeyDer::from_pem_file(key).map_err(|cause| blame(key, cause))?;
        let config = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, secret))
            .map_err(|cause| blame(certificate, cause))?;
        Ok(Self(TlsAcceptor::from(Arc::new(config))))
    }
}

/// Serves HTTP until the future is dropped, which ends every connection. At the limit on
/// connections or on memory, further connections wait in the listener's queue.
pub async fn serve(listener: TcpListener, router: Router, tls: Option<Tls>, memory: RequestMemory) {
    let connection_bytes = CONNECTION_BYTES * if tls.is_some() { 2 } else { 1 };
    let mut connections = JoinSet::new();
    loop {
        let lease = memory.lease();
        if lease.grow_to(connection_bytes, Priority::Middle).await.is_err() {
            sleep(ACCEPT_PAUSE).await;
            continue;
        }
        let socket = tokio::select! {
            Some(_) = connections.join_next() => continue,
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => accepted,
        };
        let Ok((socket, _)) = socket else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        // A token is a small write, which must not wait for the previous write's acknowledgement.
        socket.set_nodelay(true).ok();
        let mut socket = TimeoutWriter::new(socket);
        socket.set_timeout(Some(WRITE_TIMEOUT));
        let socket = Box::pin(socket);
        let router = router.clone();
        let tls = tls.clone();
        connections.spawn(async move {
            let _lease = lease;
            let Some(Tls(acceptor)) = tls else { return serve_connection(socket, router).await };
            if let Ok(Ok(stream)) = timeout(HEAD_TIMEOUT, acceptor.accept(socket)).await {
                serve_connection(stream, router).await;
            }
        });
    }
}

async fn serve_connection(mut stream: impl AsyncRead + AsyncWrite + Unpin, router: Router) {
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .max_buf_size(MAX_HEAD_BYTES)
        .header_read_timeout(HEAD_TIMEOUT)
        .serve_connection(TokioIo::new(&mut stream), TowerToHyperService::new(router));
    match connection.await {
        Ok(()) => drop(timeout(LINGER_TIMEOUT, io::copy(&mut stream, &mut io::sink())).await),
        Err(cause) => tracing::debug!("an HTTP connection ended: {cause}"),
    }
}
