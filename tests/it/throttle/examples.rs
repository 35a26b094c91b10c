//! The manual's Python and Java, exactly as printed, against the daemon.

use std::cell::{Cell, RefCell};
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use super::throttle;
use crate::support::{Daemon, Process, eventually, repository};

/// A folder with the example in it, under `name`.
fn extract(language: &str, name: &str) -> TempDir {
    let manual = fs::read_to_string(repository().join("docs/backpressure.md")).unwrap();
    let (_, rest) = manual.split_once(&format!("```{language}\n")).unwrap();
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join(name), rest.split_once("```").unwrap().0).unwrap();
    folder
}

/// `command` is one of the `ask` fixtures.
async fn obeys_reports_and_fails_open(command: &mut Command) {
    let mut daemon = Daemon::start(&[], "throttle.lease = '5s'").await;
    command.env("DLQD_SERVER", &daemon.url).env("no_proxy", "*");
    let process =
        RefCell::new(Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null())));
    let total = Cell::new(0);
    let ask = |job: &str| {
        let child = &mut process.borrow_mut().child;
        writeln!(child.stdin.as_mut().unwrap(), "{job}").unwrap();
        let line = BufReader::new(child.stdout.as_mut().unwrap()).lines().next().expect("the example ended");
        let admitted: u64 = line.unwrap().parse().unwrap();
        total.set(total.get() + admitted);
        admitted
    };
    let until = async |what, goal| {
        eventually(what, || std::future::ready((ask("jobs charge 2") == goal).then_some(()).ok_or(String::new())))
            .await;
    };

    assert_eq!(ask("jobs charge 2"), 100);
    throttle(&daemon, "set jobs --job-type charge --version 2 --admit 0").await.ok();
    until("the pause", 0).await;
    assert_eq!(["jobs charge 1", "jobs email 2", "other charge 2"].map(&ask), [100; 3]);
    eventually("every admitted job to be reported", || async {
        let history = daemon.text("/v1/export").await;
        let events = history.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let reported: u64 =
            events.filter(|it| it["type"] == "throughput").map(|it| it["count"].as_u64().unwrap()).sum();
        if reported == total.get() { Ok(()) } else { Err(format!("{reported} of {total:?}")) }
    })
    .await;
    daemon.kill();
    until("the lease to run out", 100).await;
}

#[tokio::test]
#[ignore = "needs Python"]
async fn python() {
    let folder = extract("python", "throttles.py");
    let ask = repository().join("tests/fixtures/throttle/ask.py");
    obeys_reports_and_fails_open(Command::new("python3").arg(ask).env("PYTHONPATH", folder.path())).await;
}

#[tokio::test]
#[ignore = "needs Java and Jackson"]
async fn java() {
    let folder = extract("java", "Throttles.java");
    let classes = ["core", "databind", "annotations"].map(|jar| format!("/usr/share/java/jackson-{jar}.jar")).join(":");
    let mut compile = Command::new("javac");
    compile
        .args(["-cp", &classes, "-d", ".", "Throttles.java"])
        .arg(repository().join("tests/fixtures/throttle/Ask.java"));
    assert!(compile.current_dir(&folder).status().unwrap().success());
    obeys_reports_and_fails_open(
        Command::new("java").args(["-cp", &format!("{classes}:."), "Ask"]).current_dir(&folder),
    )
    .await;
}
