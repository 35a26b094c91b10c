//! The task that sends the daily digest when its time has come.

use std::time::{Duration, Instant};

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::error;

use crate::engine::{EngineHandle, Stopped};

/// How often the task asks whether a digest is due. The digest is late by at most this much.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// How long sources get to connect and catch up after a start. A digest before that would find their queues unknown.
const START_DELAY: Duration = Duration::from_secs(60);
/// The pause after the ledger could not be read. It keeps a lasting problem from filling the log.
const RETRY_INTERVAL: Duration = Duration::from_secs(600);

/// Runs until `stop`. A digest that a stop interrupts is still due at the next start.
pub async fn run(engine: EngineHandle, stop: CancellationToken) {
    stop.run_until_cancelled(send_when_due(&engine)).await;
}

async fn send_when_due(engine: &EngineHandle) -> Result<(), Stopped> {
    let started = Instant::now();
    loop {
        sleep(CHECK_INTERVAL).await;
        let config = engine.config();
        let is_starting = !config.sources.is_empty() && started.elapsed() < START_DELAY;
        if config.digest.receivers.is_empty() || is_starting {
            continue;
        }
        let Some(draft) = engine.call(|engine| engine.due_digest()).await? else { continue };
        match engine.complete_digest(draft).await {
            Ok(draft) => engine.call(move |engine| engine.send_due_digest(&draft)).await?,
            Err(problem) => {
                error!("cannot read the ledger for the digest: {problem}");
                sleep(RETRY_INTERVAL).await;
            }
        }
    }
}
