//! `dlqd classify`, as a user runs it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::{Output, dlqd, repository};

fn fixture() -> String {
    repository().join("tests/fixtures/causes/errors.ndjson").display().to_string()
}

async fn classify(events: &str, config: &str, options: &[&str]) -> Output {
    let folder = tempfile::tempdir().unwrap();
    let [events, config] = [("events.ndjson", events), ("dlqd.toml", config)].map(|(name, text)| {
        std::fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name).display().to_string()
    });
    dlqd(&[&["classify", &events, "--config", &config], options].concat()).await
}

#[tokio::test]
async fn groups_real_errors_as_they_are_labelled_and_leaks_nothing() {
    let results = dlqd(&["classify", &fixture(), "--json"]).await.ok().json_lines();
    let records = std::fs::read_to_string(fixture()).unwrap();
    assert_eq!(results.len(), records.lines().count());
    let (mut groups, mut labels) = (BTreeMap::<_, BTreeSet<_>>::new(), BTreeMap::<_, BTreeSet<_>>::new());
    let mut undecided = BTreeSet::new();
    for (line, result) in records.lines().zip(&results) {
        let record: Value = serde_json::from_str(line).unwrap();
        let label = record["label"].as_str().unwrap().to_owned();
        let group = result["cause"].to_string();
        assert_eq!(result["id"], record["id"]);
        for secret in record["secrets"].as_array().unwrap() {
            assert!(!result.to_string().contains(secret.as_str().unwrap()), "{secret} is in {result}");
        }
        if result["nature"] != record["nature"] && record["nature"] != "unknown" {
            assert_eq!(result["nature"], "unknown", "{result}");
            undecided.insert(label.clone());
        }
        groups.entry(label.clone()).or_default().insert(group.clone());
        labels.entry(group).or_default().insert(label);
    }
    let split: Vec<_> = groups.iter().filter(|(_, groups)| groups.len() > 1).map(|(label, _)| label).collect();
    assert!(split.is_empty(), "{split:?}");
    assert_eq!(labels.values().find(|labels| labels.len() > 1), None);
    assert!(undecided.len() <= 2, "{undecided:?}");
}

#[tokio::test]
async fn reads_a_file_as_people_save_it_and_passes_over_other_events() {
    let events = concat!(
        "\u{feff}{\"type\":\"deploy\",\"service\":\"api\",\"version\":\"1\"}\r\n\r\n",
        r#"{"type":"dead_letter","id":"to:jane@example.com","error":"no mailbox 17","stack":"Error: token=abc\n    at send (/a.js:1:2)"}"#,
        "\r\n{\"type\":\"dead_letter\",\"id\":7}",
    );
    let mut results = classify(events, "", &["--json"]).await.ok().json_lines();
    assert!(results.iter_mut().all(|result| result.as_object_mut().unwrap().remove("cause").is_some()));
    let stack = "Error: token=<secret>\n    at send (/a.js:1:2)";
    let expected = [
        json!({"id": "to:<email>", "cause_title": "no mailbox … in send", "nature": "persistent", "nature_basis": "wording", "error": "no mailbox 17", "stack": stack}),
        json!({"id": "7", "cause_title": "No error recorded", "nature": "unknown", "nature_basis": null, "error": "", "stack": null}),
    ];
    assert_eq!(results, expected);
}

#[tokio::test]
async fn the_table_lists_records_and_then_causes_by_the_users_rules() {
    let events =
        [r"slow 1\n\u009b31m", "slow 2"].map(|error| format!(r#"{{"type":"dead_letter","id":"a","error":"{error}"}}"#));
    let config = "[[causes.rules]]\nmessage = '^slow'\ntitle = 'Slow partner'\nnature = 'transient'";
    let table = classify(&events.join("\n"), config, &[]).await.ok().stdout;
    let id = &table.lines().nth(1).unwrap()[10..22];
    let expected = "ID        CAUSE         NATURE      ERROR\na         #  transient   slow 1 \u{fffd}31m\na         #  transient   slow 2\n\n\
                    COUNT  CAUSE         NATURE     TITLE\n2      #  transient  Slow partner\n";
    assert_eq!(table, expected.replace('#', id));
}

#[tokio::test]
async fn a_bad_line_is_named_after_the_good_ones_are_printed() {
    let output = classify("{\"type\":\"dead_letter\"}\n{\"type\":\"dead_letter\",\n", "", &["--json"]).await;
    assert_ne!(output.code, 0);
    assert_eq!(output.json_lines().len(), 1);
    assert!(output.stderr.contains("events.ndjson line 2"), "{}", output.stderr);
}

#[test]
fn a_closed_pipe_is_no_error() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_dlqd"));
    let mut child =
        command.args(["classify", &fixture(), "--json"]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), String::from_utf8_lossy(&output.stderr).as_ref()), (Some(0), ""));
}
