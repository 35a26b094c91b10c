//! The throttle routes and `dlqd throttle`, on a daemon that gets its events by push and needs no broker.

use std::time::Duration;

use serde_json::{Value, json};

use super::{leases, throttle};
use crate::support::{Daemon, Receiver, eventually, http};

/// Pushes 100 jobs of one type, all of which died.
async fn fail(daemon: &Daemon, job_type: &str) {
    let death = json!({"type": "dead_letter", "queue": "jobs", "job_type": job_type, "error": "TypeError: boom"});
    let throughput = json!({"type": "throughput", "queue": "jobs", "job_type": job_type, "count": 100});
    daemon.push(std::iter::repeat_n(death, 100).chain([throughput])).await;
}

/// Asks for the leases as a producer does, and returns the revision and the body.
async fn poll(url: String, query: String) -> (String, Value) {
    let reply = http().get(format!("{url}/v1/throttles?{query}")).send().await.unwrap().error_for_status().unwrap();
    (reply.headers()["dlqd-revision"].to_str().unwrap().into(), reply.json().await.unwrap())
}

/// The changes on record, newest first.
async fn history(daemon: &Daemon) -> Vec<Value> {
    throttle(daemon, "history --json").await.ok().json()["changes"].as_array().unwrap().clone()
}

#[tokio::test]
async fn a_throttle_set_by_hand_is_published_listed_kept_through_a_crash_and_recorded() {
    let mut daemon = Daemon::start(&[], "").await;
    assert_eq!(daemon.get("/v1/throttles").await, json!({"throttles": []}));
    let set = throttle(&daemon, "set billing --job-type charge --admit 25% --for 1h --reason migration").await.ok();
    assert_eq!(set.stdout, "For 1h, charge jobs in billing are throttled to 25%.\n");

    daemon.restart().await;
    let mut lease = leases(&daemon, 1).await.remove(0);
    let reason = lease["reason"].take();
    let published = json!({
        "source": "push", "queue": "billing", "job_type": "charge", "version": null, "admit": 0.25, "ttl_seconds": 30,
        "reason": null,
    });
    assert_eq!(lease, published);
    daemon.wait_for_metric("dlqd_throttle_admit_ratio", &[("job_type", "charge")], 0.25).await;
    let table = throttle(&daemon, "").await.ok().stdout;
    assert!(["billing", "25%", "set by", "loopback", ": migration"].iter().all(|text| table.contains(text)), "{table}");

    let cleared = throttle(&daemon, "clear billing --reason done").await.ok();
    assert_eq!(cleared.stdout, "Ended the throttle of charge jobs in billing.\n");
    assert_eq!(throttle(&daemon, "list").await.ok().stdout, "No throttle is in force.\n");
    let [released, engaged] = &history(&daemon).await[..] else { panic!("there are two changes") };
    assert_eq!((&engaged["transition"], &engaged["reason"]), (&json!("engaged"), &reason));
    assert!(released["admit"] == 1.0 && released["reason"].as_str().unwrap().ends_with(": done"), "{released}");
    assert_eq!(throttle(&daemon, "history billing").await.ok().stdout.lines().count(), 3);
    assert_eq!(throttle(&daemon, "history other").await.ok().stdout, "No throttle is on record.\n");
}

#[tokio::test]
async fn what_a_throttle_did_and_who_listens_reach_the_command_the_page_and_the_metrics() {
    let daemon = Daemon::start(&[], "").await;
    let shown_everywhere = async |sentence: &str| {
        eventually(sentence, || async {
            let outputs = [throttle(&daemon, "").await.ok().stdout, daemon.text("/").await];
            if outputs.iter().all(|output| output.contains(sentence)) { Ok(()) } else { Err(format!("{outputs:?}")) }
        })
        .await;
    };
    throttle(&daemon, "set billing --job-type charge --admit 0").await.ok();
    shown_everywhere("No producer is listening, so it slows nothing.").await;
    daemon.wait_for_metric("dlqd_throttle_producers", &[("queue", "billing")], 0.0).await;

    daemon.get("/v1/throttles?producer=a").await;
    let report = json!({
        "producer": "a",
        "throttles": [{"source": "push", "queue": "billing", "job_type": "charge", "deferred": 1200, "delayed": 3}],
        "deferred": [{"queue": "billing", "job_type": "charge", "version": "2", "jobs": 1100}],
    });
    let sent = http().post(format!("{}/v1/throttles/report", daemon.url)).json(&report).send().await.unwrap();
    assert_eq!(sent.status(), 204);
    let jobs = "Jobs held back: 1,200 deferred, 3 delayed, 0 refused.";
    shown_everywhere(&format!("1 producer is listening. {jobs} Still deferred: 1,100.")).await;
    let metrics = daemon.metrics().await;
    assert_eq!(metrics.sum("dlqd_throttle_jobs_total", &[("outcome", "deferred")]), Some(1200.0));
    assert_eq!(metrics.sum("dlqd_throttle_jobs_total", &[("outcome", "refused")]), Some(0.0));
    assert_eq!(metrics.sum("dlqd_throttle_deferred_jobs", &[("job_type", "charge")]), Some(1100.0));
    assert_eq!(metrics.sum("dlqd_connected_producers", &[]), Some(1.0));

    throttle(&daemon, "clear billing").await.ok();
    assert_eq!(daemon.metrics().await.sum("dlqd_throttle_producers", &[]), None);
    assert!(throttle(&daemon, "").await.ok().stdout.contains("The throttle ended"));
    shown_everywhere(jobs).await;
}

#[tokio::test]
async fn a_long_poll_ends_at_a_change_in_time_to_renew_and_at_shutdown() {
    let mut daemon = Daemon::start(&[], "throttle.lease = '3s'").await;
    let url = daemon.url.clone();
    let wait = |revision: &str| {
        let answer = poll(url.clone(), format!("wait=55&after={revision}"));
        tokio::spawn(async { tokio::time::timeout(Duration::from_secs(45), answer).await.unwrap() })
    };
    let (first, _) = wait("").await.unwrap();
    let waiting = wait(&first);
    assert_eq!(poll(url.clone(), format!("wait=1&after={first}")).await.0, first);
    assert!(!waiting.is_finished());

    throttle(&daemon, "set jobs --admit 0").await.ok();
    let (second, answer) = waiting.await.unwrap();
    assert!(second != first && answer["throttles"][0]["admit"] == 0.0, "{answer}");
    assert_eq!(wait(&second).await.unwrap(), (second, answer));

    throttle(&daemon, "clear jobs").await.ok();
    let (third, _) = wait("").await.unwrap();
    let waiting = wait(&third);
    poll(url.clone(), "wait=1".into()).await;
    daemon.stop().await;
    assert_eq!(waiting.await.unwrap().1, json!({"throttles": []}));
}

#[tokio::test]
async fn a_pushed_failure_share_throttles_and_clearing_it_holds_it_off() {
    let daemon = Daemon::start(&[], "").await;
    fail(&daemon, "charge").await;
    assert_eq!(leases(&daemon, 1).await[0]["job_type"], "charge");
    let cleared = throttle(&daemon, "clear jobs --for 2h").await.ok();
    assert_eq!(cleared.stdout, "Ended the throttle of charge jobs in jobs. It stays off for 2h.\n");
    fail(&daemon, "charge").await;
    assert_eq!(daemon.get("/v1/throttles").await, json!({"throttles": []}));
    assert_eq!(throttle(&daemon, "--json").await.ok().json()["throttles"][0]["admit"], 1.0);
}

#[tokio::test]
async fn report_only_reaches_operators_and_no_producer() {
    let hook = Receiver::start().await;
    let config =
        format!("throttle.report_only = true\n[receivers.hook]\ntype = 'throttle_webhook'\nurl = '{}'", hook.url);
    let daemon = Daemon::start(&[], &config).await;
    fail(&daemon, "charge").await;
    eventually("the throttle to be listed", || async {
        let table = throttle(&daemon, "").await.ok().stdout;
        if table.contains("(report only)") { Ok(()) } else { Err(table) }
    })
    .await;
    assert_eq!(daemon.get("/v1/throttles").await, json!({"throttles": []}));
    assert_eq!(history(&daemon).await[0]["report_only"], true);
    daemon.wait_for_metric("dlqd_throttle_admit_ratio", &[("job_type", "charge")], 1.0).await;

    // Calls keep their order. So if the next throttle comes first, the report-only one was never sent.
    throttle(&daemon, "set other --admit 0.5").await.ok();
    assert_eq!(hook.wait_for("a call", |_| true).await.json["data"]["queue"], "other");
}

#[tokio::test]
async fn a_lease_that_ran_out_while_dlqd_was_down_is_released_at_the_next_start() {
    let mut daemon = Daemon::start(&[], "throttle.lease = '3s'").await;
    fail(&daemon, "charge").await;
    leases(&daemon, 1).await;
    daemon.kill();
    tokio::time::sleep(Duration::from_secs(3)).await;
    daemon.restart().await;
    assert_eq!(daemon.get("/v1/throttles").await, json!({"throttles": []}));
    assert_eq!(history(&daemon).await[0]["transition"], "released");
}

#[tokio::test]
async fn a_mistake_is_named_and_throttles_nothing() {
    let daemon = Daemon::start(&[], "").await;
    for (words, named) in [
        ("set jobs --admit 25", "from 0 to 1"),
        ("set jobs --admit NaN", "from 0 to 1"),
        ("set jobs --admit 0 --for 8d", "up to 7d"),
        ("set jobs --admit 0 --for 0s", "more than 0s"),
        ("set jobs --admit 0 --job-type send-*", "exact names"),
        ("set jobs --admit 0 --source typo", "no source named \"typo\""),
        ("clear jobs", "no such throttle"),
    ] {
        let output = throttle(&daemon, words).await;
        assert!(output.code == 2 && output.stderr.contains(named), "{words}: {output:?}");
    }
    for (mistake, named) in [(r#""admit": 2"#, "from 0 to 1"), (r#""admit": 0, "jobtype": "a""#, "jobtype")] {
        let body = format!(r#"{{"queue": "jobs", "duration": "1h", {mistake}}}"#);
        let reply = http().post(format!("{}/v1/throttles", daemon.url)).body(body).send().await.unwrap();
        assert_eq!(reply.status(), 400);
        assert!(reply.text().await.unwrap().contains(named));
    }
    assert!(history(&daemon).await.is_empty());
}

#[tokio::test]
async fn a_producers_token_reads_leases_and_sends_reports_and_does_nothing_else() {
    let token = |scope| format!("[http.tokens.{scope}]\ntoken = 'a-long-token-for-{scope}'\nscope = '{scope}'\n");
    let daemon = Daemon::start(&[], &(token("producer") + &token("read"))).await;
    for (method, path, statuses) in [
        ("GET", "", [200, 200]),
        ("GET", "/all", [403, 200]),
        ("GET", "/history", [403, 200]),
        ("POST", "/report", [400, 403]),
        ("POST", "", [403, 403]),
        ("POST", "/clear", [403, 403]),
    ] {
        for (scope, status) in ["producer", "read"].into_iter().zip(statuses) {
            let request = http().request(method.parse().unwrap(), format!("{}/v1/throttles{path}", daemon.url));
            let reply = request.bearer_auth(format!("a-long-token-for-{scope}")).send().await.unwrap();
            assert_eq!(reply.status(), status, "{method} {path} as {scope}");
        }
    }
}
