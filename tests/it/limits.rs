//! Tests of the limits that docs/operating.md states: on requests, connections and distinct names.
//!
//! Most run dlqd under a cap on memory, so that a limit which does not hold ends the process.

use std::io::ErrorKind;
use std::process::Command;

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::events::dead_letters;
use crate::support::{Daemon, PATIENCE, eventually};

/// Starts a daemon that may allocate 400 MB. Past that it ends, and the test fails.
async fn daemon_with_memory_cap() -> Daemon {
    let daemon = Daemon::start(&[], "").await;
    daemon.limit("--data=400000000");
    daemon
}

async fn connect(daemon: &Daemon) -> TcpStream {
    TcpStream::connect(&daemon.url["http://".len()..]).await.unwrap()
}

/// Sends raw bytes, and returns the status of the answer. The answer may come before everything is sent.
async fn status_of(daemon: &Daemon, request: &[u8]) -> u16 {
    let (mut from, mut to) = connect(daemon).await.into_split();
    let mut line = [0; 12];
    let both = async { tokio::join!(to.write_all(request), from.read_exact(&mut line)) };
    tokio::time::timeout(PATIENCE, both).await.unwrap().1.unwrap();
    str::from_utf8(&line[9..]).unwrap().parse().unwrap()
}

/// Whether the daemon has neither answered on a connection nor closed it.
fn is_unanswered(stream: &TcpStream) -> bool {
    stream.try_read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

/// The bytes of a POST request with exactly these headers.
fn post(path: &str, headers: &str, body: &str) -> Vec<u8> {
    format!("POST {path} HTTP/1.1\r\nhost: localhost\r\n{headers}\r\n\r\n{body}").into()
}

fn post_with_length(path: &str, body: &str) -> Vec<u8> {
    post(path, &format!("content-length: {}", body.len()), body)
}

#[tokio::test]
#[ignore = "needs prlimit"]
async fn what_is_too_large_or_too_deep_is_refused() {
    let daemon = daemon_with_memory_cap().await;
    let event = |field: &str, value: &str| format!(r#"{{"type":"dead_letter","queue":"q","{field}":{value}}}"#);
    let deep = "[".repeat(400_000) + &"]".repeat(400_000);
    let long = json!("x".repeat(1 << 20)).to_string();
    let chunks = format!("100000\r\n{}\r\n", " ".repeat(1 << 20)).repeat(16) + "1\r\n ";
    let cases = [
        (post("/v1/events", "content-length: 99999999999", ""), 413),
        (post("/v1/events", "transfer-encoding: chunked", &chunks), 413),
        (post("/v1/silences", "content-length: 65537", ""), 413),
        (post("/v1/events", &vec!["a: b"; 101].join("\r\n"), ""), 431),
        (post("/v1/events", &format!("a: {}", "b".repeat(140_000)), ""), 431),
        (post_with_length("/v1/events", &event("error", &long)), 400),
        (post_with_length("/v1/events", &event("queues", &deep)), 400),
        (post_with_length("/v1/events", &event("unknown", &deep)), 200),
        (post_with_length("/v1/events", &format!("[{}0]", "0,".repeat(8_000_000))), 413),
        (post_with_length("/v1/events", &"\n".repeat(16 << 20)), 200),
        (post_with_length("/v1/silences", &deep[380_000..420_000]), 400),
    ];
    for (request, expected) in cases {
        assert_eq!(status_of(&daemon, &request).await, expected, "{}", String::from_utf8_lossy(&request[..60]));
    }
    assert_eq!(daemon.metrics().await.sum("dlqd_dead_letters_total", &[]), Some(1.0));
}

#[tokio::test]
#[ignore = "needs prlimit"]
async fn more_large_batches_than_memory_holds_wait_their_turn() {
    let daemon = daemon_with_memory_cap().await;
    let event = json!({ "type": "dead_letter", "queue": "q", "unknown": "x".repeat(1_000_000) });
    let request = post_with_length("/v1/events", &format!("{event}\n").repeat(15));
    let statuses = futures_util::future::join_all((0..32).map(|_| status_of(&daemon, &request))).await;
    assert_eq!(statuses, [200; 32]);
    assert_eq!(daemon.metrics().await.sum("dlqd_dead_letters_total", &[]), Some(480.0));
}

#[tokio::test]
#[ignore = "needs prlimit"]
async fn a_hundred_thousand_distinct_names_give_bounded_series_and_exact_totals() {
    let daemon = daemon_with_memory_cap().await;
    // A different word for each number. It has no digits, which grouping would drop.
    let word = |number: u32| number.to_string().bytes().map(|digit| char::from(digit + 49)).collect::<String>();
    for batch in 0..10 {
        let event = |number| {
            let queue = word(number % 6000);
            let name = word(number);
            json!({ "type": "dead_letter", "queue": queue, "job_type": name, "error_class": name + "Error" })
        };
        daemon.push((batch * 10_000..(batch + 1) * 10_000).map(event)).await;
    }
    let metrics = daemon.metrics().await;
    for name in ["dlqd_dead_letters_total", "dlqd_errors_total"] {
        assert_eq!(metrics.sum(name, &[]), Some(100_000.0));
        assert!(metrics.0.lines().filter(|line| line.starts_with(name)).count() < 30_000);
    }
}

#[tokio::test]
#[ignore = "needs prlimit"]
async fn connections_past_the_limit_are_turned_away_until_there_is_room() {
    // This test needs more open files than a process usually may have.
    let raised = Command::new("prlimit").args([&format!("--pid={}", std::process::id()), "--nofile=8192:"]).status();
    assert!(raised.unwrap().success());
    let daemon = daemon_with_memory_cap().await;
    let mut held = Vec::new();
    daemon.limit("--nofile=8192:");
    let request = b"GET /healthz HTTP/1.1\r\n\r\n";
    let mut answer = [0; 12];
    while !answer.ends_with(b"503") {
        assert!(held.len() <= 4096);
        let mut stream = connect(&daemon).await;
        stream.write_all(request).await.unwrap();
        stream.read_exact(&mut answer).await.unwrap();
        held.push(stream);
    }
    assert!(held.len() >= 4096);
    drop(held);
    eventually("room", || async { (status_of(&daemon, request).await == 200).then_some(()).ok_or("none".into()) })
        .await;
    assert_eq!(daemon.push(dead_letters("charge", "no currency", 1)).await["accepted"], 1);
}

#[tokio::test]
async fn an_alert_past_every_cap_on_labels_has_its_page_chart_and_sample() {
    let caps = "metrics = { max_queues = 1, max_job_types = 1, max_causes = 1, max_total = 2 }";
    let daemon =
        Daemon::start(&[], &format!("{caps}\ndetect.rules.money = {{ job_type = 'charge', critical = true }}")).await;
    daemon.push([json!({ "type": "dead_letter", "queue": "first", "job_type": "ship", "error": "no address" })]).await;
    daemon.push(dead_letters("charge", "no currency", 2)).await;

    let alert = daemon.get("/v1/alerts").await["alerts"][0].take();
    let page = daemon.text("/queue?source=push&queue=billing&job_type=charge").await;
    assert!(page.contains("no currency") && !page.contains("No dead letters"), "{page}");
    let chart = daemon.get("/v1/inflow?queue=billing&job_type=charge").await;
    assert_eq!(chart["causes"], json!([[alert["cause"], 2]]));
    let cause = daemon.get(&format!("/v1/causes/{}", alert["cause"].as_str().unwrap())).await;
    assert_eq!(cause["samples"][0]["error"], "no currency");
    assert_eq!(daemon.metrics().await.sum("dlqd_dead_letters_total", &[("queue", "other")]), Some(2.0));
}

#[tokio::test]
async fn stalled_uploads_hold_up_no_other_push() {
    let daemon = Daemon::start(&[], "").await;
    let mut stalled = Vec::new();
    for (headers, start) in [("transfer-encoding: chunked", "1\r\n \r\n"), ("content-length: 16000000", " ")].repeat(4)
    {
        let mut stream = connect(&daemon).await;
        stream.write_all(&post("/v1/events", headers, start)).await.unwrap();
        stalled.push(stream);
    }
    assert_eq!(daemon.push([json!({ "type": "deploy", "service": "billing", "version": "2" })]).await["accepted"], 1);
    assert_eq!(daemon.push(dead_letters("charge", "no currency", 10_000)).await["accepted"], 10_000);
    assert!(stalled.iter().all(is_unanswered), "the pushes waited for a timeout");
}

#[tokio::test]
async fn a_large_upload_that_stalls_loses_its_turn() {
    let daemon = Daemon::start(&[], "").await;
    let request = post("/v1/events", "content-length: 16000000", &" ".repeat(1 << 20));
    assert_eq!(status_of(&daemon, &request).await, 408);
}

#[tokio::test]
async fn only_a_few_slow_clients_may_hold_large_headers() {
    let daemon = Daemon::start(&[], "").await;
    let unfinished = format!("GET /healthz HTTP/1.1\r\ncookie: {}", "a".repeat(6000));
    let mut clients = Vec::new();
    for _ in 0..300 {
        let mut stream = connect(&daemon).await;
        stream.write_all(unfinished.as_bytes()).await.unwrap();
        clients.push(stream);
    }
    eventually("all but 256 to be turned away", || async {
        let answered = clients.iter().filter(|stream| !is_unanswered(stream)).count();
        if answered == 44 { Ok(()) } else { Err(format!("{answered} were")) }
    })
    .await;
    assert_eq!(daemon.push(dead_letters("charge", "no currency", 1000)).await["accepted"], 1000);
    drop(clients);
    let finished = format!("{unfinished}{}\r\n\r\n", "a".repeat(50_000));
    eventually("room for large headers", || async {
        let mut stream = connect(&daemon).await;
        let mut line = [0; 12];
        _ = stream.write_all(finished.as_bytes()).await;
        _ = stream.read_exact(&mut line).await;
        if line.ends_with(b"200") { Ok(()) } else { Err(String::from_utf8_lossy(&line).into()) }
    })
    .await;
}

mod long {
    use super::*;
    use crate::bullmq::BullFixture;
    use crate::contract::{BrokerFixture, Job};
    use crate::support::http;

    #[tokio::test]
    #[ignore = "needs Redis and BullMQ"]
    async fn a_storm_of_ten_million_stays_under_the_ledgers_limit_with_counters_and_depth_right() {
        let fixture = BullFixture::new().await;
        let config = format!("ledger.max_size_mib = 32\nsources.main.url = '{}'", fixture.url());
        let mut daemon = Daemon::start(&[], &config).await;
        daemon.wait_for_metric("dlqd_depth", &[], 0.0).await;
        let job = |n| Job { key: format!("job-{n}"), job_type: "ship".into(), error: "no address".into() };
        fixture.fail(&(0..7).map(job).collect::<Vec<_>>()).await;
        daemon.wait_for_metric("dlqd_dead_letters_total", &[], 7.0).await;

        let batch = format!("{}\n", dead_letters("charge", "order 17 has no currency", 1)[0]).repeat(20_000);
        for round in 1..=500 {
            http().post(format!("{}/v1/events", daemon.url)).body(batch.clone()).send().await.unwrap();
            if round % 100 == 0 {
                daemon.restart().await;
            }
            let files = std::fs::read_dir(daemon.path("data")).unwrap();
            assert!(files.map(|file| file.unwrap().metadata().unwrap().len()).sum::<u64>() <= 32 << 20);
            assert_eq!(daemon.metrics().await.sum("dlqd_dead_letters_total", &[]), Some(f64::from(7 + round * 20_000)));
        }
        daemon.wait_for_metric("dlqd_depth", &[], 7.0).await;
    }
}
