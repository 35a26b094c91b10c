//! Amazon SQS, on two emulators. No test has real credentials, and every address is on loopback.

mod account;
mod reading;
mod server;
mod worker;

use async_trait::async_trait;

use self::worker::{OnFailure, WorkQueue};
use crate::contract::{BrokerFixture, Job};

/// A standard queue whose redrive policy moves each message that fails.
pub struct SqsFixture(WorkQueue);

#[async_trait]
impl BrokerFixture for SqsFixture {
    const SEES_CONTENTS: bool = false;
    const LARGE_REPLAY: usize = 50;

    async fn new() -> Self {
        Self(WorkQueue::start("", OnFailure::LeaveToRedrive).await)
    }

    fn url(&self) -> String {
        self.0.source_url()
    }

    fn queue(&self) -> String {
        self.0.dlq.clone()
    }

    fn watched_job_type(&self, _job_type: &str) -> String {
        self.0.name.clone()
    }

    fn replay_config(&self) -> String {
        "replay.allow = true\n".into()
    }

    async fn fail(&self, jobs: &[Job]) {
        self.0.fail(jobs).await;
    }

    async fn fix(&self) {
        self.0.record().is_fixed = true;
    }

    async fn succeeded(&self) -> Vec<String> {
        self.0.record().succeeded.clone()
    }

    async fn failures(&self) -> usize {
        self.0.record().failures
    }
}

crate::contract::suite!(SqsFixture, duplicates_per_crash = 40, mostly_long);
