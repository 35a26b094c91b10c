//! A real Alertmanager, and stand-ins for PagerDuty and Slack, follow one incident of a redundant pair.

use std::collections::BTreeSet;
use std::time::Duration;

use dlqd::testing::{Span, Time};
use serde_json::{Value, json};

use super::servers::{Server, alertmanager};
use crate::support::{Daemon, Receiver, dlqd, eventually};

/// The second queue's name is masked, and each instance masks it with a hash of its own.
const QUEUES: [&str; 2] = ["mail", "kim@example.com"];

/// Waits until Alertmanager holds exactly one alert for each queue, each with this severity.
async fn alerts_with(alertmanager: &Server, severity: &str) -> Vec<Value> {
    eventually(&format!("two alerts of the severity {severity}"), || async {
        let alerts: Vec<Value> = serde_json::from_str(&alertmanager.text("/api/v2/alerts").await).unwrap();
        let is_wanted = alerts.len() == QUEUES.len() && alerts.iter().all(|it| it["labels"]["severity"] == severity);
        if is_wanted { Ok(alerts) } else { Err(format!("{alerts:#?}")) }
    })
    .await
}

async fn push_to(pair: &[Daemon; 2], events: Vec<Value>) {
    for daemon in pair {
        daemon.push(events.clone()).await;
    }
}

/// Waits until an instance's one incident has this status and severity, and it has sent everything about that.
async fn wait_until_told(daemon: &Daemon, status: &str, severity: &str) {
    eventually(&format!("an incident that is {status} and {severity}"), || async {
        let list = daemon.get("/v1/incidents").await;
        match &list["incidents"].as_array().unwrap()[..] {
            [incident] if incident["status"] == status && incident["severity"] == severity => Ok(()),
            _ => Err(list.to_string()),
        }
    })
    .await;
    daemon.wait_for_metric("dlqd_outbox_waiting", &[], 0.0).await;
}

#[tokio::test]
#[ignore = "needs Alertmanager"]
async fn a_pairs_incident_is_one_story_through_a_silence_an_escalation_and_a_crash() {
    let [behind_alertmanager, pagerduty, slack] =
        [Receiver::start().await, Receiver::start().await, Receiver::start().await];
    let alertmanager = alertmanager(&behind_alertmanager.url).await;
    let config = |resolve_after: &str| {
        format!(
            "receivers.main = {{ type = 'alertmanager', url = '{}/?tenant=a' }}\n\
             receivers.pager = {{ type = 'pagerduty', url = '{}', routing_key = 'key' }}\n\
             queues.mail = {{ owner = 'team-mail', runbook = 'https://wiki.example/mail' }}\n\
             detect.rules.all = {{ queue = '*', resolve_after = '{resolve_after}' }}",
            alertmanager.url, pagerduty.url
        )
    };
    let mut pair =
        [Daemon::start(&["--slack", &slack.url], &config("1h")).await, Daemon::start(&[], &config("1h")).await];
    let deploy = |version, at| json!({"type": "deploy", "service": "mailer", "version": version, "at": at});
    let death = |queue| json!({"type": "dead_letter", "queue": queue, "job_type": "send", "error": "no template for kim@example.com"});

    // Two queues fail with one error.
    let before = Time::now() - Span::from_secs(1);
    push_to(&pair, QUEUES.iter().flat_map(|queue| vec![death(queue); 300]).collect()).await;
    for daemon in &pair {
        wait_until_told(daemon, "open", "warning").await;
    }
    let spikes = alerts_with(&alertmanager, "warning").await;
    let key = pagerduty.calls()[0].json["dedup_key"].clone();
    let spike = spikes.iter().find(|alert| alert["labels"]["queue"] == "mail").unwrap();
    let labels = json!({
        "alertname": "DlqInflow", "severity": "warning", "source": "push", "queue": "mail", "job_type": "send",
        "incident_key": key,
    });
    assert_eq!(spike["labels"], labels);
    assert_eq!(spike["annotations"]["owner"], "team-mail");
    assert_eq!(spike["annotations"]["runbook_url"], "https://wiki.example/mail");
    assert!(!json!(spikes).to_string().contains("kim@"), "{spikes:?}");
    behind_alertmanager.wait_for("the first page", |call| call.json["commonLabels"]["severity"] == "warning").await;

    // Someone silences the cause. Then a deploy is blamed, which the silence must not hide.
    for daemon in &pair {
        daemon.cli(&["silence", "add", "--cause", spike["annotations"]["cause"].as_str().unwrap()]).await.ok();
    }
    push_to(&pair, vec![deploy("2.0", before)]).await;
    for daemon in &pair {
        wait_until_told(daemon, "open", "critical").await;
    }
    for regression in alerts_with(&alertmanager, "critical").await {
        assert_eq!([&regression["annotations"]["service"], &regression["annotations"]["version"]], ["mailer", "2.0"]);
    }
    behind_alertmanager.wait_for("the escalation", |call| call.body.contains(r#""severity":"critical""#)).await;
    assert!(behind_alertmanager.calls().iter().all(|call| call.json["status"] == "firing"));
    let pagerduty_calls_before_crash = pagerduty.calls().len();

    // Both crash. After the restart, the deploy is rolled back.
    for daemon in &mut pair {
        daemon.write_config(&config("1s"));
        daemon.restart().await;
    }
    push_to(&pair, vec![deploy("1.9", Time::now())]).await;
    let healthy_jobs = async {
        loop {
            let jobs =
                QUEUES.map(|queue| json!({"type": "throughput", "queue": queue, "job_type": "send", "count": 1000}));
            push_to(&pair, jobs.into()).await;
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    let all_clear = async {
        for daemon in &pair {
            wait_until_told(daemon, "resolved", "critical").await;
        }
        behind_alertmanager.wait_for("the all-clear", |call| call.json["status"] == "resolved").await;
    };
    tokio::select! {
        () = all_clear => {}
        () = healthy_jobs => {}
    }

    let events: Vec<Value> = pagerduty.calls().into_iter().map(|call| call.json).collect();
    assert!(events.iter().all(|event| event["dedup_key"] == key), "{events:#?}");
    let step = |event: &Value| format!("{} {}", event["event_action"], event["payload"]["severity"]).replace('"', "");
    let mut steps: Vec<String> = events.iter().map(step).collect();
    assert_eq!(steps[pagerduty_calls_before_crash..], ["resolve critical"; 2]);
    steps.dedup();
    assert_eq!(steps, ["trigger warning", "trigger critical", "resolve critical"]);

    let groups: BTreeSet<String> =
        behind_alertmanager.calls().iter().map(|call| call.json["groupKey"].to_string()).collect();
    assert_eq!(groups.len(), 1, "{groups:?}");

    let story: Vec<String> = slack.calls().iter().map(|call| call.json["text"].as_str().unwrap().to_owned()).collect();
    let story: Vec<&String> = story.iter().filter(|text| !text.contains("Updated")).collect();
    let starts = ["🟠 ", "🔴 Escalated · ", "✅ Resolved · Failures of 2 job types in 2 queues"];
    assert!(story.len() == 3 && story.iter().zip(starts).all(|(text, start)| text.starts_with(start)), "{story:#?}");
    let last = slack.calls().pop().unwrap().body;
    assert!(last.contains("600 dead letters remain") && last.contains("#remaining|Plan a replay>"), "{last}");
    for daemon in &pair {
        assert_eq!(daemon.metrics().await.sum("dlqd_delivery_failures_total", &[("kind", "refused")]), Some(0.0));
    }
}

#[tokio::test]
#[ignore = "needs Alertmanager"]
async fn a_test_alert_reaches_whoever_is_behind_alertmanager() {
    let behind_alertmanager = Receiver::start().await;
    let alertmanager = alertmanager(&behind_alertmanager.url).await;
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, format!("receivers.main = {{ type = 'alertmanager', url = '{}' }}", alertmanager.url))
        .unwrap();
    dlqd(&["check", "--send-test-alert", "--config", config.path().to_str().unwrap()]).await.ok();
    let call = behind_alertmanager.wait_for("the test alert", |call| call.json["status"] == "firing").await;
    assert_eq!(call.json["commonLabels"]["queue"], "dlqd-test");
    assert!(alertmanager.text("/api/v2/alerts").await.contains("dlqd-test"), "it must still fire");
}
