use dlqd::model::{Span, Time};
use serde_json::{Value, json};

use super::{client, death};
use crate::support::{Daemon, free_port};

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
async fn what_cannot_be_seen_is_unknown_and_not_zero() {
    let daemon = Daemon::start(&[&format!("redis://127.0.0.1:{}", free_port())], "").await;
    daemon.push([death("billing")]).await;
    assert!(daemon.text("/").await.contains("<b>dlqd cannot see "));
    let page = daemon.text("/queue?queue=billing").await;
    for figure in ["Depth", "Oldest", "First failure to DLQ", "Enqueue to DLQ"] {
        let value = page.split_once(&format!("<dt>{figure}</dt>")).unwrap().1.split_once("</dd>").unwrap().0;
        assert!(value.ends_with(">unknown</span>"), "{figure}: {value}");
    }
}

#[tokio::test]
async fn a_bad_link_or_form_gets_a_page_that_names_the_fault() {
    let daemon = Daemon::start(&[], "").await;
    let get = |path| client().get(format!("{}{path}", daemon.url));
    let post = |path, form: &str| {
        let request = client().post(format!("{}{path}", daemon.url)).body(form.to_owned());
        request.header("content-type", "application/x-www-form-urlencoded")
    };
    for (request, status, fault) in [
        (get("/queue"), 400, "the parameter &quot;queue&quot; is missing"),
        (get("/queue?queue=%3Cb%3E"), 404, "no queue named “&lt;b&gt;”"),
        (get("/queue?queue=a&range=2h"), 400, "cannot be &quot;2h&quot;: choose one of 15m, 1h, 6h, 24h, 7d, 30d"),
        (get("/cause?id=absent"), 404, "no cause absent"),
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
