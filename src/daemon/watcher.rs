//! The task that watches one source. It starts the source again after each failure, and audits it from time to time.

use std::panic::AssertUnwindSafe;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{error, warn};

use super::OpenSource;
use crate::engine::EngineHandle;
use crate::model::{Name, SourceStatus};
use crate::sources::SourceError;

/// The pause after the first failure. It is short, so that a dropped connection loses little time.
const FIRST_RETRY: Duration = Duration::from_millis(250);
/// The longest pause between attempts. A longer one would spare a broken broker, but notice its return later.
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// How long an attempt must have worked for its failure to count as a new problem, with a short pause again.
const STABLE_AFTER: Duration = Duration::from_secs(30);
/// The delay before the first audit. It lets the first read of the backlog go ahead.
const FIRST_AUDIT: Duration = Duration::from_secs(3);
/// The pause after a failed audit. The usual reason is a missing permission, which no quick retry would fix.
const AUDIT_RETRY: Duration = Duration::from_secs(60);
/// The time between audits. Broker settings change rarely, and an audit reads the whole broker.
const AUDIT_INTERVAL: Duration = Duration::from_secs(600);
/// How soon a new queue is audited. An audit reads the whole broker, so a shorter time costs more where queues come and go.
const NEW_QUEUE_CHECK: Duration = Duration::from_secs(30);

pub async fn run(engine: EngineHandle, name: Name, open: OpenSource, stop: CancellationToken) {
    tokio::join!(watch(&engine, &name, &open, &stop), stop.run_until_cancelled(audit(&engine, &name, &open)));
}

/// Lets the source report until `stop`. After a failure it marks the source as down, and tries again with backoff.
async fn watch(engine: &EngineHandle, name: &Name, open: &OpenSource, stop: &CancellationToken) {
    let mut pause = FIRST_RETRY;
    let mut last_reason = String::new();
    loop {
        let began = Instant::now();
        // A fresh feed leaves behind whatever a failed attempt had not committed.
        let attempt = AssertUnwindSafe(open.source.watch(&mut open.feed.fork(), stop)).catch_unwind().await;
        let reason = match attempt {
            Ok(Ok(()) | Err(SourceError::Stopping)) => return,
            Ok(Err(error)) => error.to_string(),
            Err(_) => "dlqd met an internal error while reading it".into(),
        };
        if began.elapsed() > STABLE_AFTER {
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

/// Audits the source for ever: at intervals, and soon after a new queue appears.
async fn audit(engine: &EngineHandle, name: &Name, open: &OpenSource) {
    sleep(FIRST_AUDIT).await;
    let mut last_refusal = None;
    loop {
        let source = name.clone();
        _ = engine.call(move |engine| engine.start_audit(&source)).await;
        let findings = open.source.audit().await;
        // Only a new refusal is logged here. `watch` reports a broker that cannot be reached.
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
