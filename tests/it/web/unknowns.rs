//! Tests that no page or command shows what dlqd cannot know as zero, as green, or as an all-clear.

use serde_json::json;

use super::{ALL_CRITICAL, between, busiest_cause, death, stack_trace_link, wait_for_alerts};
use crate::bullmq::BullFixture;
use crate::contract::{BrokerFixture, Job};
use crate::support::{Daemon, eventually, free_port};

/// The value of the large figure that has this label on a page.
fn figure<'a>(page: &'a str, label: &str) -> &'a str {
    between(page, &format!("<dt>{label}</dt><dd class=\"value\">"), "</dd>")
}

#[track_caller]
fn assert_unknown(page: &str, label: &str) {
    let value = figure(page, label);
    assert!(value.ends_with(">unknown</span>"), "{label}: {value}");
}

#[tokio::test]
async fn what_cannot_be_seen_is_unknown_and_not_zero() {
    let daemon = Daemon::start(&[&format!("redis://127.0.0.1:{}", free_port())], "").await;
    daemon.push([death("billing")]).await;
    let overview = daemon.text("/").await;
    assert!(overview.contains("<b>dlqd cannot see ") && !overview.contains("All quiet"));
    assert!(figure(&overview, "Died in the last hour").contains("≥1"));
    // The hour before dlqd started is marked in the queue's row too.
    assert!(between(&overview, "<svg class=\"spark", "</svg>").contains("<rect class=\"unobserved\""));
    let page = daemon.text("/queue?queue=billing").await;
    for label in ["Depth", "Oldest", "First failure to DLQ", "Enqueue to DLQ", "Expired"] {
        assert_unknown(&page, label);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Redis and BullMQ"]
async fn every_page_and_command_says_so_while_a_source_is_down() {
    let fixture = BullFixture::new().await;
    let job = |n| Job { key: format!("job-{n}"), job_type: "charge".into(), error: "price is undefined".into() };
    fixture.fail(&(0..6).map(job).collect::<Vec<_>>()).await;
    // The source is never down for long enough to alert, so that only the figures can tell.
    let config = |url: &str| format!("sources.main.url = '{url}'\ndetect.source_grace = '1d'\n");
    let mut daemon = Daemon::start(&[], &config(&fixture.url())).await;
    let cause = eventually("the cause", || async {
        let causes = daemon.get("/v1/causes").await;
        if causes["causes"][0]["last_hour"] == 6 { Ok(busiest_cause(&daemon).await) } else { Err(causes.to_string()) }
    })
    .await;
    daemon.write_config(&config(&format!("redis://127.0.0.1:{}", free_port())));
    daemon.restart().await;

    let queue_path = format!("/queue?queue={}", fixture.queue());
    let cause_path = format!("/cause?id={cause}");
    for path in ["/", "/causes", &cause_path, &queue_path, &format!("{queue_path}&job_type=charge")] {
        let page = daemon.text(path).await;
        assert!(page.contains("<b>dlqd cannot see main") && page.contains("≥6"), "{path}: {page}");
        assert!(!page.contains("All quiet") && !page.contains("state good"), "{path}: {page}");
        assert!(path == "/causes" || page.contains("<rect class=\"unobserved\""), "{path}: {page}");
    }
    for path in ["/alerts", "/throttles"] {
        assert!(daemon.text(path).await.contains("<b>dlqd cannot see main"), "{path}");
    }
    assert_unknown(&daemon.text("/").await, "In the queues now");
    let queue_page = daemon.text(&queue_path).await;
    for label in ["Depth", "Oldest", "Expired"] {
        assert_unknown(&queue_page, label);
    }
    assert!(queue_page.contains("no current audit of this queue"));

    let status = daemon.cli(&["status"]).await.ok().stdout;
    for said in ["a source that it cannot see", "no current audit of 1 queue", "unknown", "≥6"] {
        assert!(status.contains(said), "{said}: {status}");
    }
    for command in [&["causes"][..], &["causes", &cause], &["causes", "--queue", "absent"]] {
        assert!(daemon.cli(command).await.ok().stdout.contains("dlqd cannot see main"), "{command:?}");
    }
}

#[tokio::test]
async fn an_alert_past_every_cap_on_labels_has_its_page_its_chart_and_its_sample() {
    let caps = "[metrics]\nmax_queues = 1\nmax_job_types = 1\nmax_causes = 1\n";
    let daemon = Daemon::start(&[], &format!("{caps}{ALL_CRITICAL}")).await;
    let errors = ["price is undefined", "connection refused", "disk quota exceeded"];
    let mut events = Vec::new();
    for queue in ["billing", "mail", "search"] {
        for (job_type, error) in ["charge", "refund", "export"].into_iter().zip(errors) {
            events.push(json!({"type": "dead_letter", "queue": queue, "job_type": job_type, "error": error}));
        }
    }
    daemon.push(events).await;
    for alert in wait_for_alerts(&daemon, 9).await {
        let [queue, job_type] = ["queue", "job_type"].map(|field| alert[field].as_str().unwrap());
        let incident = daemon.text(alert["link"].as_str().unwrap().strip_prefix(&daemon.url).unwrap()).await;
        assert!(incident.contains("aria-label=\"3 dead letters in the last"), "{alert}: {incident}");
        let path = format!("/queue?source=push&queue={queue}&job_type={job_type}");
        assert!(incident.contains(&path.replace('&', "&amp;")), "{alert}: {incident}");
        let page = daemon.text(&path).await;
        assert!(page.contains("aria-label=\"1 dead letter in the last"), "{alert}: {page}");
        assert!(daemon.text(&stack_trace_link(&page)).await.contains("<pre class=\"trace\">"), "{alert}");
    }
}

#[tokio::test]
async fn a_job_type_that_is_added_up_with_others_has_unknown_figures() {
    let daemon = Daemon::start(&[], "[metrics]\nmax_job_types = 1\n").await;
    // Numbers in names would be masked, so each name is spelt in letters.
    let name = |number: u32| number.to_string().bytes().map(|digit| char::from(digit + 49)).collect::<String>();
    let event = |number| json!({"type": "dead_letter", "queue": "billing", "job_type": name(number), "error": "no"});
    daemon.push((0..20_000).map(event)).await;
    let page = daemon.text(&format!("/queue?queue=billing&job_type={}", name(19_999))).await;
    assert!(page.contains("The figures of this job type are unknown"), "{page}");
    assert!(!page.contains("class=\"plot\"") && !page.contains("has seen no error here</h3>"), "{page}");
    assert!(daemon.cli(&["status"]).await.ok().stdout.contains("too many to keep apart"));
}
