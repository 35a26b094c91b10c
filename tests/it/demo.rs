//! `dlqd demo` plays its story to the end.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use crate::support::{BINARY, Process, dlqd, free_port};

#[tokio::test]
async fn the_demo_plays_a_bad_deploy_to_its_recovery_and_can_be_replayed() {
    let address = format!("127.0.0.1:{}", free_port());
    let folder = tempfile::TempDir::new().unwrap();
    let mut command = Command::new("timeout");
    command.args(["200", BINARY, "demo", "--listen", &address]).env("TMPDIR", folder.path()).stdout(Stdio::piped());
    let mut demo = Process::spawn(&mut command);
    let mut lines = BufReader::new(demo.child.stdout.take().unwrap()).lines().map(Result::unwrap);
    let story = lines.by_ref().take_while(|line| !line.contains("Recovered")).collect::<Vec<_>>().join("\n");
    let beats = [&address, "2.4.0 goes out", "Regression: invoice.charge", "THROTTLE", "rolled back", "RESOLVED"]
        .map(|beat| story.find(beat));
    assert!(
        beats[0].is_some()
            && beats[..3].is_sorted()
            && beats[2] < beats[4]
            && beats[3..].is_sorted()
            && beats[3].is_some(),
        "{story}"
    );

    let causes = dlqd(&["causes", "--json", "--server", &address]).await.ok().json();
    let bug = causes["causes"].as_array().unwrap().iter().find(|cause| cause["first_version"] == "2.4.0").unwrap();
    let run = dlqd(&["replay", "--cause", bug["cause"].as_str().unwrap(), "--yes", "--json", "--server", &address])
        .await
        .ok()
        .json();
    assert_eq!((&run["state"], &run["progress"]["succeeded"]), (&"completed".into(), &bug["dead_letters"]));

    demo.signal("TERM");
    demo.exit().await;
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0, "the demo leaves nothing behind");
}
