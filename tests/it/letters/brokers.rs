//! The rows with the status `dead` are what the broker holds, whoever retries or removes them, and across crashes.
//! The tests of Kafka's counts check its statuses too.

use serde_json::{Value, json};

use super::{texts, wait_for_dead, wait_for_history, wait_for_statuses};
use crate::bullmq::{NodeApp, Redis};
use crate::contract::{BrokerFixture, Job};
use crate::kafka::KafkaFixture;
use crate::rabbitmq::{RabbitFixture, Release, TestVhost};
use crate::support::{Daemon, eventually};

async fn first_cause(daemon: &Daemon) -> Value {
    daemon.get("/v1/causes").await["causes"][0].take()
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn bullmq_rows_follow_the_failed_set() {
    let redis = Redis::start().await;
    let app = NodeApp::start("bullmq5", &redis);
    let failed_set = || redis.call::<Vec<String>>("ZRANGE bull:jobs:failed 0 -1");
    app.run(
        "work('jobs', { concurrency: 1 });
         await addAndFail(queue('jobs'), 'charge', 10, { error: 'boom', order: { id: 7 } });
         await (await queue('jobs').getJob('10')).remove();",
    )
    .await;
    let mut daemon = Daemon::start(&[&redis.url()], "").await;
    wait_for_statuses(&daemon, &[("dead", 9), ("gone", 1)]).await;
    let keep = daemon.cli(&["letters", "--by", "order"]).await.ok().stdout;
    assert!(keep.contains(r#"keep = { order_id = "order.id" }"#), "{keep}");

    // Events name the jobs that someone retries or removes.
    app.run(
        "await (await queue('jobs').getJob('9')).retry();
         await until(() => deaths() === 11);
         state.fixed = true;
         await (await queue('jobs').getJob('9')).retry();
         await until(() => state.succeeded.length === 1);
         state.fixed = false;
         await (await queue('jobs').getJob('8')).remove();",
    )
    .await;
    wait_for_statuses(&daemon, &[("dead", 7), ("replayed", 2), ("gone", 2)]).await;
    wait_for_history(&daemon, "9", &["died", "replayed", "died", "replay_failed", "replayed", "replay_succeeded"])
        .await;
    let cause = first_cause(&daemon).await;
    assert_eq!([&cause["still_dead"], &cause["status_unknown"]], [7, 0], "{cause}");

    // No event names the jobs that `clean` and `removeOnFail` delete.
    app.run("await queue('jobs').clean(0, 2, 'failed')").await;
    wait_for_dead(&daemon, failed_set()).await;
    app.run("await addAndFail(queue('jobs'), 'charge', 3, { error: 'boom' }, { removeOnFail: 6 })").await;
    wait_for_dead(&daemon, failed_set()).await;
    wait_for_statuses(&daemon, &[("dead", 6), ("replayed", 2), ("gone", 6)]).await;

    // While dlqd is away, one job is removed and one dies again, and the stream loses their events.
    daemon.kill();
    app.run(
        "await (await queue('jobs').getJob('11')).remove();
         await (await queue('jobs').getJob('12')).retry();
         await until(() => deaths() === 15);",
    )
    .await;
    redis.call::<()>("XTRIM bull:jobs:events MAXLEN 0");
    daemon.restart().await;
    wait_for_statuses(&daemon, &[("dead", 5), ("replayed", 2), ("gone", 8)]).await;
    wait_for_dead(&daemon, failed_set()).await;

    let mut redis = redis;
    redis.kill();
    wait_for_statuses(&daemon, &[("unknown", 5), ("replayed", 2), ("gone", 8)]).await;
    let cause = first_cause(&daemon).await;
    assert_eq!([&cause["still_dead"], &cause["status_unknown"]], [0, 5], "{cause}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka"]
async fn a_kafka_history_follows_a_record_to_its_next_offset() {
    let fixture = KafkaFixture::new().await;
    fixture.fail(&[Job { key: "order-1".into(), job_type: "charge".into(), error: "no currency".into() }]).await;
    let daemon =
        Daemon::start(&[], &format!("[sources.main]\nurl = '{}'\n{}", fixture.url(), fixture.replay_config())).await;
    wait_for_statuses(&daemon, &[("dead", 1)]).await;
    assert_eq!(daemon.cli(&["replay", "--id", "dl_0", "--yes"]).await.code, 1);
    wait_for_statuses(&daemon, &[("replayed", 1), ("dead", 1)]).await;
    daemon.cli(&["replay", "--id", "dl_1", "--dismiss", "--yes"]).await.ok();
    wait_for_statuses(&daemon, &[("replayed", 1), ("dismissed", 1)]).await;
    for row in ["dl_0", "dl_1"] {
        let detail = daemon.get(&format!("/v1/letters/{row}")).await;
        let mut history = texts(detail["history"].as_array().unwrap(), "what");
        // The clocks of Kafka and dlqd decide the order of entries that are milliseconds apart.
        history.sort();
        assert_eq!(history, ["died", "died", "dismissed", "replay_failed", "replayed"], "{detail}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ 4"]
async fn rabbitmq_rows_are_unknown_after_a_removal_that_a_tap_cannot_see() {
    let fixture = RabbitFixture::new().await;
    let config = format!("[sources.main]\nurl = '{}'\n{}", fixture.url(), fixture.replay_config());
    let mut daemon = Daemon::start(&[], &config).await;
    fixture.vhost.wait_for_taps(1).await;
    fixture.vhost.expect(&daemon, "orders.dlq", 0, 0).await;
    let job =
        |number: usize| Job { key: format!("m{number}"), job_type: format!("type{}", number % 2), error: "no".into() };
    fixture.fail(&(0..6).map(job).collect::<Vec<_>>()).await;
    fixture.vhost.expect(&daemon, "orders.dlq", 6, 6).await;
    daemon.restart().await;

    daemon.cli(&["replay", "--queue", &fixture.queue(), "--job-type", "type0", "--dismiss", "--yes"]).await.ok();
    fixture.vhost.expect(&daemon, "orders.dlq", 3, 6).await;
    wait_for_statuses(&daemon, &[("dead", 3), ("dismissed", 3)]).await;
    wait_for_dead(&daemon, ["m1", "m3", "m5"].map(String::from)).await;

    fixture.vhost.take("orders.dlq", 1, true).await;
    wait_for_statuses(&daemon, &[("unknown", 3), ("dismissed", 3)]).await;
    fixture.vhost.take("orders.dlq", 2, true).await;
    wait_for_statuses(&daemon, &[("gone", 3), ("dismissed", 3)]).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ 4"]
async fn rabbitmq_rows_are_exact_where_dlqd_reads_the_queue() {
    let vhost = TestVhost::new(Release::V4).await;
    vhost.queue("mail.dlq", json!({})).await;
    let mut daemon = vhost.watch("&peek=100", "").await;
    vhost.wait_for_advice(&daemon, "by reading the queue").await;
    // The last two are identical.
    let bodies = ["a", "b", "c", "d", "d"].map(|body| (lapin::BasicProperties::default(), body.as_bytes().to_vec()));
    vhost.publish("", "mail.dlq", bodies).await;
    wait_for_statuses(&daemon, &[("dead", 5)]).await;

    daemon.kill();
    vhost.wait_for_ready("mail.dlq", 5).await;
    vhost.take("mail.dlq", 4, true).await;
    daemon.restart().await;
    wait_for_statuses(&daemon, &[("dead", 1), ("gone", 4)]).await;
    eventually("the newest row to be the dead one", || async {
        let newest = daemon.get("/v1/letters?limit=1").await["letters"][0].take();
        if newest["status"] == "dead" { Ok(()) } else { Err(newest.to_string()) }
    })
    .await;
}
