//! The Prometheus rules pass `promtool`, and agree with the runbook.

use std::fs;
use std::process::Command;

use clap::ValueEnum;
use dlqd::testing::Rule;

use super::{captures, files, read, succeed};

fn text_of(folder: &str) -> String {
    files(folder, "yml").iter().map(|file| fs::read_to_string(file).unwrap()).collect()
}

pub fn recorded_names() -> Vec<String> {
    captures(r"- record: (\S+)", &text_of("rules"))
}

#[test]
#[ignore = "needs promtool"]
fn the_rules_pass_their_cases() {
    succeed(Command::new("promtool").args(["check", "rules", "--lint-fatal"]).args(files("rules", "yml")));
    succeed(Command::new("promtool").args(["test", "rules"]).args(files("rules/tests", "yml")));
}

#[test]
fn every_alert_has_a_case_that_fires_and_a_runbook_entry() {
    let cases = text_of("rules/tests");
    let mut headings = captures(r"(?m)^### (.+)$", &read("docs/runbook.md"));
    let alerts = captures(r"- alert: (\w+)", &text_of("rules"));
    for alert in &alerts {
        // Only a case in which the alert fires states its annotations.
        assert!(cases.contains(&format!("runbook: docs/runbook.md#{}\n", alert.to_lowercase())), "{alert}");
    }
    let own = Rule::value_variants().iter().map(|rule| rule.as_str().to_owned());
    let mut expected: Vec<String> = own.chain(alerts).collect();
    expected.sort();
    headings.sort();
    assert_eq!(headings, expected);
}

#[test]
fn the_docs_list_every_recording_rule() {
    let mut documented = captures(r"(?m)^\| `(\w+:\w+:\w+)`", &read("docs/metrics.md"));
    let mut recorded = recorded_names();
    documented.sort();
    recorded.sort();
    assert_eq!(documented, recorded);
}
