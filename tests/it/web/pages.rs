//! Tests of what the pages show, over plain HTTP.

use dlqd::testing::{Span, Time};
use serde_json::{Value, json};

use super::{ALL_CRITICAL, between, busiest_cause, client, death, post_form, stack_trace_link, wait_for_alerts};
use crate::support::Daemon;

/// An event for a dead letter in the queue `billing` that died some time `ago`.
fn died(ago: Span, job_type: &str, error: &str) -> Value {
    json!({"type": "dead_letter", "queue": "billing", "job_type": job_type, "error": error, "at": Time::now() - ago})
}

#[tokio::test]
async fn an_empty_daemon_says_how_to_begin() {
    let daemon = Daemon::start(&[], "").await;
    let pages =
        [("/", "dlqd run redis://"), ("/causes", "No causes"), ("/replays", "No replays"), ("/silences", "Nothing is")];
    for (path, help) in pages {
        assert!(daemon.text(path).await.contains(help), "{path}");
    }
}

#[tokio::test]
async fn a_bad_link_or_form_gets_a_page_that_names_the_fault() {
    let daemon = Daemon::start(&[], "").await;
    let get = |path| client().get(format!("{}{path}", daemon.url));
    let post = |path, form: &str| post_form(&daemon, path, form);
    daemon.push([death("billing")]).await;
    for (request, status, fault) in [
        (get("/queue"), 400, "the parameter &quot;queue&quot; is missing"),
        (get("/queue?queue=%3Cb%3E"), 404, "no queue named “&lt;b&gt;”"),
        (get("/queue?queue=a&range=2h"), 400, "cannot be &quot;2h&quot;: choose one of 15m, 1h, 6h, 24h, 7d, 30d"),
        (get("/queue?queue=billing&job_type=chrage"), 404, "no dead letter of the job type “chrage”"),
        (get("/?page=two"), 400, "takes a whole number"),
        (get("/cause?id=absent"), 404, "no cause absent"),
        (get("/queues"), 404, "no page at <code>/queues</code>"),
        (get("/queue/billing/charge"), 404, "href=\"../.././style.css"),
        (get("/resolve"), 405, "cannot be opened directly"),
        (post("/replays?queue=a", "newer_than=30M"), 400, "minutes or months"),
        (post("/throttles?source=push&queue=a", "percent=250&duration=1h"), 400, "from 0 to 100"),
        (post("/silences?queue=a", "duration=soon"), 422, "not a length of time"),
        (post("/silences", "duration=1h"), 400, "say what to silence"),
        (post("/replays?queue=a", "newer_than=2"), 400, "give a unit"),
        (post("/replays?queue=a", "limit=-1"), 400, "whole number"),
        (post("/sign-in", &"a".repeat(65 << 10)), 413, "limit"),
    ] {
        let reply = request.send().await.unwrap();
        assert_eq!(reply.status(), status, "{fault}");
        let page = reply.text().await.unwrap();
        assert!(page.starts_with("<!DOCTYPE html>") && page.contains(fault), "{page}");
    }
}

#[tokio::test]
async fn a_thousand_queues_make_a_light_page_with_the_neediest_first() {
    let daemon = Daemon::start(&[], "[detect.rules.vital]\nqueue = \"queue-0999\"\ncritical = true\n").await;
    daemon.push((0..1000).chain([500]).map(|number| death(&format!("queue-{number:04}")))).await;
    let listed = async |query: &str| {
        let page = daemon.text(&format!("/?{query}")).await;
        assert!(page.len() < 80_000, "{} bytes", page.len());
        let rows = page.split("<tr data-key=\"./queue?source=push&amp;queue=queue-").skip(1);
        rows.map(|row| row[..4].parse().unwrap()).collect::<Vec<u32>>()
    };
    let first = listed("").await;
    assert_eq!((first.len(), &first[..3]), (50, &[999, 500, 0][..]));
    assert_eq!(listed("page=99").await.last(), Some(&998));
    assert_eq!(listed("find=QUEUE-007").await, (70..80).collect::<Vec<_>>());
}

#[tokio::test]
async fn each_range_counts_exactly_its_own_dead_letters() {
    let daemon = Daemon::start(&[], "").await;
    let ages = [1, 30, 180, 720, 4320, 21_600].map(Span::from_mins);
    let both =
        |age| [died(age, "charge", "TypeError: price is undefined"), died(age, "refund", "connect ECONNREFUSED")];
    daemon.push(ages.into_iter().flat_map(both)).await;
    let causes = daemon.get("/v1/causes?job_type=refund").await;
    let cause = causes["causes"][0]["cause"].as_str().unwrap();
    for (each, range) in (1..).zip(["15m", "1h", "6h", "24h", "7d", "30d"]) {
        for (path, count) in [
            ("queue?queue=billing".into(), 2 * each),
            ("queue?queue=billing&job_type=charge".into(), each),
            (format!("cause?id={cause}"), each),
        ] {
            let page = daemon.text(&format!("/{path}&range={range}")).await;
            assert!(page.contains(&format!("role=\"img\" aria-label=\"{count} dead letter")), "{path} over {range}");
        }
    }
}

#[tokio::test]
async fn a_quiet_queue_opens_on_a_range_that_shows_its_last_dead_letter() {
    let daemon = Daemon::start(&[], "").await;
    daemon.push([died(Span::from_days(2), "charge", "TypeError: price is undefined")]).await;
    assert!(daemon.text("/queue?queue=billing").await.contains("1 dead letter in the last 7d"));
}

#[tokio::test]
async fn an_unknown_route_of_the_api_is_an_error_in_json() {
    let daemon = Daemon::start(&[], "").await;
    let reply = client().get(format!("{}/v1/queues", daemon.url)).send().await.unwrap();
    assert_eq!(reply.status(), 404);
    assert!(reply.json::<Value>().await.unwrap()["error"].as_str().unwrap().contains("no route /v1/queues"));
}

#[tokio::test]
async fn every_firing_alert_is_listed_on_the_pages_of_alerts() {
    let daemon = Daemon::start(&[], ALL_CRITICAL).await;
    daemon.push((0..60).map(|number| death(&format!("queue-{number}")))).await;
    wait_for_alerts(&daemon, 60).await;
    assert!(daemon.text("/").await.contains("And 52 more.</span><a href=\"./alerts\">"));
    let listed = daemon.text("/alerts").await + &daemon.text("/alerts?page=2").await;
    for number in 0..60 {
        assert_eq!(listed.matches(&format!("charge in queue-{number}</a>")).count(), 1, "queue-{number}");
    }
}

#[tokio::test]
async fn an_alerts_stack_trace_is_from_its_own_queue() {
    let daemon = Daemon::start(&[], "[detect.rules.vital]\nqueue = \"billing\"\ncritical = true\n").await;
    // The same cause is busy in other queues, both before and after.
    let elsewhere = |name: &'static str| (0..8).map(move |number| death(&format!("{name}-{number}")));
    daemon.push(elsewhere("before").chain([death("billing")]).chain(elsewhere("after"))).await;
    wait_for_alerts(&daemon, 1).await;
    let page = daemon.text(&stack_trace_link(&daemon.text("/queue?queue=billing").await)).await;
    assert_eq!(page.matches("<dt>queue</dt>").count(), 1);
    assert!(page.contains("<dt>queue</dt><dd>billing</dd>"));
}

#[tokio::test]
async fn silences_name_their_cause_and_who_acted_is_on_record() {
    let mut daemon = Daemon::start(&[], "").await;
    daemon.push([death("billing")]).await;
    let cause = busiest_cause(&daemon).await;
    let added =
        daemon.cli(&["silence", "add", "--cause", &cause, "--reason", "a\u{202e}b", "--json"]).await.ok().json();
    let page = daemon.text("/silences").await;
    assert!(page.contains("price is undefined</a>") && !page.contains('\u{202e}'), "{page}");
    assert!(daemon.cli(&["silence"]).await.ok().stdout.contains("price is undefined"));

    for path in [format!("/unsilence?id={}", added["id"].as_str().unwrap()), format!("/resolve?id={cause}")] {
        let reply = post_form(&daemon, &path, "").header("dlqd-user", "ann").send().await.unwrap();
        assert_eq!(reply.status(), 303);
    }
    daemon.restart().await;
    assert!(between(&daemon.text("/silences").await, "Ended early", "</ul>").contains("by <bdi>ann (loopback)"));
    assert!(between(&daemon.text(&format!("/cause?id={cause}")).await, "Marked as", "</b>").contains("ann (loopback)"));
    assert!(daemon.cli(&["silence"]).await.ok().stdout.contains("ann (loopback)"));
    assert!(daemon.cli(&["causes", &cause]).await.ok().stdout.contains("by ann (loopback)"));
}
