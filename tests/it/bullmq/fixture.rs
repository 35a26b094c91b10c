//! Lets the contract suite, which every broker must pass, run against BullMQ.

use async_trait::async_trait;
use serde_json::json;

use super::{NodeApp, Redis};
use crate::contract::{BrokerFixture, Job};

/// The queue `jobs` and its failed set, on a Redis of its own.
pub struct BullFixture {
    pub app: NodeApp,
    pub redis: Redis,
}

#[async_trait]
impl BrokerFixture for BullFixture {
    async fn new() -> Self {
        let redis = Redis::start().await;
        let app = NodeApp::start("bullmq5", &redis);
        app.run(
            "const jobs = queue('jobs', { streams: { events: { maxLen: 100000 } } });
             await until(async () => (await jobs.client).exists('bull:jobs:meta'));
             work('jobs');",
        )
        .await;
        Self { app, redis }
    }

    fn url(&self) -> String {
        self.redis.url()
    }

    fn queue(&self) -> String {
        "jobs".into()
    }

    fn replay_config(&self) -> String {
        "replay.allow = true\n".into()
    }

    async fn fail(&self, jobs: &[Job]) {
        let job = |job: &Job| json!({"name": job.job_type, "data": {"key": job.key, "error": job.error}});
        let count = jobs.len();
        let jobs = json!(jobs.iter().map(job).collect::<Vec<_>>());
        self.app
            .run(&format!(
                "const goal = deaths() + {count};
                 await queue('jobs').addBulk({jobs});
                 await until(() => deaths() >= goal);"
            ))
            .await;
    }

    async fn fix(&self) {
        self.app.run("state.fixed = true").await;
    }

    async fn succeeded(&self) -> Vec<String> {
        serde_json::from_value(self.app.run("return state.succeeded").await).unwrap()
    }

    async fn failures(&self) -> usize {
        serde_json::from_value(self.app.run("return state.failures").await).unwrap()
    }
}
