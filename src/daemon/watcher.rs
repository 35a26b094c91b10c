//! Keeps one source watched and audited.

use std::panic::AssertUnwindSafe;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{error, warn};

use super::Watched;
use crate::engine::EngineHandle;
use crate::model::{Name, SourceStatus};
use crate::sources::SourceError;

const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// Lets the first read of the backlog go ahead.
const FIRST_AUDIT: Duration = Duration::from_secs(3);
const AUDIT_RETRY: Duration = Duration::from_secs(60);
const AUDIT_INTERVAL: Duration = Duration::from_secs(600);

pub async fn run(engine: EngineHandle, name: Name, watched: Watched, stop: CancellationToken) {
    tokio::join!(watch(&engine, &name, &watched, &stop), stop.run_until_cancelled(audit(&engine, &name, &watched)));
}

async fn watch(engine: &EngineHandle, name: &Name, watched: &Watched, stop: &CancellationToken) {
    let mut pause = FIRST_RETRY;
    let mut last_reason = String::new();
    loop {
        let began = Instant::now();
        // A fresh feed leaves behind whatever a failed attempt had not committed.
        let attempt = AssertUnwindSafe(watched.source.watch(&mut watched.feed.fork(), stop)).catch_unwind().await;
        let reason = match attempt {
            Ok(Ok(()) | Err(SourceError::Stopping)) => return,
            Ok(Err(error)) => error.to_string(),
            Err(_) => "dlqd met an internal error while reading it".into(),
        };
        if began.elapsed() > 3 * LONGEST_RETRY {
            pause = FIRST_RETRY;
            last_reason = String::new();
        }
        if reason != last_reason {
            error!("cannot watch {name}, and will keep trying: {reason}");
            last_reason.clone_from(&reason);
        }
        let source = name.clone();
        _ = engine.call(move |engine| engine.set_source_status(&source, SourceStatus::Down, Some(reason))).await;
        if stop.run_until_cancelled(sleep(pause)).await.is_none() {
            return;
        }
        pause = (pause * 2).min(LONGEST_RETRY);
    }
}

async fn audit(engine: &EngineHandle, name: &Name, watched: &Watched) {
    sleep(FIRST_AUDIT).await;
    let mut last_refusal = None;
    loop {
        let findings = watched.source.audit().await;
        // An unreachable broker is the watcher's to report.
        if let Err(refusal @ SourceError::Denied(_)) = &findings
            && last_refusal.replace(refusal.to_string()) != Some(refusal.to_string())
        {
            warn!("cannot audit {name}: {refusal}");
        }
        let source = name.clone();
        let pause = if findings.is_ok() { AUDIT_INTERVAL } else { AUDIT_RETRY };
        _ = engine.call(move |engine| engine.set_findings(&source, findings.ok())).await;
        sleep(pause).await;
    }
}
