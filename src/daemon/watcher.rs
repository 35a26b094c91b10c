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
/// How soon a new queue is audited. An audit reads the whole broker, so a shorter time costs more where queues come and go.
const NEW_QUEUE_CHECK: Duration = Duration::from_secs(30);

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
        let source = name.clone();
        _ = engine.call(move |engine| engine.start_audit(&source)).await;
        let findings = watched.source.audit().await;
        // An unreachable broker is the watcher's to report.
        if let Err(refusal @ SourceError::Denied(_)) = &findings
            && last_refusal.replace(refusal.to_string()) != Some(refusal.to_string())
        {
            warn!("cannot audit {name}: {refusal}");
        }
        let source = name.clone();
        let succeeded = findings.is_ok();
        _ = engine.call(move |engine| engine.finish_audit(&source, findings.ok())).await;
        if succeeded {
            _ = tokio::time::timeout(AUDIT_INTERVAL, wait_for_unaudited_queue(engine, name)).await;
        } else {
            sleep(AUDIT_RETRY).await;
        }
    }
}

async fn wait_for_unaudited_queue(engine: &EngineHandle, name: &Name) {
    loop {
        sleep(NEW_QUEUE_CHECK).await;
        let source = name.clone();
        if engine.call(move |engine| engine.has_unaudited_queues(&source)).await.unwrap_or(false) {
            return;
        }
    }
}
