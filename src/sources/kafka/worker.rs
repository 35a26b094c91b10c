//! Keeps librdkafka's blocking calls, which include creating and dropping a client, on a thread of their own.

use std::sync::mpsc;
use std::thread;

use tokio::sync::oneshot;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::sources::SourceError;

type Job<T> = Box<dyn FnOnce(&mut T) + Send>;

/// A thread that owns a `T`. Dropping the worker cancels the token that the `T` was built with.
pub struct Worker<T> {
    jobs: mpsc::Sender<Job<T>>,
    ended: oneshot::Receiver<()>,
    cancel: DropGuard,
}

impl<T: 'static> Worker<T> {
    pub async fn start(
        build: impl FnOnce(CancellationToken) -> Result<T, SourceError> + Send + 'static,
    ) -> Result<Self, SourceError> {
        let (jobs, inbox) = mpsc::channel::<Job<T>>();
        let (built, ready) = oneshot::channel();
        let (ending, ended) = oneshot::channel();
        let token = CancellationToken::new();
        let cancel = token.clone().drop_guard();
        let run = move || {
            match build(token) {
                Ok(mut owned) => {
                    _ = built.send(Ok(()));
                    inbox.into_iter().for_each(|job| job(&mut owned));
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

    /// The job starts now, not when the future is polled.
    pub fn call<R, F>(&self, job: F) -> impl Future<Output = Result<R, SourceError>> + Send + use<T, R, F>
    where
        R: Send + 'static,
        F: FnOnce(&mut T) -> Result<R, SourceError> + Send + 'static,
    {
        let (answer, answered) = oneshot::channel();
        _ = self.jobs.send(Box::new(move |owned| _ = answer.send(job(owned))));
        async { answered.await.map_err(|_| lost())? }
    }

    /// Waits for the client to be gone: OpenSSL cleans up at exit, and must not be in use then.
    pub async fn close(self) {
        drop((self.cancel, self.jobs));
        _ = self.ended.await;
    }
}

fn lost() -> SourceError {
    SourceError::Unavailable("the thread of the Kafka client ended".into())
}
