//! The cases on replay and dismissal that every broker must pass.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::Value;

use super::{BrokerFixture, Job, jobs, wait_for_depth, watch};
use crate::letters::wait_for_statuses;
use crate::support::{Daemon, Output, dlqd, eventually};

const BUG: &str = "invoice {n} has no currency";

/// A daemon that has watched the dead letters arrive, and the id of the bug's cause.
async fn prepare<R: BrokerFixture>(
    fixture: &R,
    config: &str,
    bugs: usize,
    others: usize,
) -> (Daemon, String, Vec<Job>) {
    let daemon = watch(fixture, &[], &fixture.replay_config(), config, 0).await;
    let broken = jobs("charge", 0..bugs, BUG);
    let mut all = [broken.clone(), jobs("charge", bugs..bugs + others, "card {n} was declined")].concat();
    fastrand::Rng::with_seed(1).shuffle(&mut all);
    fixture.fail(&all).await;
    daemon.wait_for_metric("dlqd_dead_letters_total", &[], all.len() as f64).await;
    let causes = if R::SEES_CONTENTS {
        daemon.get("/v1/causes").await
    } else {
        dlqd(&["scan", &fixture.url(), "--inspect", "--json"]).await.ok().json()
    };
    let cause = causes["causes"]
        .as_array()
        .unwrap()
        .iter()
        .find(|cause| cause["title"].as_str().unwrap().contains("no currency"));
    let cause = cause.unwrap()["cause"].as_str().unwrap().to_owned();
    (daemon, cause, broken)
}

/// Runs `dlqd replay` for one cause. dlqd can find the queue by itself if it has seen the cause there.
async fn replay_cause<R: BrokerFixture>(daemon: &Daemon, fixture: &R, cause: &str, more: &[&str]) -> Output {
    let queue = fixture.queue();
    let place: &[&str] = if R::SEES_CONTENTS { &[] } else { &["--queue", &queue] };
    daemon.cli(&[&["replay", "--cause", cause], place, more].concat()).await
}

fn keys(jobs: &[Job]) -> BTreeSet<String> {
    jobs.iter().map(|job| job.key.clone()).collect()
}

fn id(run: &Value) -> &str {
    run["id"].as_str().unwrap()
}

/// `jobs` is the size of the replay, on a broker that is fast enough for it.
pub async fn halts_before_the_fix_and_replays_exactly_the_cause_after_it<R: BrokerFixture>(jobs: usize) {
    let fixture = R::new().await;
    let bugs = jobs.min(R::LARGE_REPLAY);
    let others = bugs * 6 / 100;
    let (daemon, cause, broken) =
        prepare(&fixture, "replay.max_rate = 2000\nreplay.max_waiting = 5000", bugs, others).await;

    let plan = replay_cause(&daemon, &fixture, &cause, &["--json"]).await.ok().json();
    assert_eq!([&plan["plan"]["count"], &plan["plan"]["unselected"]], [bugs, others], "{plan}");
    assert_eq!(
        (&plan["state"], fixture.failures().await),
        (&"planned".into(), bugs + others),
        "nothing moves before approval"
    );

    let halted = daemon.cli(&["replay", "approve", id(&plan), "--json"]).await;
    let run = halted.json();
    assert_eq!((halted.code, &run["state"]), (1, &"halted".into()), "{run}");
    assert!(run["approved_by"].as_str().unwrap().contains("loopback"));
    daemon.cli(&["replay", "cancel", id(&plan)]).await.ok();
    let tried = eventually("every tried replay to fail", || async {
        let progress = daemon.get(&format!("/v1/replays/{}", id(&plan))).await["progress"].take();
        let sent = progress["sent"].as_u64().unwrap() as usize;
        let failures = fixture.failures().await;
        if progress["failed"] == sent && failures == bugs + others + sent {
            Ok(sent)
        } else {
            Err(format!("{progress}, {failures} failures"))
        }
    })
    .await;
    assert!((1..=20).contains(&tried), "{tried} were replayed before the halt");
    daemon.wait_for_metric("dlqd_dead_letters_total", &[], (bugs + others + tried) as f64).await;

    fixture.fix().await;
    let run = replay_cause(&daemon, &fixture, &cause, &["--yes", "--json"]).await.ok().json();
    assert_eq!((&run["state"], &run["progress"]["succeeded"]), (&"completed".into(), &bugs.into()), "{run}");
    let succeeded = eventually("the worker to finish", || async {
        let succeeded = fixture.succeeded().await;
        if succeeded.len() >= bugs { Ok(succeeded) } else { Err(format!("{} succeeded", succeeded.len())) }
    })
    .await;
    assert_eq!((succeeded.len(), BTreeSet::from_iter(succeeded)), (bugs, keys(&broken)));
    wait_for_depth(&daemon, &fixture, others).await;
    for (outcome, count) in [("succeeded", bugs), ("failed", tried)] {
        daemon
            .wait_for_metric("dlqd_replays_total", &[("job_type", "charge"), ("outcome", outcome)], count as f64)
            .await;
    }
    if R::SEES_CONTENTS {
        let replays = daemon.get(&format!("/v1/causes/{cause}")).await["replays"].take();
        assert_eq!([&replays["succeeded"], &replays["failed"]], [bugs, tried], "{replays}");
    }
}

pub async fn loses_nothing_to_crashes<R: BrokerFixture>(crashes: usize, duplicates_per_crash: usize) {
    let fixture = R::new().await;
    let count = (crashes * 170).min(R::LARGE_REPLAY.max(500));
    let (mut daemon, cause, broken) =
        prepare(&fixture, "replay.sample = 100\nreplay.max_rate = 800", count, count * 6 / 100).await;
    fixture.fix().await;
    let run = replay_cause(&daemon, &fixture, &cause, &["--yes", "--detach", "--json"]).await.ok().json();
    let path = format!("/v1/replays/{}", id(&run));

    // Where success is inferred, a crash leaves outcomes unknown, and it takes a person to go on.
    let progress = async |daemon: &Daemon| {
        let run = daemon.get(&path).await;
        if run["state"] == "halted" {
            assert!(run["reason"].as_str().unwrap().contains("unknown") && run["plan"]["inferred"] == true, "{run}");
            daemon.cli(&["replay", "resume", id(&run), "--detach"]).await.ok();
        }
        run
    };
    let mut random = fastrand::Rng::with_seed(9);
    let mut sent = 0;
    for _ in 0..crashes {
        sent = eventually("the run to go on", || async {
            let run = progress(&daemon).await;
            let now = run["progress"]["sent"].as_u64().unwrap() as usize;
            if now > sent || now == count { Ok(now) } else { Err(run.to_string()) }
        })
        .await;
        tokio::time::sleep(Duration::from_millis(random.u64(0..400))).await;
        daemon.restart().await;
    }
    let succeeded = eventually("every job to succeed", || async {
        let run = progress(&daemon).await;
        let succeeded = fixture.succeeded().await;
        let is_done = run["state"] == "completed" && BTreeSet::from_iter(succeeded.clone()) == keys(&broken);
        if is_done { Ok(succeeded.len()) } else { Err(format!("{} succeeded: {run}", succeeded.len())) }
    })
    .await;
    assert!(succeeded - count <= crashes * duplicates_per_crash, "{} ran twice", succeeded - count);
    wait_for_depth(&daemon, &fixture, count * 6 / 100).await;
}

pub async fn dismisses_only_what_was_selected<R: BrokerFixture>() {
    let fixture = R::new().await;
    let (daemon, cause, _) = prepare(&fixture, "", 30, 4).await;
    let run = replay_cause(&daemon, &fixture, &cause, &["--dismiss", "--yes", "--json"]).await.ok().json();
    assert_eq!((&run["state"], &run["progress"]["sent"]), (&"completed".into(), &30.into()), "{run}");
    wait_for_depth(&daemon, &fixture, 4).await;
    let rows: &[_] = if R::SEES_CONTENTS { &[("dead", 4), ("dismissed", 30)] } else { &[] };
    wait_for_statuses(&daemon, rows).await;
    let rest = daemon.cli(&["replay", "--queue", &fixture.queue(), "--json"]).await.ok().json();
    assert_eq!((&rest["plan"]["count"], fixture.failures().await), (&4.into(), 34), "{rest}");
}

pub async fn a_failed_replay_says_so_and_parked_ones_can_be_replayed_on_purpose<R: BrokerFixture>() {
    let fixture = R::new().await;
    let (daemon, cause, broken) = prepare(&fixture, "replay.max_replays = 1", 5, 0).await;
    let failed = replay_cause(&daemon, &fixture, &cause, &["--yes", "--json"]).await;
    let run = failed.json();
    assert_eq!((failed.code, &run["result"], &run["progress"]["failed"]), (1, &"failed".into(), &5.into()), "{run}");
    let page = daemon.text(&format!("/replay?id={}", id(&run))).await;
    assert!(page.contains("badge critical") && page.contains("Fix the cause first") && !page.contains("badge good"));
    daemon.wait_for_metric("dlqd_dead_letters_total", &[], 10.0).await;

    fixture.fix().await;
    let parked = replay_cause(&daemon, &fixture, &cause, &["--yes"]).await;
    assert!(parked.code == 2 && parked.stdout.contains("--include-parked"), "{parked:?}");
    let run = replay_cause(&daemon, &fixture, &cause, &["--include-parked", "--yes", "--json"]).await.ok().json();
    assert_eq!(run["result"], "succeeded", "{run}");
    assert_eq!(BTreeSet::from_iter(fixture.succeeded().await), keys(&broken));

    let too_vague = daemon.cli(&["replay", "--since", "10m"]).await;
    assert!(too_vague.code == 2 && too_vague.stderr.contains("name a queue"), "{too_vague:?}");
}
