//! Bull 3 and 4, with their real workers, on a Redis that BullMQ may use too.

use async_trait::async_trait;
use serde_json::json;

use crate::bullmq::{NodeApp, Redis};
use crate::contract::{BrokerFixture, Job};
use crate::support::{Daemon, dlqd, eventually, repository};

/// The queue `jobs` of Bull in this major version, on a Redis of its own.
pub struct OldBullFixture<const MAJOR: u8> {
    app: NodeApp,
    redis: Redis,
}

/// Starts the application with Bull in place of BullMQ. Its scripts get `bull(name)` and `consume(queue)`.
async fn bull_app(major: u8, redis: &Redis) -> NodeApp {
    let app = NodeApp::start(&format!("bull{major}"), redis);
    app.run(
        "globalThis.bull = (name, options) =>
           new bullmq(name, { redis: { host: connection.host, port: connection.port }, ...options });
         globalThis.consume = (queue) => {
           queue.process('*', 20, async (job) => {
             if (job.data.error && !state.fixed) throw new Error(job.data.error);
           });
           queue.on('completed', (job) => state.succeeded.push(job.data.key));
           queue.on('failed', () => state.failures++);
           return queue;
         };",
    )
    .await;
    app
}

#[async_trait]
impl<const MAJOR: u8> BrokerFixture for OldBullFixture<MAJOR> {
    const LARGE_REPLAY: usize = 500;

    async fn new() -> Self {
        let redis = Redis::start().await;
        let app = bull_app(MAJOR, &redis).await;
        // A Bull queue has no key of its own before its first job.
        app.run("state.jobs = bull('jobs'); await (await state.jobs.add({})).remove(); consume(state.jobs);").await;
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
        let script = format!(
            "const goal = state.failures + {count};
             await state.jobs.addBulk({jobs});
             await until(() => state.failures >= goal);"
        );
        self.app.run(&script).await;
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

crate::contract::suite!(OldBullFixture<4>, duplicates_per_crash = 0, mostly_long);

mod long {
    use super::*;

    crate::contract::suite!(OldBullFixture<3>, duplicates_per_crash = 0, mostly_long);
}

/// Creates the two Redis users that a page of the manual describes.
fn create_users(redis: &Redis, page: &str) {
    let manual = std::fs::read_to_string(repository().join(page)).unwrap();
    for command in manual.lines().filter(|line| line.starts_with("ACL SETUSER dlqd")) {
        redis.call::<()>(command);
    }
}

#[tokio::test]
#[ignore = "needs Redis, Bull and BullMQ"]
async fn each_library_on_one_server_is_read_and_replayed_in_its_own_way() {
    let redis = Redis::start().await;
    let new = NodeApp::start("bullmq5", &redis);
    new.run("work('new'); await addAndFail(queue('new'), 'job', 2)").await;
    let three = bull_app(3, &redis).await;
    let four = bull_app(4, &redis).await;
    let fail = |queue: &str, count: usize, options: &str| {
        format!(
            "state.jobs = consume({queue});
             for (let key = 0; key < {count}; key++) await state.jobs.add({{ key, error: 'boom' }}, {options});
             await until(() => state.failures == {count});"
        )
    };
    three.run(&fail("bull('three')", 3, "{ removeOnComplete: true }")).await;
    four.run(&fail("bull('four', { prefix: 'shop' })", 4, "{ removeOnFail: 10 }")).await;
    // Another program's keys, and an id whose job is gone.
    for command in ["SET user:1:id 7", "ZADD other:program:failed 1 a", "ZADD bull:three:failed 1 lost"] {
        redis.call::<()>(command);
    }

    // A user that was made for BullMQ alone goes on working.
    create_users(&redis, "docs/bullmq.md");
    let url = format!("redis://dlqd:PASSWORD@127.0.0.1:{}", redis.port);
    let scan = dlqd(&["scan", &url, "--json"]).await.ok();
    assert!(scan.json()["queues"].as_array().unwrap().len() == 1 && scan.stderr.contains("+zrangebyscore"), "{scan:?}");
    create_users(&redis, "docs/bull.md");
    for user in ["dlqd", "dlqd-replay"] {
        redis.call::<()>(&format!("ACL SETUSER {user} ~shop:*"));
    }
    let only_bull = dlqd(&["scan", &format!("{}?type=bull", redis.url()), "--json"]).await.ok().json();
    let mut names: Vec<_> = only_bull["queues"].as_array().unwrap().iter().map(|it| it["queue"].to_string()).collect();
    names.sort();
    assert_eq!(names, ["\"shop:four\"", "\"three\""]);
    let audit = dlqd(&["audit", &url]).await;
    assert!(audit.code == 1 && audit.stdout.contains("keeps 10 dead jobs"), "{audit:?}");

    let replay_user = "replay = { allow = true, username = 'dlqd-replay', password = 'PASSWORD' }";
    let daemon = Daemon::start(&[], &format!("[sources.main]\nurl = '{url}'\n{replay_user}")).await;
    for (queue, depth) in [("new", 2.0), ("three", 4.0), ("shop:four", 4.0)] {
        daemon.wait_for_metric("dlqd_depth", &[("queue", queue)], depth).await;
    }
    for app in [&new, &three, &four] {
        app.run("state.fixed = true").await;
    }
    for (queue, count) in [("new", 2), ("three", 3)] {
        let run = daemon.cli(&["replay", "--queue", queue, "--yes", "--json"]).await.ok().json();
        assert_eq!(run["progress"]["succeeded"], count, "{run}");
    }
    assert_eq!(redis.call::<u8>("EXISTS bull:three:meta bull:three:events"), 0);

    // The jobs of a paused queue wait until it is resumed.
    four.run("await state.jobs.pause()").await;
    daemon.cli(&["replay", "--queue", "shop:four", "--yes", "--detach"]).await.ok();
    redis.wait_for_reply("LLEN shop:four:paused", "int(4)").await;
    four.run("await state.jobs.resume()").await;
    eventually("the jobs to succeed", || async {
        let count =
            daemon.metrics().await.sum("dlqd_replays_total", &[("queue", "shop:four"), ("outcome", "succeeded")]);
        if count == Some(4.0) { Ok(()) } else { Err(format!("{count:?} have")) }
    })
    .await;
    assert!(!daemon.log().contains("cannot watch"), "{}", daemon.log());
}
