//! `dlqd demo` plays its story to the end, while a visitor in a browser replays the bad deploy's dead letters.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::json;

use crate::support::{BINARY, Process, dlqd, eventually, free_port, http};
use crate::web::play;

/// The steps of the story, in their order.
const STEPS: [&str; 10] = [
    "2.4.0 goes out",
    "PAGE      Regression: invoice.charge",
    "rolled back",
    "RESOLVED  Regression: invoice.charge",
    "storefront 5.1.0 goes out",
    "PAGE      Spike",
    "JOINS     Spike",
    "The database is back",
    "POLICY    Recovered",
    "--by customer",
];

#[tokio::test]
#[ignore = "needs Chromium"]
async fn the_demo_plays_a_bad_deploy_that_a_visitor_replays_and_an_outage_that_heals_itself() {
    let address = format!("127.0.0.1:{}", free_port());
    let url = format!("http://{address}");
    let folder = tempfile::TempDir::new().unwrap();
    let mut command = Command::new("timeout");
    command.args(["400", BINARY, "demo", "--listen", &address]).env("TMPDIR", folder.path()).stdout(Stdio::piped());
    let mut demo = Process::spawn(&mut command);
    let lines = BufReader::new(demo.child.stdout.take().unwrap()).lines().map(Result::unwrap);
    // A test that fails shows what it has printed.
    let story = lines.inspect(|line| println!("{line}")).take_while(|line| !line.contains("until Ctrl-C"));
    let story = tokio::task::spawn_blocking(move || story.collect::<Vec<_>>().join("\n"));
    eventually("the demo", || async {
        http().get(format!("{url}/readyz")).send().await.map_err(|error| error.to_string())
    })
    .await;
    play("demo", &url, json!({})).await;

    let story = story.await.unwrap();
    let mut rest = story.as_str();
    for step in STEPS {
        rest = rest.split_once(step).unwrap_or_else(|| panic!("{step:?} is missing, or out of order")).1;
    }
    assert!(story.contains("THROTTLE") && story.matches("PAGE ").count() == 2);

    let suggested = story.rsplit_once(": dlqd ").unwrap().1.split(' ').chain(["--server", &address]);
    let affected = dlqd(&suggested.collect::<Vec<_>>()).await.ok().stdout;
    assert!(affected.contains("cus-"), "{affected}");

    demo.signal("TERM");
    demo.exit().await;
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0, "the demo leaves nothing behind");
}
