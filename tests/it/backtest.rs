//! `dlqd backtest`, on files as people save them.

use serde_json::{Value, json};

use crate::support::{Output, dlqd};

const START: i64 = 1_798_869_600;

/// A failure every ten minutes for a day, then a bad deploy and its rollback.
fn history() -> Vec<Value> {
    let death = |at: i64, error: &str| json!({ "type": "dead_letter", "at": START + at, "queue": "결제", "job_type": "charge", "error": error });
    let deploy = |at: i64, version: &str| json!({ "type": "deploy", "at": START + at, "service": "billing", "version": version });
    let mut events = vec![deploy(0, "v1"), deploy(80_000, "v2"), deploy(80_300, "v1")];
    events.extend((0..144).map(|step| death(step * 600 + 1, "card declined")));
    events.extend((80_030..80_300).map(|at| death(at, &format!("order {at} has no currency"))));
    events.sort_by_key(|event| event["at"].as_i64());
    events
}

fn lines(events: &[Value]) -> String {
    events.iter().map(|event| format!("{event}\n")).collect()
}

async fn backtest(content: impl AsRef<[u8]>, options: &[&str]) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    dlqd(&[&["backtest", file.path().to_str().unwrap()], options].concat()).await
}

#[tokio::test]
async fn a_bad_deploy_and_its_rollback_are_named() {
    let alerts = backtest(lines(&history()), &["--json"]).await.ok().json_lines();
    let gist = |alert: &Value| json!([alert["state"], alert["rule"], alert["version"], alert["cause_title"]]);
    let expected = ["firing", "resolved"].map(|state| json!([state, "regression", "v2", "order … has no currency"]));
    assert_eq!(alerts.iter().map(gist).collect::<Vec<_>>(), expected);
    let table = backtest(lines(&history()), &[]).await.ok().stdout;
    assert!(table.contains("rollback of billing to v1") && table.contains("1 fired and 1 resolved"), "{table}");
}

#[tokio::test]
async fn the_way_a_file_was_saved_changes_nothing() {
    let clean = lines(&history());
    let respelt = |spell: fn(i64) -> Value| {
        let mut events = history();
        events.iter_mut().for_each(|event| event["at"] = spell(event["at"].as_i64().unwrap()));
        lines(&events)
    };
    fn in_seoul(at: i64) -> Value {
        let local = chrono::DateTime::from_timestamp(at + 9 * 3600, 0).unwrap().naive_utc();
        json!(format!("{local}+09:00"))
    }
    let mut unordered = history();
    unordered.chunks_mut(7).for_each(<[Value]>::reverse);
    let expected = backtest(&clean, &["--json"]).await.ok().stdout;
    for content in [
        format!("\u{feff}{}", clean.replace('\n', "\r\n\r\n")),
        clean.trim_end().into(),
        respelt(|at| json!(at * 1000)),
        respelt(|at| json!(at.to_string())),
        respelt(in_seoul),
        lines(&unordered),
    ] {
        assert_eq!(backtest(&content, &["--json"]).await.ok().stdout, expected, "{}", &content[..80]);
    }
}

#[tokio::test]
async fn a_bad_record_is_named_with_its_line() {
    let good = lines(&history()[..2]);
    let cases: [(&[u8], &str); 4] = [
        (br#"{"type":"dead_letter","queue":"q"}"#, "`at` is missing"),
        (br#"{"type":"dead_letter","queue":"q","at":"2027-01-02 06:00:00"}"#, "has no zone"),
        (b"{\"type\":\"dead_letter\",\"queue\":\"caf\xe9\",\"at\":1}", "UTF-8"),
        (b"type,queue,at", "not a JSON object"),
    ];
    for (line, cause) in cases {
        let output = backtest([good.as_bytes(), line].concat(), &[]).await;
        assert!(output.code == 2 && output.stderr.contains("line 3") && output.stderr.contains(cause), "{output:?}");
    }
}
