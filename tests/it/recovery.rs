//! An outage of a real PostgreSQL under real BullMQ workers is one incident, and a policy cleans up after it.
//! The daily digest is here too.

use std::time::{Duration, Instant};

use dlqd::testing::Time;
use serde_json::{Value, json};

use crate::bullmq::{NodeApp, Redis};
use crate::support::{Call, Daemon, Postgres, Receiver, eventually, repository, tool};

const QUEUES: [&str; 7] = ["billing", "orders", "emails", "inventory", "shipping", "search", "reports"];

/// The shop of `tests/fixtures/bullmq/outage.js`, with its database, and a dlqd that has a policy for all of it.
struct Shop {
    daemon: Daemon,
    receiver: Receiver,
    app: NodeApp,
    postgres: Postgres,
    _redis: Redis,
}

impl Shop {
    /// Returns when dlqd watches every queue. `policy` is added to the policy's table.
    async fn start(policy: &str) -> Self {
        let (postgres, redis, receiver) = tokio::join!(Postgres::start(), Redis::start(), Receiver::start());
        let app = NodeApp::start("bullmq5", &redis);
        let script = json!(repository().join("tests/fixtures/bullmq/outage.js"));
        let modules = json!(tool("postgres-node/node_modules"));
        let database = json!(postgres.url("postgres"));
        app.run(&format!("state.shop = await require({script})({{ queue, work }}, {modules}, {database})")).await;
        app.run(&format!("await until(() => state.succeeded.length >= {})", 2 * QUEUES.len())).await;
        let (broker, url) = (redis.url(), &receiver.url);
        let config = format!(
            "sources.main = {{ url = '{broker}', replay.allow = true }}
             receivers.pager = {{ type = 'pagerduty', url = '{url}/pager', routing_key = 'key' }}
             receivers.chat = {{ type = 'slack', url = '{url}/chat' }}
             receivers.hook = {{ type = 'webhook', url = '{url}/hook' }}
             [replay.policies.after-outage]
             queue = '*'
             {policy}"
        );
        let daemon = Daemon::start(&[], &config).await;
        for queue in QUEUES {
            daemon.wait_for_metric("dlqd_depth", &[("queue", queue)], 0.0).await;
        }
        Self { daemon, receiver, app, postgres, _redis: redis }
    }

    /// Deploys a service that has nothing to do with the shop, and then stops the database.
    /// It starts the database again when a job of every type has died, but not before `length` has passed.
    async fn outage(&mut self, length: Duration) {
        self.daemon.cli(&["deploy", "marketing-site", "7.1.0"]).await.ok();
        self.postgres.stop().await;
        tokio::time::sleep(length).await;
        self.app.run("await until(() => Object.keys(state.dead).length === 9)").await;
        self.receiver.wait_for("a page", |call| call.path == "/pager").await;
        self.postgres.restart().await;
    }

    /// The `data` of the first webhook call of a type.
    async fn notice(&self, kind: &str) -> Value {
        self.receiver.wait_for(kind, |call| call.json["type"] == kind).await.json["data"].take()
    }

    fn calls(&self, path: &str) -> Vec<Call> {
        self.receiver.calls().into_iter().filter(|call| call.path == path).collect()
    }

    /// Stops the producers, and waits until the database has the row of every job.
    async fn wait_until_every_job_has_succeeded(&self) {
        let added = self.app.run("return state.shop.stop()").await.as_i64().unwrap();
        let database = self.postgres.client("postgres").await;
        eventually("every job to have succeeded", || async {
            let row = database.query_one("SELECT count(DISTINCT job) FROM done", &[]).await.unwrap();
            let done: i64 = row.get(0);
            if done == added { Ok(()) } else { Err(format!("{done} of {added} have")) }
        })
        .await;
    }
}

/// Plays an outage, checks that it was one page and healed itself, and returns how long the healing took.
async fn an_outage_heals_itself(length: Duration) -> Duration {
    let mut shop = Shop::start("").await;
    shop.outage(length).await;
    let returned = Instant::now();
    let result = shop.notice("recovery.finished").await;
    shop.daemon.wait_for_metric("dlqd_depth", &[], 0.0).await;
    let healed_after = returned.elapsed();
    shop.wait_until_every_job_has_succeeded().await;

    let deaths = shop.app.run("return deaths()").await;
    println!("{deaths} dead letters had succeeded {healed_after:?} after the database was back");
    assert_eq!((&result["data"]["result"], &result["data"]["succeeded"]), (&json!("succeeded"), &deaths), "{result}");
    assert_eq!(result["data"]["queues"].as_array().unwrap().len(), QUEUES.len());
    shop.receiver.wait_for("the result in Slack", |call| call.path == "/chat" && call.body.contains("Recovered")).await;

    // PagerDuty pages once for each key. A later call with that key only updates what it shows.
    let calls = shop.calls("/pager");
    for call in &calls {
        assert_eq!(call.json["dedup_key"], calls[0].json["dedup_key"]);
        assert!(
            call.json["event_action"] == "resolve" || call.json["payload"]["severity"] == "warning",
            "{}",
            call.body
        );
    }
    let triggers = calls.iter().filter(|call| call.json["event_action"] == "trigger").count();
    println!("PagerDuty had {triggers} triggers with one key");
    assert_eq!(shop.daemon.metrics().await.sum("dlqd_incidents_total", &[]), Some(1.0));
    for call in shop.calls("/hook").iter().filter(|call| call.json["type"].as_str().unwrap().starts_with("alert.")) {
        let alert = &call.json["data"];
        assert!(alert["rule"] == "spike" && alert["version"].is_null(), "{alert}");
    }
    healed_after
}

#[tokio::test]
#[ignore = "needs PostgreSQL, Redis and BullMQ"]
async fn a_short_database_outage_after_an_unrelated_deploy_is_one_page_and_heals_itself() {
    an_outage_heals_itself(Duration::from_secs(3)).await;
}

#[tokio::test]
async fn the_digest_goes_to_slack_and_a_webhook_at_its_time_and_on_request() {
    let receiver = Receiver::start().await;
    let config = |at: Time| {
        let url = &receiver.url;
        format!(
            "receivers.chat = {{ type = 'slack', url = '{url}/chat' }}
             receivers.hook = {{ type = 'webhook', url = '{url}/hook', queue = 'mail' }}
             queues.billing.owner = 'payments'
             digest = {{ receivers = ['chat', 'hook'], at = '{}' }}",
            &at.to_string()[11..]
        )
    };
    let daemon = Daemon::start(&[], &config(Time::now() - dlqd::testing::Span::from_hours(1))).await;
    let death = |queue| json!({"type": "dead_letter", "queue": queue, "job_type": "send", "error": "<!channel> broke"});
    daemon.push([death("billing"), death("mail")]).await;
    let shown = daemon.cli(&["digest"]).await.ok().stdout;
    assert!(shown.contains("2 new causes") && shown.contains("payments · New causes"), "{shown}");
    assert!(receiver.calls().is_empty());

    daemon.write_config(&config(Time::now()));
    daemon.signal("HUP");
    let slack = receiver.wait_for("the digest in Slack", |call| call.path == "/chat").await.body;
    assert!(slack.contains("send in billing") && !slack.contains("<!channel>"), "{slack}");
    let hook = receiver.wait_for("the digest's webhook call", |call| call.json["type"] == "digest").await;
    assert!(hook.body.contains("send in mail") && !hook.body.contains("billing"), "{}", hook.body);

    daemon.cli(&["digest", "--send"]).await.ok();
    daemon.wait_for_metric("dlqd_deliveries_total", &[("receiver", "hook")], 2.0).await;
}

mod long {
    use super::*;
    use crate::contract::{BrokerFixture, Job};
    use crate::kafka::KafkaFixture;
    use crate::rabbitmq::RabbitFixture;

    /// dlqd sees no job succeed on these brokers, so the end of the incident is all that a policy has to go by.
    async fn a_policy_replays_without_throughput(fixture: impl BrokerFixture) {
        let job = |number: usize, error: &str| Job {
            key: format!("job-{number}"),
            job_type: "charge".into(),
            error: error.into(),
        };
        fixture.fail(&[job(0, "the invoice has no currency")]).await;
        let receiver = Receiver::start().await;
        let config = format!(
            "receivers.hook = {{ type = 'webhook', url = '{}' }}
             detect.rules.all.resolve_after = '10s'
             replay.policies.after-outage.queue = '*'
             [sources.main]
             url = '{}'
             {}",
            receiver.url,
            fixture.url(),
            fixture.replay_config()
        );
        let daemon = Daemon::start(&[], &config).await;
        daemon.wait_for_metric("dlqd_depth", &[("queue", &fixture.queue())], 1.0).await;
        eventually("exact inflow", || async {
            let status = daemon.get("/v1/status").await;
            if status["queues"][0]["inflow"] == "exact" { Ok(()) } else { Err(status.to_string()) }
        })
        .await;
        // At a first start, failures that come at once are taken for a flow that was already running.
        tokio::time::sleep(Duration::from_secs(20)).await;
        let mut failed = 0;
        while daemon.metrics().await.sum("dlqd_incidents_total", &[]) == Some(0.0) {
            assert!(failed < 1000, "no incident has opened");
            let numbers = failed + 1..=failed + 50;
            fixture.fail(&numbers.map(|it| job(it, "connect ECONNREFUSED 10.0.0.5:5432")).collect::<Vec<_>>()).await;
            failed += 50;
        }
        fixture.fix().await;

        let result = receiver.wait_for("the result", |call| call.json["type"] == "recovery.finished").await.json;
        assert_eq!(result["data"]["data"]["result"], "succeeded", "{result}");
        daemon.wait_for_metric("dlqd_depth", &[("queue", &fixture.queue())], 1.0).await;
        assert_eq!(fixture.succeeded().await.len(), failed);
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
    #[ignore = "needs Kafka"]
    async fn a_policy_replays_on_kafka() {
        a_policy_replays_without_throughput(KafkaFixture::new().await).await;
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
    #[ignore = "needs RabbitMQ"]
    async fn a_policy_replays_on_rabbitmq() {
        a_policy_replays_without_throughput(RabbitFixture::new().await).await;
    }

    #[tokio::test]
    #[ignore = "needs PostgreSQL, Redis and BullMQ"]
    async fn a_database_outage_of_a_minute_is_one_page_and_heals_within_two_minutes() {
        let healed_after = an_outage_heals_itself(Duration::from_secs(60)).await;
        assert!(healed_after < Duration::from_secs(120), "{healed_after:?}");
    }

    #[tokio::test]
    #[ignore = "needs PostgreSQL, Redis and BullMQ"]
    async fn against_a_bug_that_is_not_fixed_a_policy_sends_only_its_samples() {
        let mut shop = Shop::start("attempts = 2\nbackoff = '1s'").await;
        shop.outage(Duration::from_secs(20)).await;
        // New jobs succeed from now on, but the database refuses every job that was added before.
        let last_job = shop.app.run("return state.shop.added()").await;
        let rule = format!("ALTER TABLE done ADD CHECK (split_part(job, ' ', 2)::int >= {last_job}) NOT VALID");
        shop.postgres.client("postgres").await.batch_execute(&rule).await.unwrap();

        let result = shop.notice("recovery.finished").await;
        assert_eq!(result["data"]["result"], "gave_up", "{result}");
        assert!(result["sections"].to_string().contains("violates check constraint"), "{result}");
        let replays = shop.daemon.get("/v1/replays").await;
        for run in replays["replays"].as_array().unwrap() {
            assert!(run["progress"]["sent"].as_u64() <= Some(10) && run["progress"]["succeeded"] == 0, "{run}");
        }
        assert_eq!(shop.daemon.metrics().await.sum("dlqd_incidents_total", &[]), Some(1.0));
    }
}
