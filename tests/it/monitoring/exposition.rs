//! The output of `/metrics` is valid, and agrees with the manual.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::process::Command;

use serde_json::json;

use super::{Demo, captures, read, succeed};
use crate::support::{Daemon, eventually};

/// Each metric's type and label names.
type Catalogue = BTreeMap<String, (String, BTreeSet<String>)>;

fn documented() -> Catalogue {
    let page = read("docs/metrics.md");
    let entry = |row: &str| {
        let cells: Vec<&str> = row.split('|').map(str::trim).collect();
        (cells[1].trim_matches('`').into(), (cells[2].into(), captures(r"`(\w+)`", cells[3]).into_iter().collect()))
    };
    page.lines().filter(|line| line.starts_with("| `dlqd_")).map(entry).collect()
}

fn exported(scrape: &str) -> Catalogue {
    let entry = |family: &str| {
        let (name, kind) = family.lines().next().unwrap().split_once(' ').unwrap();
        let labels = captures(r#"[{,](\w+)="(?:[^"\\]|\\.)*""#, family).into_iter().filter(|label| label != "le");
        (name.into(), (kind.into(), labels.collect()))
    };
    scrape.split("# TYPE ").skip(1).map(entry).collect()
}

/// A daemon whose every label holds what the text format must escape.
async fn daemon_with_odd_names() -> Daemon {
    let daemon = Daemon::start(&[], "metrics.cause_titles = true\ndetect.rules.all.critical = true").await;
    let odd = "a\"b\\c {주문}, x=\"y\"";
    let death = |queue, job_type| json!({"type": "dead_letter", "queue": queue, "job_type": job_type, "error": odd});
    let deploy = json!({"type": "deploy", "service": odd, "version": odd});
    daemon.push([deploy, death(odd, odd), death("ab", "c"), death("a", "bc")]).await;
    daemon
}

#[tokio::test]
async fn the_docs_list_every_series_with_its_type_and_labels() {
    let demo = Demo::start().await;
    let daemon = daemon_with_odd_names().await;
    let documented = documented();
    eventually("the scrapes to agree with docs/metrics.md", || async {
        let mut exported_by_both = exported(&demo.0.text("/metrics").await);
        for (name, (kind, labels)) in exported(&daemon.metrics().await.0) {
            exported_by_both.entry(name).or_insert((kind, BTreeSet::new())).1.extend(labels);
        }
        let differences: BTreeSet<_> = (documented.keys().chain(exported_by_both.keys()))
            .map(|name| (name, documented.get(name), exported_by_both.get(name)))
            .filter(|(_, documented, exported)| documented != exported)
            .collect();
        if differences.is_empty() { Ok(()) } else { Err(format!("documented, then exported: {differences:?}")) }
    })
    .await;
}

#[tokio::test]
async fn labels_that_join_to_the_same_text_stay_apart() {
    let daemon = daemon_with_odd_names().await;
    for (queue, job_type) in [("ab", "c"), ("a", "bc")] {
        daemon.wait_for_metric("dlqd_dead_letters_total", &[("queue", queue), ("job_type", job_type)], 1.0).await;
    }
}

#[tokio::test]
async fn a_firing_alert_names_its_queue_and_other_rules_stay_at_zero() {
    let daemon = daemon_with_odd_names().await;
    daemon.wait_for_metric("dlqd_alerts_firing", &[("rule", "critical")], 3.0).await;
    let metrics = daemon.metrics().await;
    assert_eq!(metrics.sum("dlqd_alerts_firing", &[("source", "push"), ("queue", "ab")]), Some(1.0));
    assert_eq!(metrics.sum("dlqd_alerts_firing", &[("rule", "depth")]), Some(0.0));
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn promtool_accepts_the_exposition() {
    let demo = Demo::start().await;
    let daemon = daemon_with_odd_names().await;
    for scrape in [demo.0.text("/metrics").await, daemon.metrics().await.0] {
        fs::write(daemon.path("scrape"), scrape).unwrap();
        succeed(Command::new("promtool").args(["check", "metrics"]).stdin(File::open(daemon.path("scrape")).unwrap()));
    }
}
