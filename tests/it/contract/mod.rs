//! One suite that every broker must pass.

use async_trait::async_trait;

/// A work queue and its dead letter queue on a real broker, with a real worker, apart from every other test.
#[async_trait]
pub trait Rig: Sized + Send + Sync {
    /// The dead letter queue exists, and is empty, when this returns.
    async fn new() -> Self;

    /// Sees this rig's queues alone, with job types and causes.
    fn url(&self) -> String;

    /// The `queue` label of its dead letters.
    fn queue(&self) -> String;

    /// Keys to add to `[sources.main]` to allow replay, with any wait for inferred outcomes cut to a few seconds.
    fn replay_config(&self) -> String;

    /// Publishes the jobs, and returns when the worker has dead-lettered them all.
    async fn fail(&self, jobs: &[Job]);

    /// From now on the worker succeeds at every job.
    async fn fix(&self);

    /// The keys of the jobs that succeeded, once for each run.
    async fn succeeded(&self) -> Vec<String>;

    /// How many runs have failed so far, replays included.
    async fn failures(&self) -> usize;
}

#[derive(Clone, Debug)]
pub struct Job {
    /// Unique in the rig, of letters, digits and hyphens. It travels in the payload.
    pub key: String,
    pub job_type: String,
    /// The message of the error that the worker throws until it is fixed. It travels in the payload.
    pub error: String,
}
