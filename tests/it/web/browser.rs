//! Tests of the page in headless Chromium.
//!
//! Each test starts a daemon. A scenario in `tests/fixtures/web` then acts as the visitor, and makes the assertions.

use std::process::{Command, Stdio};

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use serde_json::{Value, json};

use super::{ADMIN, ALL_CRITICAL, PRODUCER, READ, tokens};
use crate::bullmq::BullFixture;
use crate::contract::{BrokerFixture, Job};
use crate::kafka::KafkaFixture;
use crate::support::{Daemon, Process, eventually, repository, tool, unique};

/// Runs the scenario of that name against the daemon at `url`. The scenario gets `settings` as its arguments.
pub async fn play(scenario: &str, url: &str, mut settings: Value) {
    settings["url"] = url.into();
    let mut command = Command::new("node");
    command.arg(repository().join("tests/fixtures/web/play.js")).args([scenario, &settings.to_string()]);
    let mut process = Process::spawn(command.env("NODE_PATH", tool("browser/node_modules")).stdin(Stdio::null()));
    let status = tokio::task::spawn_blocking(move || process.child.wait().unwrap()).await.unwrap();
    assert!(status.success(), "{scenario} failed; its error is above");
}

/// Runs a scenario against a new daemon that has no broker.
async fn play_on(scenario: &str, config: &str) {
    let daemon = Daemon::start(&[], config).await;
    play(scenario, &daemon.url, json!({"admin": ADMIN, "read": READ, "producer": PRODUCER})).await;
}

/// A daemon that may replay the fixture's queue, in which 20 jobs have died.
async fn with_dead_letters(fixture: &impl BrokerFixture, config: &str) -> Daemon {
    let source = format!("{config}\n[sources.main]\nurl = {:?}\n{}", fixture.url(), fixture.replay_config());
    let job = |n| Job { key: format!("job-{n}"), job_type: "charge".into(), error: "price is undefined".into() };
    fixture.fail(&(0..20).map(job).collect::<Vec<_>>()).await;
    let daemon = Daemon::start(&[], &source).await;
    daemon.wait_for_metric("dlqd_depth", &[("queue", &fixture.queue())], 20.0).await;
    daemon
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn an_alerts_link_says_what_why_when_and_which_deploy_before_any_click() {
    play_on("alertLink", "").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn markup_stays_text_and_any_queue_name_has_a_working_link() {
    play_on("oddText", ALL_CRITICAL).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn signing_in_and_out_works_behind_a_proxys_sub_path() {
    play_on("subPath", &tokens()).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn the_page_updates_without_disturbing_its_reader_and_says_when_it_cannot() {
    play_on("updates", "").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Chromium and Redis"]
async fn a_replay_is_paused_resumed_and_cancelled_and_the_rest_dismissed() {
    let fixture = BullFixture::new().await;
    // So slow that the run cannot end before the visitor has steered it.
    let daemon = with_dead_letters(&fixture, "[replay]\nmax_rate = 0.01\n").await;
    fixture.fix().await;
    play("steering", &daemon.url, json!({"queue": fixture.queue()})).await;
    daemon.wait_for_metric("dlqd_depth", &[("queue", &fixture.queue())], 0.0).await;
    assert!(fixture.succeeded().await.len() <= 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Chromium and Kafka"]
async fn other_consumer_groups_must_be_accepted_and_a_bad_sample_halts() {
    let fixture = KafkaFixture::new().await;
    let group = unique("analytics");
    let daemon = with_dead_letters(&fixture, "").await;
    let broker = url::Url::parse(&fixture.url()).unwrap().authority().to_owned();
    let bystander: BaseConsumer =
        ClientConfig::new().set("bootstrap.servers", broker).set("group.id", &group).create().unwrap();
    let mut offsets = TopicPartitionList::new();
    offsets.add_partition_offset(fixture.queue().trim_end_matches("-dlt"), 0, Offset::Offset(0)).unwrap();
    eventually("a commit", || async {
        bystander.commit(&offsets, CommitMode::Sync).map_err(|error| error.to_string())
    })
    .await;
    play("otherGroups", &daemon.url, json!({"queue": fixture.queue(), "group": group})).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Chromium and Redis"]
async fn a_double_click_does_what_one_click_does_with_and_without_javascript() {
    let fixture = BullFixture::new().await;
    let daemon = with_dead_letters(&fixture, "[replay]\nmax_rate = 0.01\n").await;
    fixture.fix().await;
    play("doubleClicks", &daemon.url, json!({"queue": fixture.queue()})).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Chromium and Redis"]
async fn the_affected_orders_and_the_replay_of_one_are_each_within_three_clicks() {
    let fixture = BullFixture::new().await;
    let config = format!(
        "{ALL_CRITICAL}[links.Order]\nurl = \"https://admin.example.com/orders/{{fields.order}}\"\n\
         [sources.main]\nurl = {:?}\nreplay.allow = true\nshow_payloads = true\n\
         keep = {{ order = \"key\", customer = \"email\", currency = \"currency\" }}\n",
        fixture.url()
    );
    let daemon = Daemon::start(&[], &config).await;
    daemon.wait_for_metric("dlqd_depth", &[("queue", &fixture.queue())], 0.0).await;
    let script = "const email = (n) => (n < 2 ? 'ann@example.com' : `customer${n % 9}@example.com`);
                  const order = (n) => ({ key: `ORD-${1100 + n}`, email: email(n), currency: 'KRW', error: 'no price' });
                  await addAndFail(queue('jobs'), 'charge', 65, order);";
    fixture.app.run(script).await;
    daemon.wait_for_metric("dlqd_dead_letters_total", &[], 65.0).await;
    fixture.fix().await;

    let orders: Vec<_> = (1100..1165).map(|number| format!("ORD-{number}")).collect();
    play("finding", &daemon.url, json!({"orders": orders})).await;
    assert_eq!(fixture.succeeded().await, ["ORD-1107"]);
    daemon.wait_for_metric("dlqd_depth", &[("queue", &fixture.queue())], 62.0).await;
    daemon.assert_nowhere("ann@example.com").await;
}
