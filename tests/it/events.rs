//! Tests of `POST /v1/events`: which lines it accepts, how it drops repeats, and the figures that pushed events give.

use serde_json::{Value, json};

use crate::support::{Daemon, dlqd, eventually, http};

/// `count` equal dead letters in the queue `billing`. They have no id, so each one counts.
pub fn dead_letters(job_type: &str, error: &str, count: usize) -> Vec<Value> {
    vec![json!({ "type": "dead_letter", "queue": "billing", "job_type": job_type, "error": error }); count]
}

/// Pushes a body as it is, with `key` as its idempotency key. Returns the status and the reply.
pub async fn post(daemon: &Daemon, body: impl Into<reqwest::Body>, key: Option<&str>) -> (u16, Value) {
    let mut request = http().post(format!("{}/v1/events", daemon.url)).body(body);
    if let Some(key) = key {
        request = request.header("idempotency-key", key);
    }
    let reply = request.send().await.unwrap();
    (reply.status().as_u16(), reply.json().await.unwrap())
}

#[tokio::test]
async fn a_bad_line_is_named_and_the_rest_is_accepted() {
    let daemon = Daemon::start(&[], "").await;
    let good = r#"{"type":"dead_letter","queue":"q","surprise":1}"#;
    let nested = format!(r#"{{"type":"dead_letter","queue":"q","error":{}}}"#, "[".repeat(100_000));
    let lines =
        [good, "", "{oops", r#"{"type":"dead_letter"}"#, r#"{"type":"sight"}"#, &nested, &"x".repeat(2 << 20), good];
    let (status, reply) = post(&daemon, format!("\u{feff}{}", lines.join("\r\n")), None).await;
    assert_eq!(status, 207);
    assert_eq!([&reply["accepted"], &reply["rejected"]], [2, 5]);
    assert_eq!(reply["durable"], true);
    let errors = reply["errors"].as_array().unwrap();
    assert_eq!(errors.iter().map(|error| &error["line"]).collect::<Vec<_>>(), [3, 4, 5, 6, 7]);
    assert_eq!(errors[1]["error"], "`queue` is missing");
    assert_eq!(post(&daemon, "{oops", None).await.0, 400);
    assert_eq!(post(&daemon, format!("{good}\n").repeat(50_001), None).await.0, 413);
    assert_eq!(daemon.metrics().await.sum("dlqd_dead_letters_total", &[]), Some(2.0));
}

#[tokio::test]
async fn one_event_may_span_lines_and_several_may_form_an_array() {
    let daemon = Daemon::start(&[], "").await;
    let deploy = json!({ "type": "deploy", "service": "billing", "version": 42 });
    assert_eq!(post(&daemon, format!("{deploy:#}"), None).await.1["accepted"], 1);
    assert_eq!(post(&daemon, deploy.to_string(), None).await.1["duplicates"], 1);
    assert_eq!(post(&daemon, format!("{:#}", json!(dead_letters("a", "b", 3))), None).await.1["accepted"], 3);
    assert_eq!(daemon.metrics().await.sum("dlqd_deploys_total", &[("service", "billing")]), Some(1.0));
}

#[tokio::test]
async fn numbers_keep_their_spelling_and_broken_unicode_is_accepted() {
    let daemon = Daemon::start(&[], "").await;
    let line = r#"{"type":"dead_letter","queue":"q","id":123456789012345678901,"version":1.10,"error":"cut \ud83d"}"#;
    assert_eq!(post(&daemon, line, None).await.0, 200);
    let export = daemon.cli(&["export"]).await.ok().json_lines();
    let death = export.iter().find(|event| event["type"] == "dead_letter").unwrap();
    assert_eq!([&death["id"], &death["version"]], ["123456789012345678901", "1.10"]);
    assert!(death["error"].as_str().unwrap().starts_with("cut \u{fffd}"), "{death}");
}

#[tokio::test]
async fn a_whole_number_may_be_text_or_have_a_decimal_point() {
    let daemon = Daemon::start(&[], "").await;
    let line = |attempts| format!(r#"{{"type":"dead_letter","queue":"q","attempts":{attempts}}}"#);
    let (_, reply) = post(&daemon, ["3", r#""3""#, "3.0", "2.5"].map(line).join("\n"), None).await;
    assert_eq!(reply["errors"], json!([{ "line": 4, "error": "`attempts` must be a whole number, 0 or more" }]));
    let export = daemon.cli(&["export"]).await.ok().json_lines();
    assert_eq!(export.iter().filter(|event| event["attempts"] == 3).count(), 3);
}

#[tokio::test]
async fn backtest_and_classify_read_an_array() {
    let death = json!({ "type": "dead_letter", "queue": "q", "at": 1_700_000_000, "error": "no currency" });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("{:#}", json!([death, death]))).unwrap();
    let path = file.path().to_str().unwrap();
    assert!(dlqd(&["classify", path]).await.ok().stdout.contains("no currency"));
    dlqd(&["backtest", path]).await.ok();
}

#[tokio::test]
async fn repeats_are_dropped_across_a_crash() {
    let mut daemon = Daemon::start(&[], "").await;
    let death = |id: &str, at: u64| json!({ "type": "dead_letter", "queue": "q", "id": id, "at": at });
    let deaths = [
        death("ana@example.com", 1_700_000_000),
        death("bob@example.com", 1_700_000_000),
        death("bob@example.com", 1_700_000_001),
    ];
    let without_id = dead_letters("a", "b", 1)[0].to_string();
    // Everything is accepted in the first round, and nothing in the second.
    for (new_with_id, new_with_key) in [(3, 1), (0, 0)] {
        assert_eq!(daemon.push(deaths.clone()).await["accepted"], new_with_id);
        assert_eq!(post(&daemon, without_id.clone(), Some("batch-1")).await.1["accepted"], new_with_key);
        daemon.restart().await;
    }
    assert_eq!(post(&daemon, without_id, None).await.1["accepted"], 1);
    assert_eq!(daemon.metrics().await.sum("dlqd_dead_letters_total", &[]), Some(5.0));
    daemon.assert_nowhere("@example.com").await;
}

#[tokio::test]
async fn every_interface_gives_the_same_figures() {
    let mut daemon = Daemon::start(&[], "").await;
    let now = ::dlqd::testing::Time::now().millis();
    let death = |id: u32, error: &str| {
        json!({ "type": "dead_letter", "queue": "결제/#1", "job_type": "charge\u{1b}[2J", "id": id, "error": error,
                "at": now - 5000, "first_failed_at": now - 25_000, "version": "v7" })
    };
    daemon
        .push([
            death(1, "order 11 is gone"),
            death(2, "order 22 is gone"),
            death(3, "order 33 is gone"),
            death(4, "no card"),
        ])
        .await;
    daemon.restart().await;
    let replay = |id: u32, outcome: &str| json!({ "type": "replay", "queue": "결제/#1", "id": id, "outcome": outcome });
    daemon.push([replay(1, "succeeded"), replay(2, "succeeded"), replay(3, "succeeded"), replay(4, "failed")]).await;

    let queue = daemon.cli(&["status", "--json"]).await.ok().json()["queues"][0].take();
    let job = &queue["job_types"][0];
    assert_eq!([&job["last_hour"], &job["replays"]["success_rate"], &queue["repeat_cause_ratio"]], [4.0, 0.75, 0.5]);
    assert_eq!(job["time_to_dlq"]["since_first_failure"]["p95_seconds"], 20.0);
    assert_eq!(queue["depth"], Value::Null);

    let metrics = daemon.metrics().await;
    let names = [
        "dlqd_errors_total",
        "dlqd_replays_total",
        "dlqd_repeat_dead_letters_total",
        "dlqd_time_to_dlq_seconds_sum",
        "dlqd_depth",
    ];
    assert_eq!(
        names.map(|name| metrics.sum(name, &[("queue", "결제/#1")])),
        [Some(4.0), Some(4.0), Some(2.0), Some(80.0), None]
    );
    let table = daemon.cli(&["status"]).await.ok().stdout;
    assert!(table.contains("75% of 4") && table.contains("20s, 20s") && !table.contains('\u{1b}'), "{table}");
    assert_eq!(daemon.get("/v1/inflow?range=24h").await["causes"][0][1], 3);

    let cause = daemon.cli(&["causes", "--json"]).await.ok().json()["causes"][0].take();
    assert_eq!((&cause["share"], &cause["first_version"]), (&json!(0.75), &json!("v7")));
    let resolved = daemon.cli(&["causes", cause["cause"].as_str().unwrap(), "--resolve"]).await.ok().stdout;
    assert!(resolved.contains("Resolved") && resolved.contains("order 11 is gone"), "{resolved}");
}

#[tokio::test]
async fn a_backtest_of_the_export_gives_the_alerts_that_the_daemon_gave() {
    let mut daemon = Daemon::start(&[], "services.billing.queues = 'billing'").await;
    daemon.cli(&["deploy", "billing", "v2"]).await.ok();
    crate::alerts::flood(&daemon, &["charge"], 1).await;
    daemon.restart().await;
    crate::alerts::flood(&daemon, &["charge", "refund"], 2).await;
    let path = daemon.path("history.ndjson");
    let main_fields = |alert: &Value| {
        ["at", "state", "rule", "job_type", "cause", "version", "summary"].map(|key| alert[key].to_string())
    };
    eventually("the two to agree", || async {
        std::fs::write(&path, daemon.cli(&["export"]).await.ok().stdout).unwrap();
        let of_daemon: Vec<_> = daemon.get("/v1/alerts/history").await["alerts"]
            .as_array()
            .unwrap()
            .iter()
            .rev()
            .map(main_fields)
            .collect();
        let of_backtest: Vec<_> = dlqd(&["backtest", path.to_str().unwrap(), "--json"])
            .await
            .ok()
            .json_lines()
            .iter()
            .map(main_fields)
            .collect();
        if of_daemon == of_backtest && of_daemon.len() >= 2 {
            Ok(())
        } else {
            Err(format!("{of_daemon:#?} {of_backtest:#?}"))
        }
    })
    .await;
}
