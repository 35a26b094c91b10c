//! Runs librdkafka's blocking calls on a thread of their own. Creating and dropping a client block too.

use std::sync::mpsc;
use std::thread;

use tokio::sync::oneshot;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::sources::SourceError;

type ThreadTask<T> = Box<dyn FnOnce(&mut T) + Send>;

/// A thread that owns a `T`. Dropping the worker cancels the token that the `T` was built with.
pub struct BlockingThread<T> {
    jobs: mpsc::Sender<ThreadTask<T>>,
    ended: oneshot::Receiver<()>,
    cancel: DropGuard,
}

impl<T: 'static> BlockingThread<T> {
    /// Starts the thread, and builds its `T` there.
    pub async fn start(
        build: impl FnOnce(CancellationToken) -> Result<T, SourceError> + Send + 'static,
    ) -> Result<Self, SourceError> {
        let (jobs, inbox) = mpsc::channel::<ThreadTask<T>>();
        let (built, ready) = oneshot::channel();
        let (ending, ended) = oneshot::channel();
        let token = CancellationToken::new();
        let cancel = token.clone().drop_guard();
        let run = move || {
            match build(token) {
                Ok(mut owned) => {
                    _ = built.send(Ok(()));
                    for job in inbox {
                        job(&mut owned);
                    }
                }
                Err(error) => _ = built.send(Err(error)),
            }
            _ = ending.send(());
        };
        let spawned = thread::Builder::new().name("kafka".into()).spawn(run);
        spawned.map_err(|error| SourceError::Unavailable(format!("cannot start a thread for Kafka: {error}")))?;
        ready.await.map_err(|_| lost())??;
        Ok(Self { jobs, ended, cancel })
    }

    /// Runs `job` on the thread. It starts now, not when the future is polled.
    pub fn call<R, F>(&self, job: F) -> impl Future<Output = Result<R, SourceError>> + Send + use<T, R, F>
    where
        R: Send + 'static,
        F: FnOnce(&mut T) -> Result<R, SourceError> + Send + 'static,
    {
        let (answer, answered) = oneshot::channel();
        _ = self.jobs.send(Box::new(move |owned| _ = answer.send(job(owned))));
        async { answered.await.map_err(|_| lost())? }
    }

    /// Ends the thread and waits for it. OpenSSL cleans up when the process exits, and no client may use it then.
    pub async fn close(self) {
        drop(self.cancel);
        drop(self.jobs);
        _ = self.ended.await;
    }
}

fn lost() -> SourceError {
    SourceError::Unavailable("the thread of the Kafka client ended".into())
}
