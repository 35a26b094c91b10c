//! dlqd's counts and causes are right for the dead letters that real Spring Kafka, Connect and Streams write.

use serde_json::Value;

use super::apps::{app, job};
use super::broker::Broker;
use super::records::{HOUR, TestRecord, now};
use super::{events, expect_counts, millis, watching};
use crate::support::{Daemon, dlqd, unique};

/// A new topic, its dead letter topic, and a daemon on whatever starts with their name.
async fn set_up(suffix: &str) -> (&'static Broker, String, Daemon) {
    let broker = Broker::shared().await;
    let topic = unique("orders") + "a";
    broker.create(&topic, 1, &[]).await;
    broker.create(&format!("{topic}{suffix}"), 1, &[]).await;
    (broker, topic.clone(), watching(&broker.url(&format!("{topic}?*"))).await)
}

/// Ten jobs from an hour ago. Four fail in one way and two in another.
fn jobs() -> impl Iterator<Item = TestRecord> {
    let error = |number| match number {
        0..4 => Some(format!("order {number}{number}7 is closed for ann@example.com")),
        4..6 => Some("the price list is empty".to_owned()),
        _ => None,
    };
    (0..10).map(move |number| job(&format!("job-{number}"), error(number).as_deref()).stamped(now() - HOUR))
}

async fn six_deaths(daemon: &Daemon, topic: &str, since: i64) -> Vec<Value> {
    expect_counts(daemon, 6, 6).await;
    let deaths = events(daemon, "dead_letter", 6).await;
    for death in &deaths {
        assert_eq!((&death["origin"], &death["job_type"]), (&topic.into(), &topic.into()), "{death}");
        assert!(millis(&death["at"]) >= since, "{death}");
        assert!((HOUR..2 * HOUR).contains(&(millis(&death["at"]) - millis(&death["enqueued_at"]))), "{death}");
    }
    deaths
}

async fn assert_two_causes(daemon: &Daemon, deaths: &[Value]) {
    let like = |index: usize| deaths.iter().filter(|death| death["cause"] == deaths[index]["cause"]).count();
    assert_eq!((like(0), like(5)), (4, 2), "{deaths:#?}");
    assert!(deaths[0]["cause_class"].as_str().unwrap().ends_with("IllegalStateException"), "{}", deaths[0]);
    daemon.assert_nowhere("ann@example.com").await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn springs_recoverer() {
    let (broker, topic, daemon) = set_up("-dlt").await;
    let since = now();
    broker.send(&topic, jobs());
    app(&["recoverer", &topic, &topic]).await;
    assert_two_causes(&daemon, &six_deaths(&daemon, &topic, since).await).await;
    app(&["stop", &topic]).await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn springs_retry_topics_are_not_dead_letter_topics() {
    let (broker, topic, daemon) = set_up("-dlt").await;
    let since = now();
    app(&["retry-topics", &topic, &topic]).await;
    broker.send(&topic, jobs());
    let deaths = six_deaths(&daemon, &topic, since).await;
    for death in &deaths {
        assert_eq!(death["attempts"], 3);
        let first_failure = millis(&death["first_failed_at"]);
        assert!((since..=millis(&death["at"]) - 600).contains(&first_failure), "{death}");
    }
    assert_two_causes(&daemon, &deaths).await;
    assert_eq!(broker.written(&format!("{topic}-retry-200"), 1), 6);
    app(&["stop", &topic]).await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_streams_app_with_transactions() {
    let (broker, topic, daemon) = set_up("-dlq").await;
    let since = now();
    broker.send(&topic, jobs());
    app(&["streams", &topic, &format!("{topic}-dlq")]).await;
    assert_two_causes(&daemon, &six_deaths(&daemon, &topic, since).await).await;
    assert!(broker.written(&format!("{topic}-dlq"), 1) > 6, "there are no transaction markers");
    app(&["stop", &topic]).await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_connect_sink_with_and_without_context_headers() {
    for headers in ["true", "false"] {
        let (broker, topic, daemon) = set_up("-dlq").await;
        let since = now();
        let value = |number| if number < 6 { r#"{"card": "4111111111111111", "#.to_owned() } else { "{}".into() };
        broker.send(&topic, (0..10).map(|number| TestRecord::of(value(number)).stamped(now() - HOUR)));
        app(&["connect", &topic, &format!("{topic}-dlq"), headers]).await;
        let check = if headers == "true" {
            let deaths = six_deaths(&daemon, &topic, since).await;
            assert!(deaths[0]["cause_class"].as_str().unwrap().ends_with("JsonParseException"), "{}", deaths[0]);
            "original_timestamps"
        } else {
            daemon.wait_for_metric("dlqd_dead_letters_total", &[("job_type", "unknown")], 6.0).await;
            "no_error_headers"
        };
        daemon.assert_nowhere("4111111111111111").await;
        let audit = dlqd(&["audit", &broker.url(&format!("{topic}-dlq")), "--json"]).await;
        assert!(audit.stdout.contains(check), "{audit:?}");
        app(&["stop", &topic]).await;
    }
}
