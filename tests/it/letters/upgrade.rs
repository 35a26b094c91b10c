//! A ledger of format 1 gives its dead letters rows, even if dlqd is killed halfway.

use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rusqlite::Connection;

use super::{rows, texts};
use crate::support::{BINARY, Daemon, PATIENCE, Process, repository};

/// The fixture's journal is doubled this often, which makes it about 13 MB: several transactions of the migration.
const DOUBLINGS: u32 = 10;

#[tokio::test]
async fn old_dead_letters_get_one_row_each_although_the_upgrade_is_killed() {
    let mut daemon = Daemon::start(&[], "").await;
    daemon.stop().await;
    fs::remove_dir_all(daemon.path("data")).unwrap();
    fs::create_dir(daemon.path("data")).unwrap();
    let fixture = repository().join("tests/fixtures/ledgers/1-kafka-rabbitmq");
    let ledger = Connection::open(daemon.path("data/ledger.sqlite")).unwrap();
    ledger.execute_batch(&fs::read_to_string(fixture.join("ledger.sql")).unwrap()).unwrap();
    for _ in 0..DOUBLINGS {
        let copy = "INSERT INTO journal (seen_at, source, identities, events) SELECT seen_at, source, X'', events FROM journal";
        ledger.execute(copy, []).unwrap();
    }
    ledger
        .execute_batch("UPDATE checkpoint SET seq = (SELECT max(seq) FROM journal); PRAGMA journal_mode = WAL")
        .unwrap();

    let mut command = Command::new(BINARY);
    command.args(["run", "--listen", "127.0.0.1:0", "--data-dir"]).arg(daemon.path("data")).stderr(Stdio::null());
    let process = Process::spawn(&mut command);
    let progress = || {
        let sql = "SELECT next_number, migrated_seq < last_old_seq FROM letter_progress";
        ledger.query_row(sql, [], |row| <(i64, bool)>::try_from(row)).unwrap_or((0, true))
    };
    let began = Instant::now();
    while progress().0 == 0 {
        assert!(began.elapsed() < PATIENCE, "the upgrade did not begin");
        std::thread::sleep(Duration::from_millis(2));
    }
    drop(process);
    assert!(progress().1, "the upgrade was over before the kill");

    daemon.restart().await;
    let log = daemon.log();
    assert!(log.contains("% done") && !log.contains(": 0% done") && log.contains("the ledger is upgraded"), "{log}");
    let answers = fs::read_to_string(fixture.join("answers.json")).unwrap();
    let answers: serde_json::Value = serde_json::from_str(&answers).unwrap();
    let events = answers["/v1/export"].as_array().unwrap().iter();
    let deaths: Vec<_> =
        events.filter(|event| event["type"] == "dead_letter" && event["error"] != "").cloned().collect();
    assert_eq!(daemon.get("/v1/letters").await["total"], deaths.len() << DOUBLINGS);

    let mut oldest = rows(&daemon, &format!("before=dl_{}", deaths.len())).await;
    oldest.reverse();
    assert_eq!(texts(&oldest, "error"), texts(&deaths, "error"));
    assert_eq!(texts(&oldest, "died_at"), texts(&deaths, "at"));
    assert!(oldest.iter().all(|row| row["status"] == "unknown"));
    let by_id = daemon.get("/v1/letters/breakdown?id=0@0").await;
    let with_id = deaths.iter().filter(|death| death["id"] == "0@0").count();
    assert!(with_id > 0 && by_id["total"] == with_id << DOUBLINGS, "{by_id}");
}
