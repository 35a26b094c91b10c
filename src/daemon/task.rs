//! A background task that can be asked to stop, and the signals that ask the whole daemon to stop.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

/// How long a task may take to finish. Longer lets more work end cleanly, but three rounds of it must fit
/// in the 30 seconds that Kubernetes allows for a stop.
const GRACE_PERIOD: Duration = Duration::from_secs(8);
/// The signal that a process gets when a file reaches its size limit. By default it kills the process.
const SIGXFSZ: i32 = 25;

/// A spawned task, with the token that asks it to stop.
pub struct Task {
    stop: CancellationToken,
    done: JoinHandle<()>,
}

impl Task {
    pub fn spawn<F: Future<Output = ()> + Send + 'static>(work: impl FnOnce(CancellationToken) -> F) -> Self {
        let stop = CancellationToken::new();
        Self { done: tokio::spawn(work(stop.clone())), stop }
    }

    /// Asks the tasks to stop and waits for them. A task that outlasts the grace period is aborted.
    pub async fn finish_all(tasks: impl IntoIterator<Item = Self>) {
        Self::finish_all_within(GRACE_PERIOD, tasks).await;
    }

    /// Like `finish_all`, with another grace period.
    pub async fn finish_all_within(grace_period: Duration, tasks: impl IntoIterator<Item = Self>) {
        let finish = async |mut task: Self| {
            task.stop.cancel();
            if tokio::time::timeout(grace_period, &mut task.done).await.is_err() {
                task.done.abort();
            }
        };
        join_all(tasks.into_iter().map(finish)).await;
    }
}

/// SIGTERM and SIGINT. Listening starts early, so that a signal during start-up is not missed.
pub struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    pub fn listen() -> std::io::Result<Self> {
        // Once this signal has a handler, a file at its size limit gives a write error, as a full disk does.
        drop(signal(SignalKind::from_raw(SIGXFSZ))?);
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    /// Returns when either signal arrives.
    pub async fn wait(mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}
