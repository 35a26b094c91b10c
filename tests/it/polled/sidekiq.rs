//! Sidekiq: Debian's real 6.4 with Active Job, and members as 7 and 8 write them.

use std::process::Command;

use async_trait::async_trait;
use serde_json::json;

use super::app::WorkerApp;
use super::{exported_deaths, item_with, manual, watch};
use crate::bullmq::Redis;
use crate::contract::{BrokerFixture, Job, jobs, suite};
use crate::support::{Daemon, Receiver, dlqd, eventually, repository};

/// The queue `jobs` on a Redis of its own, which dlqd uses as the two users in the manual.
pub struct SidekiqFixture {
    app: WorkerApp,
    redis: Redis,
}

suite!(@cases SidekiqFixture:
    watch::counts_equal_the_truth_across_a_crash(),
    polled::a_replay_halts_before_the_fix_and_runs_each_job_once_after_it()
);

impl SidekiqFixture {
    async fn with(environment: &[(&str, &str)]) -> Self {
        let redis = Redis::start().await;
        for line in manual("sidekiq.md").lines().filter(|line| line.starts_with("ACL SETUSER ")) {
            redis.call::<()>(line);
        }
        let mut command = Command::new("sidekiq");
        command.args(["-q", "jobs", "-c", "4", "-r"]).arg(repository().join("tests/fixtures/sidekiq/app.rb"));
        command.env("REDIS_URL", redis.url()).envs(environment.iter().copied());
        Self { app: WorkerApp::start(&mut command).await, redis }
    }

    fn members(&self) -> Vec<String> {
        ["dead", "retry"].iter().flat_map(|set| self.redis.call::<Vec<String>>(&format!("ZRANGE {set} 0 -1"))).collect()
    }
}

#[async_trait]
impl BrokerFixture for SidekiqFixture {
    async fn new() -> Self {
        Self::with(&[]).await
    }

    fn url(&self) -> String {
        format!("redis://dlqd:PASSWORD@127.0.0.1:{}", self.redis.port)
    }

    fn queue(&self) -> String {
        "jobs".into()
    }

    fn replay_config(&self) -> String {
        "replay = { allow = true, username = 'dlqd-replay', password = 'PASSWORD' }\nsidekiq.settle = '3s'\n".into()
    }

    async fn fail(&self, jobs: &[Job]) {
        let goal = self.redis.call::<usize>("ZCARD dead") + jobs.len();
        self.app.fail(jobs).await;
        self.redis.wait_for_reply("ZCARD dead", &format!("({goal})")).await;
    }

    async fn fix(&self) {
        self.app.fix().await;
    }

    async fn succeeded(&self) -> Vec<String> {
        self.app.succeeded()
    }

    async fn failures(&self) -> usize {
        self.app.failures()
    }
}

/// Adds members to a sorted set, all with the same score.
fn add_members<'a>(redis: &Redis, set: &str, score: f64, members: impl Iterator<Item = &'a str>) {
    let mut connection = redis::Client::open(redis.url()).unwrap().get_connection().unwrap();
    let pairs: Vec<_> = members.map(|member| (score, member)).collect();
    redis::cmd("ZADD").arg(set).arg(pairs).exec(&mut connection).unwrap();
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn members_of_every_version_are_read_beside_bullmq_and_nothing_is_written() {
    let redis = Redis::start().await;
    let members = std::fs::read_to_string(repository().join("tests/fixtures/sidekiq/dead.txt")).unwrap();
    add_members(&redis, "dead", 1_698_894_389.0, members.lines());
    // More members than a page holds share one score.
    let job = |jid| json!({"class": "Tied", "args": [], "queue": "mail", "jid": format!("j{jid}")}).to_string();
    let tied: Vec<String> = (0..600).map(job).collect();
    add_members(&redis, "shop:dead", 1_698_894_389.5, tied.iter().map(String::as_str));
    for command in ["SADD queues low", "HSET bull:low:meta opts.maxLenEvents 10000", "SADD resque:queues other"] {
        redis.call::<()>(command);
    }
    let changes = || redis.call::<redis::InfoDict>("INFO persistence").get::<u64>("rdb_changes_since_last_save");
    let before = changes();

    let daemon = watch(&redis.url(), "keep.first = 'args.0'").await;
    for (queue, depth) in [("low", 0.0), ("sidekiq:low", 4.0), ("unknown", 1.0), ("shop:mail", 600.0)] {
        daemon.wait_for_metric("dlqd_depth", &[("queue", queue)], depth).await;
    }
    let deaths = exported_deaths(&daemon).await;
    for job_type in ["Seven", "Eight"] {
        let death = item_with(&deaths, "job_type", job_type);
        let expected = json!(["2023-11-02T03:06:21.000Z", "2023-11-02T03:06:20.900Z", 2, {"first": "1"}, true]);
        assert_eq!(
            json!(["first_failed_at", "enqueued_at", "attempts", "fields", "backlog"].map(|key| &death[key])),
            expected
        );
    }
    assert_eq!(item_with(&deaths, "job_type", "UserMailer#welcome")["error"], "no recipient");
    assert_eq!(item_with(&deaths, "job_type", "KilledByHand")["error"], "");

    let queues_of = async |options: &str| {
        let scan = dlqd(&["scan", &format!("{}{options}", redis.url()), "--json"]).await.ok().json();
        let mut names: Vec<String> =
            scan["queues"].as_array().unwrap().iter().map(|it| it["queue"].to_string()).collect();
        names.sort();
        names.join(" ").replace('"', "")
    };
    assert_eq!(queues_of("").await, "low shop:mail sidekiq:low unknown");
    assert_eq!(queues_of("?type=sidekiq").await, "low shop:mail unknown");
    assert_eq!(queues_of("?type=bullmq").await, "low");
    let wrong = dlqd(&["scan", &format!("{}?type=resque", redis.url())]).await;
    assert!(wrong.code == 2 && wrong.stderr.contains("unknown type \"resque\""), "{wrong:?}");
    assert_eq!(changes(), before);

    redis.call::<()>("ACL SETUSER default -zrangebyscore");
    let denied = dlqd(&["scan", &format!("{}?type=sidekiq", redis.url())]).await;
    assert!(denied.code != 0 && denied.stderr.contains("+zrangebyscore"), "{denied:?}");
}

#[tokio::test]
#[ignore = "needs Redis and Sidekiq"]
async fn a_bad_deploy_alerts_from_the_retry_set_and_counts_no_dead_letter() {
    let fixture = SidekiqFixture::new().await;
    let hook = Receiver::start().await;
    let config = format!("[sources.main]\nurl = '{}'", fixture.url());
    let daemon = Daemon::start(&["--webhook", &hook.url], &config).await;
    daemon.wait_for_metric("dlqd_depth", &[("queue", "jobs")], 0.0).await;
    daemon.cli(&["deploy", "billing", "v42"]).await.ok();
    // The failures go on until the page comes, as they do after a bad deploy.
    let page = eventually("a page that names the deploy", || async {
        fixture.app.fail(&jobs("retried", 0..50, "invoice {n} has no currency")).await;
        let calls = hook.calls();
        let page = calls.iter().find(|call| call.json["data"]["version"] == "v42").cloned();
        page.ok_or_else(|| format!("{calls:?}"))
    })
    .await;
    let alert = &page.json["data"];
    assert_eq!([&alert["queue"], &alert["job_type"], &alert["version"]], ["jobs (retrying)", "retried", "v42"]);
    assert!(!alert["summary"].as_str().unwrap().contains("dead letter"), "{alert}");
    assert_eq!(daemon.metrics().await.sum("dlqd_dead_letters_total", &[]).unwrap_or(0.0), 0.0);

    fixture.fail(&jobs("active", 0..1, "no currency")).await;
    daemon.wait_for_metric("dlqd_dead_letters_total", &[("job_type", "InvoiceJob")], 1.0).await;
    let causes = daemon.get("/v1/causes").await;
    assert!(causes.to_string().contains("charge"), "the backtrace names the function: {causes}");

    fixture.redis.call::<()>("DEL retry");
    fixture.app.fail(&jobs("unkept", 0..1, "boom")).await;
    eventually("the audit to find dead: false", || async {
        let audit = dlqd(&["audit", &fixture.url(), "--json"]).await.stdout;
        if audit.contains("dead_set_skipped") { Ok(()) } else { Err(audit) }
    })
    .await;
    assert_eq!(daemon.get("/v1/status").await["sources"][0]["broker"], "Redis");
}

mod long {
    use super::*;

    suite!(@cases SidekiqFixture:
        watch::a_flood_after_a_deploy_pages_once_and_names_it(),
        watch::scan_shows_the_backlog_and_changes_nothing(),
        replay::halts_before_the_fix_and_replays_exactly_the_cause_after_it(5000),
        replay::loses_nothing_to_crashes(4, 0),
        replay::dismisses_only_what_was_selected(),
        replay::a_failed_replay_says_so_and_parked_ones_can_be_replayed_on_purpose(),
        polled::counts_equal_the_truth_through_twenty_crashes()
    );

    #[tokio::test]
    #[ignore = "needs Redis and Sidekiq"]
    async fn inflow_stays_exact_at_the_limit_and_a_gap_is_reported() {
        let fixture = SidekiqFixture::with(&[("DEAD_MAX_JOBS", "1000")]).await;
        fixture.fail(&jobs("old", 0..999, "boom")).await;
        let before = fixture.members();
        let mut daemon = watch(&fixture.url(), "").await;
        daemon.wait_for_metric("dlqd_depth", &[], 999.0).await;
        assert!(dlqd(&["audit", &fixture.url(), "--json"]).await.stdout.contains("dead_set_full"));
        assert_eq!(fixture.members(), before);

        for round in 1..=5 {
            fixture.app.fail(&jobs("charge", 0..500, "boom")).await;
            daemon.wait_for_metric("dlqd_dead_letters_total", &[], f64::from(round * 500)).await;
        }
        daemon.wait_for_metric("dlqd_depth", &[], 999.0).await;
        daemon.wait_for_metric("dlqd_expired_dead_letters_total", &[], 2500.0).await;
        assert_eq!(daemon.metrics().await.sum("dlqd_missed_events_total", &[]).unwrap_or(0.0), 0.0);

        daemon.kill();
        fixture.app.fail(&jobs("charge", 0..1500, "boom")).await;
        daemon.restart().await;
        daemon.wait_for_metric("dlqd_missed_events_total", &[], 1.0).await;
    }

    #[tokio::test]
    #[ignore = "needs Redis and Sidekiq"]
    async fn a_namespace_is_found_and_replayed_and_a_job_that_goes_to_the_retry_set_has_failed() {
        let fixture = SidekiqFixture::with(&[("NAMESPACE", "shop")]).await;
        let daemon = watch(&fixture.url(), &fixture.replay_config()).await;
        fixture.app.fail(&jobs("active", 0..3, "boom")).await;
        let args = [json!({"key": "killed", "error": "boom"})];
        let killed = json!({"class": "PlainJob", "queue": "jobs", "retry": true, "jid": "k", "args": args}).to_string();
        add_members(&fixture.redis, "shop:dead", 1_698_894_389.0, [killed.as_str()].into_iter());
        daemon.wait_for_metric("dlqd_depth", &[("queue", "shop:jobs")], 4.0).await;
        let replay = async |job_type: &str| {
            daemon.cli(&["replay", "--queue", "shop:jobs", "--job-type", job_type, "--yes", "--json"]).await.json()
        };
        assert_eq!(replay("PlainJob").await["progress"]["failed"], 1);
        fixture.fix().await;
        assert_eq!(replay("InvoiceJob").await["progress"]["succeeded"], 3);
    }
}
