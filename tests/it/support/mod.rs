//! What the tests share: child processes, a daemon, a receiver of alerts, and waiting.

mod daemon;
mod postgres;
mod process;
mod receiver;
mod tls;

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, AtomicU32, Ordering};
use std::time::{Duration, Instant};

pub use daemon::{BINARY, Daemon, Output, dlqd};
pub use postgres::Postgres;
pub use process::Process;
pub use receiver::{Call, Receiver};
pub use tls::Certificates;

/// Generous, because it only matters when a test fails, and the machine may be busy.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `probe` gives `Ok`. On giving up it shows the last `Err`.
pub async fn eventually<T, F: Future<Output = Result<T, String>>>(what: &str, mut probe: impl FnMut() -> F) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match probe().await {
            Ok(value) => return value,
            Err(last) => assert!(Instant::now() < deadline, "gave up waiting for {what}: {last}"),
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// A loopback port below the ephemeral range, so that no outgoing connection takes it before the server does.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let first = (std::process::id() % 100) as u16 * 200;
    loop {
        let port = 11000 + (first + NEXT.fetch_add(1, Ordering::Relaxed)) % 20000;
        if TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return port;
        }
    }
}

/// A name that no other test uses.
pub fn unique(stem: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("{stem}{}x{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed))
}

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// Something that `scripts/setup` installed.
pub fn tool(name: &str) -> PathBuf {
    let path =
        std::env::var_os("DLQD_TOOLS").map_or_else(|| repository().join("target/tools"), PathBuf::from).join(name);
    assert!(path.exists(), "{} is missing: run scripts/test, which installs it", path.display());
    path
}

pub fn http() -> reqwest::Client {
    ::dlqd::testing::client_for("http://127.0.0.1").timeout(PATIENCE).build().unwrap()
}
