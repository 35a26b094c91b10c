//! Names with personal data or control characters in them, on every path out of dlqd.

use serde_json::{Value, json};

use crate::bullmq::{NodeApp, Redis};
use crate::contract::{BrokerFixture, Job};
use crate::kafka::KafkaFixture;
use crate::rabbitmq::RabbitFixture;
use crate::support::{Daemon, Receiver, eventually, http};

const ALL_CRITICAL: &str = "detect.rules.all.critical = true\n";

async fn queue_names(daemon: &Daemon) -> Vec<String> {
    let status = daemon.get("/v1/status").await;
    status["queues"].as_array().unwrap().iter().map(|queue| queue["queue"].as_str().unwrap().into()).collect()
}

#[tokio::test]
async fn control_characters_reach_no_metric_page_or_receiver() {
    let hook = Receiver::start().await;
    let daemon = Daemon::start(&["--webhook", &hook.url], ALL_CRITICAL).await;
    let odd = "a\u{1b}]0;b\u{7}c\u{202e}d\u{9b}e";
    let reversed = "Bad\u{202e}Error\u{7}";
    daemon
        .push([
            json!({ "type": "deploy", "service": odd, "version": odd, "queues": odd, "url": format!("https://ci/{odd}") }),
            json!({ "type": "dead_letter", "queue": odd, "job_type": odd, "id": odd, "version": odd,
                    "error": reversed, "error_class": reversed, "stack": format!("{reversed}\n    at {odd} (app.js:1:1)") }),
        ])
        .await;
    let call = hook.wait_for("the alert", |call| call.json["data"]["rule"] == "critical").await;
    let alert = &call.json["data"];
    let cause = alert["cause"].as_str().unwrap();
    let alert_page = alert["link"].as_str().unwrap().strip_prefix(&daemon.url).unwrap();

    let mut texts = vec![alert.to_string(), daemon.log()];
    for path in
        ["/metrics", "/", alert_page, &format!("/cause?id={cause}"), "/v1/export", &format!("/v1/causes/{cause}")]
    {
        texts.push(daemon.text(path).await);
    }
    for text in texts {
        assert!(!text.contains(['\u{1b}', '\u{7}', '\u{202e}', '\u{9b}']), "{text}");
        assert!(!text.contains("\\u001b") && !text.contains("\\u0007"), "{text}");
    }
}

#[tokio::test]
async fn a_pushed_queue_with_an_address_in_its_name_is_masked_and_can_be_throttled() {
    let hook = Receiver::start().await;
    let mut daemon = Daemon::start(&["--webhook", &hook.url], ALL_CRITICAL).await;
    let death = |queue: &str| json!({ "type": "dead_letter", "queue": queue, "error": "no mailbox" });
    daemon.push([death("ann@example.com"), death("ann@example.com"), death("bob@example.com")]).await;
    let call = hook.wait_for("the alert", |call| call.json["data"]["rule"] == "critical").await;
    assert!(!call.json.to_string().contains("example.com"), "{}", call.json);

    let names = queue_names(&daemon).await;
    assert_eq!(names.len(), 2);
    for queue in [&names[0], "bob@example.com"] {
        let throttle = json!({ "queue": queue, "admit": 0.5, "duration": "1h" });
        let reply = http().post(format!("{}/v1/throttles", daemon.url)).json(&throttle).send().await.unwrap();
        reply.error_for_status().unwrap();
    }
    daemon.restart().await;
    let leases = daemon.get("/v1/throttles").await["throttles"].take();
    let mut throttled: Vec<_> = leases.as_array().unwrap().iter().map(|it| it["queue"].as_str().unwrap()).collect();
    throttled.sort_unstable();
    assert_eq!(throttled, ["ann@example.com", "bob@example.com"], "producers know their queues by the real name");
    assert_eq!(queue_names(&daemon).await, names);
    daemon.assert_nowhere("example.com").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Redis and BullMQ"]
async fn masked_queues_on_a_broker_stay_apart_and_can_be_replayed() {
    let redis = Redis::start().await;
    let app = NodeApp::start("bullmq5", &redis);
    let fail = async |queue: &str, count: u32| {
        let jobs: Vec<Value> =
            (0..count).map(|n| json!({ "name": "mail", "data": { "key": n, "error": "no mailbox" } })).collect();
        let add = format!("await queue('{queue}').addBulk({});", json!(jobs));
        app.run(&format!("const goal = deaths() + {count}; {add} await until(() => deaths() >= goal);")).await;
    };
    app.run("work('ann@example.com'); work('bob@example.com');").await;
    fail("ann@example.com", 3).await;
    fail("bob@example.com", 2).await;
    let config = format!("{ALL_CRITICAL}[sources.main]\nurl = '{}'\nreplay.allow = true", redis.url());
    let mut daemon = Daemon::start(&[], &config).await;
    daemon.wait_for_metric("dlqd_depth", &[], 5.0).await;
    fail("ann@example.com", 1).await;
    daemon.wait_for_metric("dlqd_dead_letters_total", &[], 1.0).await;

    daemon.kill();
    fail("ann@example.com", 1).await;
    daemon.restart().await;
    daemon.wait_for_metric("dlqd_dead_letters_total", &[], 2.0).await;
    eventually("the audit", || async {
        let audited = daemon.metrics().await.sum("dlqd_audited", &[]);
        if audited == Some(2.0) { Ok(()) } else { Err(format!("{audited:?} queues are audited")) }
    })
    .await;

    app.run("state.fixed = true").await;
    let ann = queue_names(&daemon).await.remove(0);
    for (queue, count) in [(&*ann, 5), ("bob@example.com", 2)] {
        let run = daemon.cli(&["replay", "--queue", queue, "--yes", "--json"]).await.ok().json();
        assert_eq!(run["progress"]["succeeded"], count, "{run}");
    }
    daemon.assert_nowhere("example.com").await;
}

/// Masks the name of the fixture's queue by a rule of the user's, and then counts and replays it across a crash.
async fn count_and_replay_a_masked_queue(fixture: impl BrokerFixture) {
    let queue = fixture.queue();
    // On RabbitMQ, a queue's name follows that of its vhost.
    let secret = queue.rsplit('/').next().unwrap();
    let source = format!("[sources.main]\nurl = {:?}\n{}", fixture.url(), fixture.replay_config());
    let mut daemon = Daemon::start(&[], &format!("causes.mask = ['{}']\n{source}", regex::escape(secret))).await;
    let job = |key: &str| Job { key: key.into(), job_type: "mail".into(), error: "no mailbox".into() };
    eventually("exact inflow", || async {
        let found = daemon.get("/v1/status").await["queues"][0].clone();
        if found["inflow"] == "exact" && found["depth"] == 0 { Ok(()) } else { Err(found.to_string()) }
    })
    .await;
    fixture.fail(&[job("a"), job("b")]).await;
    daemon.wait_for_metric("dlqd_dead_letters_total", &[], 2.0).await;
    daemon.kill();
    fixture.fail(&[job("c")]).await;
    daemon.restart().await;
    daemon.wait_for_metric("dlqd_dead_letters_total", &[], 3.0).await;
    daemon.wait_for_metric("dlqd_audited", &[], 1.0).await;

    fixture.fix().await;
    let masked = queue_names(&daemon).await.remove(0);
    let run = daemon.cli(&["replay", "--queue", &masked, "--yes", "--json"]).await.ok();
    assert_eq!(run.json()["progress"]["succeeded"], 3, "{}", run.stdout);
    assert!(!run.stdout.contains(secret), "{}", run.stdout);
    daemon.assert_nowhere(secret).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs RabbitMQ"]
async fn a_masked_rabbitmq_queue_is_counted_and_replayed() {
    count_and_replay_a_masked_queue(RabbitFixture::new().await).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka"]
async fn a_masked_kafka_topic_is_counted_and_replayed() {
    count_and_replay_a_masked_queue(KafkaFixture::new().await).await;
}
