//! Delivery to each kind of receiver.

mod incidents;

use std::time::Duration;

use base64::Engine;
use hmac::{Hmac, KeyInit, Mac};

use crate::events::dead_letters;
use crate::support::{Certificates, Daemon, Receiver, dlqd, eventually};

const CRITICAL: &str = "[detect.rules.money]\njob_type = 'charge'\ncritical = true\n";

/// After a quiet spell, fails the job types until so many alerts fire.
pub async fn flood(daemon: &Daemon, job_types: &[&str], alerts: usize) {
    tokio::time::sleep(Duration::from_secs(6)).await;
    eventually("alerts to fire", || async {
        daemon
            .push(
                job_types.iter().flat_map(|job_type| dead_letters(job_type, "connect ECONNREFUSED 10.0.0.7:5432", 20)),
            )
            .await;
        let firing = daemon.get("/v1/alerts").await["alerts"].as_array().unwrap().len();
        if firing >= alerts { Ok(()) } else { Err(format!("{firing} fire")) }
    })
    .await;
}

fn receiver(name: &str, kind: &str, to: &Receiver) -> String {
    format!("[receivers.{name}]\ntype = '{kind}'\nurl = '{}/s3cr3t'\n", to.url)
}

#[tokio::test]
async fn a_signed_webhook_is_delivered_through_failures_and_a_crash_while_another_receiver_hangs() {
    let hook = Receiver::start().await;
    let stuck = Receiver::start().await;
    hook.answer([500, 302].into_iter().chain([429; 100]));
    stuck.answer([Receiver::HANG; 100]);
    let config = [
        CRITICAL,
        &receiver("a", "slack", &stuck),
        &receiver("b", "webhook", &hook),
        "secret = 'whsec_c2lnbmluZyBrZXk='",
    ];
    let mut daemon = Daemon::start(&[], &config.concat()).await;
    daemon.push(dead_letters("charge", "no currency", 1)).await;
    eventually("three attempts", || async { (hook.calls().len() >= 3).then_some(()).ok_or(String::new()) }).await;
    daemon.kill();
    hook.answer([]);
    daemon.restart().await;

    let call = hook.wait_for("the alert", |call| call.json["type"] == "alert.firing").await;
    let header = |name: &str| call.headers[name].to_str().unwrap();
    assert!(hook.calls().iter().all(|attempt| attempt.headers["webhook-id"] == header("webhook-id")));
    let mut mac = Hmac::<sha2::Sha256>::new_from_slice(b"signing key").unwrap();
    mac.update(format!("{}.{}.{}", header("webhook-id"), header("webhook-timestamp"), call.body).as_bytes());
    let signature = base64::engine::general_purpose::STANDARD.encode(mac.finalize().into_bytes());
    assert_eq!(header("webhook-signature"), format!("v1,{signature}"));
    assert_eq!(call.path, "/s3cr3t");
    let incident = call.json["data"]["incident"].as_str().unwrap();
    assert_eq!(call.json["data"]["link"], format!("{}/incident?id={incident}", daemon.url));
    daemon.wait_for_metric("dlqd_outbox_waiting", &[("receiver", "b")], 0.0).await;
    daemon.assert_nowhere("s3cr3t").await;
}

#[tokio::test]
async fn fifty_job_types_make_a_few_slack_messages() {
    let slack = Receiver::start().await;
    let config = "[queues.'bill*']\nowner = 'Payments'\nrunbook = 'https://wiki.example.com/billing'";
    let mut daemon = Daemon::start(&["--slack", &slack.url], config).await;
    let job_types: Vec<String> = (0..50).map(|number| format!("job.{number}")).collect();
    flood(&daemon, &job_types.iter().map(String::as_str).collect::<Vec<_>>(), 50).await;
    let message = slack
        .wait_for("a grouped message", |call| call.body.contains("Failures of 50 job types in billing"))
        .await
        .body;
    assert!(
        ["ECONNREFUSED", "Payments", "<https://wiki.example.com/billing|Runbook>"]
            .iter()
            .all(|part| message.contains(part)),
        "{message}"
    );
    daemon.stop().await;
    assert!(slack.calls().len() <= 5, "{}", slack.calls().len());
    daemon.restart().await;
    assert_eq!(daemon.metrics().await.sum("dlqd_outbox_waiting", &[]), Some(0.0), "SIGTERM drains the outbox");
}

#[tokio::test]
async fn a_permanent_refusal_is_reported_loudly() {
    let slack = Receiver::start().await;
    let hook = Receiver::start().await;
    slack.answer([404]);
    hook.answer([410]);
    let daemon =
        Daemon::start(&["--slack", &slack.url, "--webhook", &hook.url], &CRITICAL.replace("'charge'", "'charge*'"))
            .await;
    daemon
        .push([dead_letters("charge.card", "no currency", 1), dead_letters("charge.bank", "no currency", 1)].concat())
        .await;
    // The webhook loses two alerts, and Slack the one incident that they form.
    daemon.wait_for_metric("dlqd_delivery_failures_total", &[("kind", "refused")], 3.0).await;
    assert!(
        daemon
            .log()
            .lines()
            .any(|line| line.contains("ERROR") && line.contains("receiver slack") && line.contains("404"))
    );
    assert!(daemon.cli(&["status"]).await.ok().stdout.contains("RECEIVER  webhook: answered 410"));
    assert_eq!((slack.calls().len(), hook.calls().len()), (1, 1));
}

#[tokio::test]
async fn a_silence_outlives_a_restart_and_its_end_lets_the_alert_through() {
    let hook = Receiver::start().await;
    let mut daemon = Daemon::start(&["--webhook", &hook.url], CRITICAL).await;
    assert_eq!(daemon.cli(&["silence", "add"]).await.code, 2);
    let silence = daemon
        .cli(&["silence", "add", "--queue", "bill*", "--for", "1h", "--reason", "known", "--json"])
        .await
        .ok()
        .json();
    daemon.restart().await;
    daemon.push(dead_letters("charge", "no currency", 1)).await;
    assert_eq!(daemon.get("/v1/alerts").await["alerts"][0]["silenced"], true);
    assert_eq!((daemon.metrics().await.sum("dlqd_outbox_waiting", &[]), hook.calls().len()), (Some(0.0), 0));
    assert!(daemon.cli(&["silence"]).await.ok().stdout.contains("known"));
    daemon.cli(&["silence", "clear", silence["id"].as_str().unwrap()]).await.ok();
    hook.wait_for("the alert", |call| call.json["type"] == "alert.firing").await;
}

#[tokio::test]
async fn pagerduty_is_triggered_and_resolved_under_one_key_and_the_heartbeat_beats() {
    let pagerduty = Receiver::start().await;
    let watchdog = Receiver::start().await;
    let config = [
        &receiver("pager", "pagerduty", &pagerduty),
        "routing_key = 'R0UT1NG'\n",
        &receiver("alive", "heartbeat", &watchdog),
        "every = '1s'",
    ];
    let daemon = Daemon::start(&[], &config.concat()).await;
    eventually("two beats", || async { (watchdog.calls().len() >= 2).then_some(()).ok_or(String::new()) }).await;

    dlqd(&["check", "--send-test-alert", "--config", daemon.path("dlqd.toml").to_str().unwrap()]).await.ok();
    let [trigger, resolve] = <[_; 2]>::try_from(pagerduty.calls()).unwrap().map(|call| call.json);
    assert_eq!(
        [&trigger["event_action"], &resolve["event_action"], &trigger["routing_key"]],
        ["trigger", "resolve", "R0UT1NG"]
    );
    assert_eq!(trigger["dedup_key"], resolve["dedup_key"]);
    assert_eq!(
        ["summary", "source", "severity"].map(|key| &trigger["payload"][key]),
        ["Spike: dlqd-test", "dlqd check", "info"]
    );
}

#[tokio::test]
async fn a_receiver_takes_extra_headers_and_filters_on_the_source() {
    let [ours, theirs] = [Receiver::start().await, Receiver::start().await];
    let config = [
        CRITICAL,
        &receiver("ours", "webhook", &ours),
        "source = 'push'\nheaders = { X-Scope-OrgID = 't3nant' }\n",
        &receiver("theirs", "webhook", &theirs),
        "source = 'eu-*'\n",
    ];
    let daemon = Daemon::start(&[], &config.concat()).await;
    daemon.push(dead_letters("charge", "no currency", 1)).await;
    assert_eq!(ours.wait_for("the alert", |_| true).await.headers["x-scope-orgid"], "t3nant");
    daemon.wait_for_metric("dlqd_outbox_waiting", &[], 0.0).await;
    assert!(theirs.calls().is_empty());
    daemon.assert_nowhere("t3nant").await;
}

#[tokio::test]
async fn a_receiver_with_a_private_certificate_needs_its_ca() {
    let certificates = Certificates::new();
    let hook = Receiver::start().await;
    let port = hook.behind_tls(&certificates).await;
    let file = tempfile::NamedTempFile::new().unwrap();
    let check = async |extra: &str| {
        std::fs::write(&file, format!("[receivers.hook]\ntype = 'webhook'\nurl = 'https://localhost:{port}'\n{extra}"))
            .unwrap();
        dlqd(&["check", "--send-test-alert", "--config", file.path().to_str().unwrap()]).await
    };
    assert_ne!(check("").await.code, 0);
    assert!(check("ca = '/absent.pem'").await.stderr.contains("ca is not a readable file"));
    assert!(hook.calls().is_empty());
    check(&format!("ca = {:?}", certificates.ca)).await.ok();
    assert_eq!(hook.calls().len(), 2);
}
