//! Checks that the counts stay true when things go wrong: dlqd is killed, Redis restarts, hangs or loses data, or a
//! clock is wrong.

use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

use dlqd::testing::Time;
use serde_json::Value;
use tempfile::TempDir;

use super::{NodeApp, Redis, wait_for_events, wait_for_true_counts, watch};
use crate::support::{BINARY, Daemon, Process, eventually, free_port, http};

const JOBS: &[(&str, &str)] = &[("queue", "jobs")];

/// Starts Redis, a worker on the queue `jobs`, and a daemon that has read that queue's backlog.
async fn start_all(version: &str, stream_length: u32) -> (Redis, NodeApp, Daemon) {
    let redis = Redis::start().await;
    let app = NodeApp::start(version, &redis);
    app.run(&format!(
        "await add(queue('jobs', {{ streams: {{ events: {{ maxLen: {stream_length} }} }} }}), 'fine', 1);
         work('jobs');
         await until(() => state.succeeded.length === 1);"
    ))
    .await;
    let daemon = watch(&redis, "").await;
    wait_for_events(&daemon, "backlog_read", 1).await;
    (redis, app, daemon)
}

/// Kills and restarts the daemon while jobs fail.
///
/// With a long stream, no event may be missed, so `remove_on_fail` must lose nothing. With a short stream, the daemon
/// must find the missed deaths in the failed set.
async fn kill_repeatedly(kills: usize, stream_length: u32, remove_on_fail: bool) {
    let (_redis, app, mut daemon) = start_all("bullmq5", stream_length).await;
    app.run(&format!(
        "state.producer = (async () => {{
           while (!state.stop) {{
             const goal = deaths() + 30;
             await add(queue('jobs'), 'fine', 20, {{}}, {{ removeOnComplete: true }});
             await add(queue('jobs'), 'kept', 15, {{ error: 'boom' }}, {{ attempts: 2 }});
             await add(queue('jobs'), 'other', 15, {{ error: 'bang', millis: 20 }}, {{ removeOnFail: {remove_on_fail} }});
             await until(() => deaths() >= goal);
             await sleep(40);
           }}
         }})();"
    ))
    .await;
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..kills {
        tokio::time::sleep(Duration::from_millis(random.u64(0..500))).await;
        daemon.kill();
        tokio::time::sleep(Duration::from_millis(random.u64(0..300))).await;
        daemon.restart().await;
    }
    app.run("state.stop = true; await state.producer").await;
    wait_for_true_counts(&daemon, &app, "jobs").await;
    daemon.restart().await;
    app.run("await addAndFail(queue('jobs'), 'last', 1)").await;
    wait_for_true_counts(&daemon, &app, "jobs").await;
    let missed = daemon.metrics().await.sum("dlqd_missed_events_total", JOBS).unwrap_or(0.0);
    assert_eq!(missed == 0.0, remove_on_fail, "{missed} events were missed");
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn counts_are_true_through_kill_9() {
    kill_repeatedly(6, 1_000_000, true).await;
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn counts_are_true_through_kill_9_with_a_stream_that_overflows() {
    kill_repeatedly(6, 100, false).await;
}

mod long {
    #[tokio::test]
    #[ignore = "needs Redis and BullMQ"]
    async fn counts_are_true_through_100_kills() {
        tokio::join!(super::kill_repeatedly(100, 1_000_000, true), super::kill_repeatedly(100, 100, false));
    }
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn what_a_stream_trimmed_is_counted_as_missed_and_its_deaths_are_found() {
    let (_redis, app, mut daemon) = start_all("bullmq6", 200).await;
    // Returns how many events were ever written, and how many of them the stream still holds.
    let written = async || {
        let script = "const info = await new (require('ioredis'))(connection).xinfo('STREAM', 'bull:jobs:events');
                      return ['entries-added', 'length'].map((field) => info[info.indexOf(field) + 1]);";
        serde_json::from_value::<(f64, f64)>(app.run(script).await).unwrap()
    };
    app.run("await addAndFail(queue('jobs'), 'seen', 5)").await;
    wait_for_true_counts(&daemon, &app, "jobs").await;
    daemon.stop().await;
    let (read, _) = written().await;
    // One worker's clock is an hour slow, one's was never set, and one's is a year ahead.
    app.run(
        "const now = Date.now;
         for (const skew of [-3600e3, 1000 - now(), 365 * 86400e3, 0]) {
           Date.now = () => now() + skew;
           await addAndFail(queue('jobs'), 'unseen', 100);
         }",
    )
    .await;
    let (all, left) = written().await;
    daemon.restart().await;
    wait_for_true_counts(&daemon, &app, "jobs").await;
    daemon.wait_for_metric("dlqd_missed_events_total", JOBS, all - left - read).await;
    let deaths = wait_for_events(&daemon, "dead_letter", 405).await;
    let time = |death: &Value, key: &str| death[key].as_str().unwrap().to_owned();
    assert!(deaths.iter().all(|it| time(&deaths[0], "at") <= time(it, "at") && time(it, "at") <= time(it, "seen_at")));
    let metrics = daemon.metrics().await;
    assert!(metrics.sum("dlqd_oldest_message_age_seconds", JOBS).unwrap() < 86400.0);
    assert!(metrics.sum("dlqd_time_to_dlq_seconds_sum", JOBS).unwrap() < 405.0 * 600.0);
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn reused_job_ids_count_again_after_obliterate() {
    let (_redis, app, mut daemon) = start_all("bullmq4", 10_000).await;
    let start_over = "await queue('jobs').obliterate({ force: true }); await queue('jobs').resume();";
    app.run("await addAndFail(queue('jobs'), 'first', 10)").await;
    wait_for_true_counts(&daemon, &app, "jobs").await;
    app.run(start_over).await;
    daemon.wait_for_metric("dlqd_depth", JOBS, 0.0).await;
    app.run("await addAndFail(queue('jobs'), 'second', 4)").await;
    wait_for_true_counts(&daemon, &app, "jobs").await;
    daemon.kill();
    app.run(&format!("{start_over} await addAndFail(queue('jobs'), 'third', 20)")).await;
    daemon.restart().await;
    wait_for_true_counts(&daemon, &app, "jobs").await;
    daemon.wait_for_metric("dlqd_depth", JOBS, 20.0).await;
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn redis_restarts_with_its_data_with_older_data_and_with_none() {
    let (mut redis, app, daemon) = start_all("bullmq5", 10_000).await;
    let mut restart_then_fail = async |before: &[&str], depth: f64| {
        for command in before {
            redis.call::<()>(command);
        }
        redis.kill();
        daemon.wait_for_metric("dlqd_source_up", &[], 0.0).await;
        redis.restart().await;
        app.run("await addAndFail(queue('jobs'), 'job', 10)").await;
        wait_for_true_counts(&daemon, &app, "jobs").await;
        daemon.wait_for_metric("dlqd_depth", JOBS, depth).await;
    };
    restart_then_fail(&["SAVE"], 10.0).await;
    restart_then_fail(&["SAVE"], 20.0).await;
    restart_then_fail(&[], 20.0).await;
    restart_then_fail(&["FLUSHALL", "SAVE"], 10.0).await;
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn a_redis_that_hangs_is_down_and_delays_no_other_source() {
    let hanging = Redis::start().await;
    let sound = Redis::start().await;
    let apps = [NodeApp::start("bullmq5", &hanging), NodeApp::start("bullmq5", &sound)];
    let daemon = watch(&hanging, &format!("[sources.other]\nurl = '{}'", sound.url())).await;
    hanging.signal("STOP");
    apps[1].run("work('other'); await addAndFail(queue('other'), 'job', 3)").await;
    wait_for_true_counts(&daemon, &apps[1], "other").await;
    daemon.wait_for_metric("dlqd_source_up", &[("source", "main")], 0.0).await;
    hanging.signal("CONT");
    apps[0].run("work('jobs'); await addAndFail(queue('jobs'), 'job', 3)").await;
    wait_for_true_counts(&daemon, &apps[0], "jobs").await;
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn malformed_jobs_and_keys_are_counted_and_stop_nothing() {
    let (redis, app, daemon) = start_all("bullmq5", 10_000).await;
    app.run(
        "const redis = new (require('ioredis'))(connection);
         const binary = Buffer.from([0xff, 0xfe, 0]);
         const fields = ['name', binary, 'finishedOn', 'NaN', 'timestamp', '-1e300', 'stacktrace', '['.repeat(1e5), 'atm', '-1'];
         await redis.hset(Buffer.concat([Buffer.from('bull:jobs:'), binary]), ...fields);
         await redis.set('bull:jobs:text', 'no hash');
         for (const id of [binary, 'text', 'absent']) {
           await redis.zadd('bull:jobs:failed', 'inf', id);
           await redis.xadd('bull:jobs:events', '*', 'event', 'failed', 'jobId', id, 'failedReason', Buffer.alloc(2e6, 0xc3));
         }
         await redis.xadd('bull:jobs:events', '*', 'no', 'event');
         await redis.mset('bull:odd:events', 'no stream', 'bull:odd:failed', 'no set');
         await redis.hset('bull:odd:meta', 'opts.maxLenEvents', 1);
         await addAndFail(queue('jobs'), 'job', 1);",
    )
    .await;
    daemon.wait_for_metric("dlqd_dead_letters_total", JOBS, 4.0).await;
    daemon.wait_for_metric("dlqd_depth", &[("queue", "odd")], 0.0).await;
    app.run("await addAndFail(queue('jobs'), 'job', 1)").await;
    daemon.wait_for_metric("dlqd_dead_letters_total", JOBS, 5.0).await;
    crate::support::dlqd(&["scan", &redis.url()]).await.ok();
}

/// `dlqd run` on a clock that can be set while it runs.
struct SkewedDaemon {
    address: String,
    _process: Process,
    folder: TempDir,
}

impl SkewedDaemon {
    /// `skew` is as faketime takes it, such as `+1h`.
    fn start(redis: &Redis, skew: &str) -> Self {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("skew"), skew).unwrap();
        let address = format!("127.0.0.1:{}", free_port());
        let mut command = Command::new("faketime");
        // faketime loads its library, which then reads the skew from the file because `FAKETIME` is unset.
        command.args(["-m", "-f", "+0", "env", "-u", "FAKETIME", BINARY]);
        command.args(["run", &redis.url(), "--listen", &address, "--data-dir", "data"]);
        command.env("FAKETIME_TIMESTAMP_FILE", folder.path().join("skew"));
        command.env("FAKETIME_NO_CACHE", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        let process = Process::spawn(command.current_dir(&folder).stderr(Stdio::null()));
        Self { address, _process: process, folder }
    }

    fn set_skew(&self, skew: &str) {
        fs::write(self.folder.path().join("next"), skew).unwrap();
        fs::rename(self.folder.path().join("next"), self.folder.path().join("skew")).unwrap();
    }

    /// Waits until the export has exactly `count` deaths of this job type, and returns them.
    async fn deaths(&self, job_type: &str, count: usize) -> Vec<Value> {
        eventually(job_type, || async {
            let reply = http().get(format!("http://{}/v1/export", self.address)).send().await;
            let history = reply.map_err(|error| error.to_string())?.text().await.unwrap();
            let events = history.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
            let deaths: Vec<_> =
                events.filter(|it| it["type"] == "dead_letter" && it["job_type"] == job_type).collect();
            if deaths.len() == count { Ok(deaths) } else { Err(history) }
        })
        .await
    }
}

fn time_in(death: &Value, key: &str) -> Time {
    death[key].as_str().unwrap().parse().unwrap()
}

#[tokio::test]
#[ignore = "needs Redis, BullMQ and faketime"]
async fn deaths_are_timed_by_dlqds_clock_when_redis_is_an_hour_off() {
    for skew in ["+1h", "-1h"] {
        let redis = Redis::start().await;
        let app = NodeApp::start("bullmq5", &redis);
        app.run("work('jobs'); await addAndFail(queue('jobs'), 'before', 1)").await;
        let daemon = SkewedDaemon::start(&redis, skew);
        assert_eq!(daemon.deaths("before", 1).await[0]["backlog"], true, "{skew}");
        app.run("await addAndFail(queue('jobs'), 'after', 1)").await;
        let after = &daemon.deaths("after", 1).await[0];
        let delay = time_in(after, "seen_at") - time_in(after, "at");
        assert!(after["backlog"] == false && delay.seconds() < 600.0, "{skew}: {after}");
    }
}

#[tokio::test]
#[ignore = "needs Redis, BullMQ and faketime"]
async fn a_queue_is_counted_in_full_after_a_fast_clock_at_the_first_start_is_corrected() {
    let redis = Redis::start().await;
    let app = NodeApp::start("bullmq5", &redis);
    app.run("work('old'); await addAndFail(queue('old'), 'before', 1)").await;
    let daemon = SkewedDaemon::start(&redis, "+2h");
    let before = &daemon.deaths("before", 1).await[0];
    assert!((time_in(before, "seen_at") - Time::now()).seconds() > 3600.0, "{before}");

    daemon.set_skew("+0");
    // The second reading of Redis's clock begins after dlqd has dealt with the first.
    redis.call::<()>("CONFIG RESETSTAT");
    eventually("dlqd to compare the clocks", || async {
        let stats = redis.call::<String>("INFO commandstats");
        if stats.contains("cmdstat_time:") && !stats.contains("cmdstat_time:calls=1,") { Ok(()) } else { Err(stats) }
    })
    .await;
    app.run("work('new'); await addAndFail(queue('new'), 'after', 30, { error: 'boom' }, { removeOnFail: true })")
        .await;
    for after in daemon.deaths("after", 30).await {
        assert!(after["backlog"] == false && time_in(&after, "at") <= Time::now(), "{after}");
    }
}
