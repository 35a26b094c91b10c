//! The cases that every library on the polled driver must pass. They need neither job types nor errors, which some of
//! those libraries do not store.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::{BrokerFixture, jobs, wait_for_depth, watch};
use crate::support::eventually;

const BUG: &str = "invoice {n} has no currency";

pub async fn counts_equal_the_truth_through_twenty_crashes<R: BrokerFixture>() {
    let fixture = R::new().await;
    fixture.fail(&jobs("old", 0..10, BUG)).await;
    let mut daemon = watch(&fixture, &[], "", "", 10).await;
    let done = AtomicBool::new(false);
    let load = async {
        let mut sent = 0;
        while !done.load(Ordering::Relaxed) {
            fixture.fail(&jobs("charge", sent..sent + 40, BUG)).await;
            sent += 40;
        }
        sent
    };
    let crashes = async {
        let mut random = fastrand::Rng::with_seed(20);
        for _ in 0..20 {
            tokio::time::sleep(Duration::from_millis(random.u64(0..800))).await;
            daemon.restart().await;
        }
        done.store(true, Ordering::Relaxed);
    };
    let (sent, ()) = tokio::join!(load, crashes);
    wait_for_depth(&daemon, &fixture, sent + 10).await;
    daemon.wait_for_metric("dlqd_dead_letters_total", &[], sent as f64).await;
    assert_eq!(daemon.metrics().await.sum("dlqd_missed_events_total", &[]).unwrap_or(0.0), 0.0);
}

pub async fn a_replay_halts_before_the_fix_and_runs_each_job_once_after_it<R: BrokerFixture>() {
    let fixture = R::new().await;
    let daemon = watch(&fixture, &[], &fixture.replay_config(), "replay.sample = 5", 0).await;
    let broken = jobs("charge", 0..24, BUG);
    fixture.fail(&broken).await;
    wait_for_depth(&daemon, &fixture, 24).await;
    let queue = fixture.queue();

    let run = daemon.cli(&["replay", "--queue", &queue, "--yes", "--json"]).await.json();
    assert_eq!(run["state"], "halted", "{run}");
    let id = run["id"].as_str().unwrap();
    daemon.cli(&["replay", "cancel", id]).await.ok();
    let tried = eventually("every tried replay to fail", || async {
        let progress = daemon.get(&format!("/v1/replays/{id}")).await["progress"].take();
        let sent = fixture.failures().await - 24;
        if progress["sent"] == sent && progress["failed"] == sent { Ok(sent) } else { Err(progress.to_string()) }
    })
    .await;
    assert!((1..=5).contains(&tried), "{tried} were replayed before the halt");
    daemon.wait_for_metric("dlqd_dead_letters_total", &[], (24 + tried) as f64).await;
    let announced = daemon.text("/v1/export").await.matches("replay_returned").count();
    assert_eq!(announced, tried, "the detector is told which dead letters are failed replays");

    let dismissal = daemon.cli(&["replay", "--queue", &queue, "--dismiss", "--limit", "2", "--yes", "--json"]).await;
    assert_eq!(dismissal.ok().json()["progress"]["sent"], 2);
    fixture.fix().await;
    let run = daemon.cli(&["replay", "--queue", &queue, "--yes", "--json"]).await.ok().json();
    assert_eq!((&run["result"], &run["progress"]["succeeded"]), (&"succeeded".into(), &22.into()), "{run}");
    let mut succeeded = eventually("the worker to finish", || async {
        let succeeded = fixture.succeeded().await;
        if succeeded.len() >= 22 { Ok(succeeded) } else { Err(format!("{} succeeded", succeeded.len())) }
    })
    .await;
    assert_eq!(succeeded.len(), 22);
    succeeded.sort();
    succeeded.dedup();
    assert_eq!(succeeded.len(), 22, "a job ran twice");
    wait_for_depth(&daemon, &fixture, 0).await;
}
