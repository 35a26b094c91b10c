//! The HTTP/1.1 server: it accepts connections, up to a limit, and hands their requests to the router.

use std::io::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::extract::ConnectInfo;
use futures_util::FutureExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::connection::{BUSY, ClientConnection};

/// Each producer that waits for a throttle holds one connection. More connections take more memory.
const MAX_CONNECTIONS: u32 = 4096;
/// The limit on a request's headers. It leaves room for the large cookies of a company's single sign-on.
const MAX_HEADER_BYTES: usize = 64 << 10;
/// How long a client may take to send its headers, and so how long an idle connection is kept.
/// It is above the 60 s after which most proxies close theirs.
const HEADER_TIMEOUT: Duration = Duration::from_secs(75);
/// The pause after a failed accept, which usually means that the process is out of file descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(250);

/// Serves until `stopping` is cancelled. It then finishes the requests in progress, and returns.
pub async fn serve(listener: TcpListener, router: Router, stopping: CancellationToken) {
    // This builds the routes once. Otherwise axum would build them for each request.
    let router = router.with_state::<()>(());
    let free_connections = Arc::new(Semaphore::new(MAX_CONNECTIONS as usize));
    while let Some(accepted) = stopping.run_until_cancelled(listener.accept()).await {
        let (stream, peer) = match accepted {
            Ok(connection) => connection,
            Err(error) => {
                warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY).await;
                continue;
            }
        };
        let Ok(permit) = free_connections.clone().try_acquire_owned() else {
            if let Ok(mut stream) = stream.into_std() {
                _ = stream.write(BUSY);
            }
            continue;
        };
        let router = router.clone();
        let stopping = stopping.clone();
        tokio::spawn(async move {
            serve_connection(stream, peer, router, stopping).await;
            drop(permit);
        });
    }
    drop(listener);
    _ = free_connections.acquire_many(MAX_CONNECTIONS).await;
}

async fn serve_connection(stream: TcpStream, peer: SocketAddr, router: Router, stopping: CancellationToken) {
    _ = stream.set_nodelay(true);
    let in_request = Arc::new(AtomicBool::new(false));
    let stream = TokioIo::new(ClientConnection::new(stream, in_request.clone()));
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: hyper::Request<Incoming>| {
        request.extensions_mut().insert(ConnectInfo(peer));
        in_request.store(true, Ordering::Relaxed);
        let in_request = in_request.clone();
        router.call(request).inspect(move |_| in_request.store(false, Ordering::Relaxed))
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).max_buf_size(MAX_HEADER_BYTES);
    let mut connection = std::pin::pin!(builder.serve_connection(stream, service));
    let is_stopping = stopping.run_until_cancelled(connection.as_mut()).await.is_none();
    if is_stopping {
        connection.as_mut().graceful_shutdown();
        _ = connection.await;
    }
}
