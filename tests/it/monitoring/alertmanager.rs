//! A real Alertmanager receives dlqd's alerts.

use std::time::Duration;

use dlqd::testing::{Span, Time};
use serde_json::{Value, json};

use super::servers::{Server, alertmanager};
use crate::support::{Daemon, Receiver, eventually};

/// Waits until Alertmanager holds exactly one alert, which `rule` explains.
async fn only_alert(alertmanager: &Server, rule: &str) -> Value {
    eventually(&format!("a {rule} in Alertmanager"), || async {
        let alerts: Vec<Value> = serde_json::from_str(&alertmanager.text("/api/v2/alerts").await).unwrap();
        match alerts.as_slice() {
            [alert] if alert["annotations"]["rule"] == rule => Ok(alert.clone()),
            _ => Err(format!("{alerts:#?}")),
        }
    })
    .await
}

#[tokio::test]
#[ignore = "needs Alertmanager"]
async fn a_pairs_spike_becomes_a_regression_and_resolves_as_one_alert() {
    let pager = Receiver::start().await;
    let alertmanager = alertmanager(&pager.url).await;
    let config = format!(
        "receivers.main = {{ type = 'alertmanager', url = '{}' }}\n\
         queues.mail = {{ owner = 'team-mail', runbook = 'https://wiki.example/mail' }}",
        alertmanager.url
    );
    let pair = [Daemon::start(&[], &config).await, Daemon::start(&[], &config).await];
    let push = async |events: Vec<Value>| {
        for daemon in &pair {
            daemon.push(events.clone()).await;
        }
    };
    let deploy = |version, at| json!({"type": "deploy", "service": "mailer", "version": version, "at": at});
    let death =
        json!({"type": "dead_letter", "queue": "mail", "job_type": "send", "error": "no template for kim@example.com"});

    let before = Time::now() - Span::from_secs(1);
    push(vec![death; 300]).await;
    let spike = only_alert(&alertmanager, "spike").await;
    let labels =
        json!({"alertname": "DlqInflow", "severity": "warning", "source": "push", "queue": "mail", "job_type": "send"});
    assert_eq!(spike["labels"], labels);
    assert_eq!(spike["annotations"]["owner"], "team-mail");
    assert_eq!(spike["annotations"]["runbook_url"], "https://wiki.example/mail");
    assert!(!spike.to_string().contains("kim@"), "{spike}");
    let is = |call: &Value, status: &str| call["alerts"][0]["status"] == status && call["commonLabels"] == labels;
    pager.wait_for("the page", |call| is(&call.json, "firing")).await;

    push(vec![deploy("2.0", before)]).await;
    let regression = only_alert(&alertmanager, "regression").await;
    assert_eq!((&regression["labels"], &regression["fingerprint"]), (&labels, &spike["fingerprint"]));
    assert_eq!(
        (&regression["annotations"]["service"], &regression["annotations"]["version"]),
        (&json!("mailer"), &json!("2.0"))
    );
    assert!(pager.calls().iter().all(|call| is(&call.json, "firing")));

    push(vec![deploy("1.9", Time::now())]).await;
    let healthy_jobs = async {
        loop {
            push(vec![json!({"type": "throughput", "queue": "mail", "job_type": "send", "count": 1000})]).await;
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    tokio::select! {
        _ = pager.wait_for("the all-clear", |call| is(&call.json, "resolved")) => {}
        () = healthy_jobs => {}
    }
    for daemon in &pair {
        assert_eq!(daemon.metrics().await.sum("dlqd_delivery_failures_total", &[("kind", "refused")]), Some(0.0));
    }
}
