//! Checks what dlqd counts while it watches, by comparing it with what real workers saw.
//!
//! The scripts run in `tests/fixtures/bullmq/app.js`, which defines `queue`, `work`, `add`, `addAndFail` and `state`.

use serde_json::{Value, json};

use super::{NodeApp, Redis, VERSIONS, exported_events, wait_for_events, wait_for_true_counts, watch};
use crate::support::{Daemon, dlqd, eventually};

const JOBS: &[(&str, &str)] = &[("queue", "jobs")];

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn every_version_gives_exact_counts_and_replay_outcomes() {
    let redis = Redis::start().await;
    let apps = VERSIONS.map(|version| NodeApp::start(version, &redis));
    let daemon = watch(&redis, "").await;
    let check = async |queue: &str, app: &NodeApp| {
        let count = async |name, label: (&str, &str), value| {
            daemon.wait_for_metric(name, &[("queue", queue), label], value).await;
        };
        app.run(&format!(
            "const jobs = state.jobs = queue('{queue}');
             work('{queue}');
             await add(jobs, 'fine', 20);
             await addAndFail(jobs, 'once', 4);
             await addAndFail(jobs, 'retried', 3, {{ error: 'boom' }}, {{ attempts: 3 }});
             await addAndFail(jobs, 'backoff', 2, {{ error: 'boom' }}, {{ attempts: 2, backoff: 300 }});
             await addAndFail(jobs, 'fatal', 2, {{ error: 'no', unrecoverable: true }}, {{ attempts: 5 }});
             await addAndFail(jobs, 'removed', 5, {{ error: 'boom' }}, {{ removeOnFail: true }});"
        ))
        .await;
        wait_for_true_counts(&daemon, app, queue).await;
        count("dlqd_depth", ("source", "main"), 11.0).await;
        let backoff = [("queue", queue), ("job_type", "backoff"), ("since", "first_failure")];
        let metrics = daemon.metrics().await;
        assert_eq!(metrics.sum("dlqd_time_to_dlq_seconds_count", &backoff), Some(2.0), "{queue}");
        assert!(metrics.sum("dlqd_time_to_dlq_seconds_sum", &backoff).unwrap() > 0.4, "{queue}");
        assert_eq!(metrics.sum("dlqd_replays_total", &[("queue", queue)]).unwrap_or(0.0), 0.0, "{queue}");

        app.run(
            "const goal = deaths() + 11;
             for (const job of await state.jobs.getFailed()) await job.retry();
             await until(() => deaths() === goal);
             state.fixed = true;
             await state.jobs.retryJobs();",
        )
        .await;
        count("dlqd_replays_total", ("outcome", "succeeded"), 11.0).await;
        count("dlqd_replays_total", ("outcome", "failed"), 11.0).await;
        count("dlqd_replays_total", ("job_type", "retried"), 6.0).await;
        count("dlqd_depth", ("source", "main"), 0.0).await;
        wait_for_true_counts(&daemon, app, queue).await;
    };
    futures_util::future::join_all(VERSIONS.iter().zip(&apps).map(|(version, app)| check(version, app))).await;
    assert_eq!(daemon.metrics().await.sum("dlqd_missed_events_total", &[]).unwrap_or(0.0), 0.0);
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn a_stalled_job_and_a_failed_parent_each_die_once() {
    let redis = Redis::start().await;
    let apps = VERSIONS.map(|version| NodeApp::start(version, &redis));
    let daemon = watch(&redis, "").await;
    let check = async |queue: &str, app: &NodeApp| {
        app.run(&format!(
            "const [name, jobs] = ['{queue}', queue('{queue}')];
             const processor = async (job) => {{
               if (job.name === 'child') throw new Error('boom');
               await new Promise(() => {{}});
             }};
             work(name, {{ processor, lockDuration: 200, stalledInterval: 200, skipLockRenewal: true }});
             await jobs.add('stuck', {{}});
             const children = [{{ name: 'child', queueName: name, opts: {{ failParentOnFailure: true }} }}];
             await new bullmq.FlowProducer({{ connection }}).add({{ name: 'parent', queueName: name, children }});
             await until(async () => (await jobs.getFailedCount()) === 3);"
        ))
        .await;
        daemon.wait_for_metric("dlqd_depth", &[("queue", queue)], 3.0).await;
        for job_type in ["stuck", "child", "parent"] {
            daemon.wait_for_metric("dlqd_dead_letters_total", &[("queue", queue), ("job_type", job_type)], 1.0).await;
        }
    };
    futures_util::future::join_all(VERSIONS.iter().zip(&apps).map(|(version, app)| check(version, app))).await;
    daemon.wait_for_metric("dlqd_dead_letters_total", &[], 12.0).await;
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn a_backlog_is_history_and_scan_shows_it() {
    let redis = Redis::start().await;
    let app = NodeApp::start("bullmq6", &redis);
    app.run(
        "const jobs = queue('jobs', { streams: { events: { maxLen: 500 } } });
         work('jobs');
         await addAndFail(jobs, 'old', 700);
         await addAndFail(jobs, 'gone', 5, { error: 'boom' }, { removeOnFail: true });
         state.dead = {};",
    )
    .await;
    let mut daemon = watch(&redis, "").await;
    app.run("await addAndFail(queue('jobs'), 'new', 3)").await;
    let read = wait_for_events(&daemon, "backlog_read", 1).await;
    assert!(read[0]["complete_since"].is_string(), "{read:?}");
    daemon.restart().await;
    app.run("await addAndFail(queue('jobs'), 'new', 1)").await;
    wait_for_true_counts(&daemon, &app, "jobs").await;
    daemon.wait_for_metric("dlqd_depth", JOBS, 704.0).await;
    let deaths = wait_for_events(&daemon, "dead_letter", 709).await;
    let backlog =
        |job_type: &str| deaths.iter().filter(|it| it["job_type"] == job_type && it["backlog"] == true).count();
    assert_eq!([backlog("old"), backlog("gone"), backlog("new")], [700, 5, 0]);

    let scan = dlqd(&["scan", &redis.url()]).await.ok().stdout;
    assert!(["jobs", "old", "700", "boom"].iter().all(|text| scan.contains(text)), "{scan}");
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn throughput_adds_up_to_the_finished_jobs_even_when_they_are_removed() {
    let redis = Redis::start().await;
    let app = NodeApp::start("bullmq5", &redis);
    // These jobs are added before dlqd starts, and their events are trimmed. So only their hashes hold their names.
    app.run(
        "const jobs = queue('jobs', { streams: { events: { maxLen: 2000 } } });
         await add(jobs, 'first', 1, { millis: 1500 });
         await add(jobs, 'fine', 60, {}, { removeOnComplete: true });
         await add(jobs, 'broken', 30, { error: 'boom' }, { removeOnFail: true });
         await (await jobs.client).xtrim('bull:jobs:events', 'MAXLEN', 1);",
    )
    .await;
    let mut daemon = watch(&redis, "").await;
    app.run("work('jobs', { concurrency: 1 }); await until(() => deaths() === 30)").await;
    wait_for_true_counts(&daemon, &app, "jobs").await;
    daemon.stop().await;
    daemon.restart().await;
    let reports = exported_events(&daemon, "throughput").await;
    let total = |name: &str| {
        reports.iter().filter(|it| it["job_type"] == name).map(|it| it["count"].as_u64().unwrap()).sum::<u64>()
    };
    assert_eq!([total("fine"), total("broken")], [60, 30]);
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn an_envelope_queue_counts_only_what_no_other_queue_does() {
    let redis = Redis::start().await;
    let app = NodeApp::start("bullmq5", &redis);
    app.run(
        "await queue('jobs').waitUntilReady();
         work('jobs', { envelopes: queue('jobs-dlq') });
         work('mail', { envelopes: queue('graveyard') });
         await add(queue('billing-dlq'), 'failed-job', 2, { originalJobName: 'charge', errorMessage: 'old' });",
    )
    .await;
    let config = "keep = { order = 'orderId' }\nbullmq.envelope.sources = { graveyard = ['mail'] }";
    let daemon = watch(&redis, config).await;
    app.run(
        "await addAndFail(queue('jobs'), 'resize', 5);
         await addAndFail(queue('mail'), 'send', 4, { error: 'boom' }, { removeOnFail: true });
         const envelope = { originalJobName: 'charge', originalData: { orderId: 77 }, errorMessage: 'declined', attemptsMade: 3 };
         await add(queue('billing-dlq'), 'failed-job', 3, envelope);
         await add(queue('billing-dlq'), 'failed-job', 1, 'not an envelope');
         await add(queue('dlq'), 'failed-job', 2, { ...envelope, originalQueue: 'jobs' });",
    )
    .await;
    for (queue, depth) in [("jobs", 5.0), ("jobs-dlq", 5.0), ("graveyard", 4.0), ("billing-dlq", 6.0), ("dlq", 2.0)] {
        daemon.wait_for_metric("dlqd_depth", &[("queue", queue)], depth).await;
    }
    for (queue, inflow) in [("jobs", 5.0), ("mail", 4.0), ("billing-dlq", 4.0)] {
        daemon.wait_for_metric("dlqd_dead_letters_total", &[("queue", queue)], inflow).await;
    }
    // The jobs of `graveyard` were removed, so its envelopes are all that is left of those deaths.
    for (queue, copies) in [("jobs-dlq", 5.0), ("dlq", 2.0)] {
        daemon.wait_for_metric("dlqd_depth_copies", &[("queue", queue)], copies).await;
    }
    daemon.wait_for_metric("dlqd_depth_copies", &[], 7.0).await;
    let metrics = daemon.metrics().await;
    assert_eq!(metrics.sum("dlqd_dead_letters_total", &[]), Some(13.0));
    assert!(metrics.sum("dlqd_oldest_message_age_seconds", &[("queue", "jobs-dlq")]).is_some());
    let deaths = wait_for_events(&daemon, "dead_letter", 15).await;
    let charge = deaths.iter().find(|death| death["error"] == "declined").unwrap();
    let facts: Vec<&Value> = ["origin", "job_type", "attempts", "fields"].iter().map(|key| &charge[key]).collect();
    assert_eq!(json!(facts), json!(["billing", "charge", 3, {"order": "77"}]));

    app.run("await queue('billing-dlq').drain()").await;
    daemon.wait_for_metric("dlqd_depth", &[("queue", "billing-dlq")], 0.0).await;
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn queues_are_found_under_any_prefix_and_among_many_keys() {
    let redis = Redis::with("enable-debug-command local", &[]).await;
    // One walk through these keys takes dlqd minutes.
    redis.call::<()>("DEBUG POPULATE 800000");
    redis.call::<()>("HSET user:1:meta plan free");
    redis.call::<()>("XADD app:events * event signup user 1");
    redis.call::<()>("SET shop:meta text");
    let app = NodeApp::start("bullmq4", &redis);
    let daemon = watch(&redis, "exclude = 'tmp-*'").await;
    app.run(
        "for (const [prefix, name] of [['bull', 'tmp-1'], ['shop:eu', 'orders'], ['bull', 'jobs']]) {
           work(name, { prefix });
           await addAndFail(queue(name, { prefix }), 'job', 1, { error: 'boom' }, { jobId: 'x:meta' });
           await addAndFail(queue(name, { prefix }), 'job', 2, { error: 'boom' }, { removeOnFail: true });
         }",
    )
    .await;
    for queue in ["shop:eu:orders", "jobs"] {
        daemon.wait_for_metric("dlqd_dead_letters_total", &[("queue", queue)], 3.0).await;
    }
    assert_eq!(daemon.metrics().await.0.lines().filter(|line| line.starts_with("dlqd_depth{")).count(), 2);
    assert!(!redis.call::<String>("INFO commandstats").contains("cmdstat_keys"));
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn personal_data_in_a_job_goes_nowhere() {
    let email = "ada.lovelace@example.org";
    let token = concat!("ghp_", "Zq81LmXv0Pa7RkTy3WcN5dHs2JfB9uGe4Vio");
    let redis = Redis::start().await;
    let app = NodeApp::start("bullmq6", &redis);
    let receiver = crate::support::Receiver::start().await;
    let fail_with_secrets = format!(
        "for (const secret of ['{email}', '{token}']) {{
           const error = `cannot send to ${{secret}}: Authorization: Bearer {token}`;
           for (let n = 0; n < 15; n++) {{
             const jobId = `${{secret}} ${{state.round}} ${{n}}`;
             await addAndFail(queue('jobs'), `welcome ${{secret}}`, 1, {{ error, to: secret }}, {{ jobId }});
           }}
           const envelope = {{ originalJobName: secret, originalQueue: secret, originalData: {{ to: secret }}, errorMessage: error }};
           await queue('dlq').add(secret, envelope, {{ jobId: `${{secret}} ${{state.round}}` }});
         }}
         state.round++;"
    );
    app.run(&format!("work('jobs'); state.round = 0; {fail_with_secrets}")).await;
    let config =
        format!("[sources.main]\nurl = '{}'\nkeep = {{ to = 'to' }}\n[detect.rules.all]\ncritical = true", redis.url());
    let mut daemon = Daemon::start(&["--webhook", &receiver.url], &config).await;
    wait_for_events(&daemon, "backlog_read", 2).await;
    app.run(&fail_with_secrets).await;
    // The pause keeps these replays open, so that dlqd has to save them in the ledger.
    app.run("await queue('jobs').pause(); await queue('jobs').retryJobs({ count: 100 })").await;
    daemon.wait_for_metric("dlqd_depth", JOBS, 0.0).await;
    daemon.restart().await;
    app.run("state.fixed = true; await queue('jobs').resume()").await;
    daemon.wait_for_metric("dlqd_replays_total", &[("outcome", "succeeded")], 60.0).await;
    daemon.wait_for_metric("dlqd_dead_letters_total", &[], 32.0).await;
    receiver.wait_for("an alert", |call| call.body.contains("welcome")).await;
    let scan = dlqd(&["scan", &redis.url(), "--json"]).await.ok().stdout;
    for secret in [email, token] {
        daemon.assert_nowhere(secret).await;
        assert!(!scan.contains(secret) && receiver.calls().iter().all(|call| !call.body.contains(secret)));
    }
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn a_scan_misses_no_job_while_others_are_removed() {
    let redis = Redis::start().await;
    // Thousands of jobs share each time of death, so that a page ends between jobs with the same score.
    let write_jobs = "redis.call('HSET', 'bull:jobs:meta', 'opts.maxLenEvents', 10000)
        redis.call('SET', 'bull:jobs:id', 30000)
        for id = 1, 30000 do
          local at, name = 1700000000000 + math.floor(id / 7000), id % 2 == 0 and 'kept' or 'removed'
          redis.call('HSET', 'bull:jobs:' .. id, 'name', name, 'finishedOn', at, 'failedReason', 'boom')
          redis.call('ZADD', 'bull:jobs:failed', at, id)
        end";
    redis.eval(write_jobs);
    let remove_or_restore = "if redis.call('INCR', 'turn') % 2 == 0 then
          for id = 1, 3001, 2 do redis.call('ZREM', 'bull:jobs:failed', id) end
        else
          for id = 1, 3001, 2 do redis.call('ZADD', 'bull:jobs:failed', 1700000000000, id) end
        end";
    let removals = async {
        loop {
            redis.eval(remove_or_restore);
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }
    };
    let url = redis.url();
    let scan = ["scan", &url, "--json"];
    let found = tokio::select! { output = dlqd(&scan) => output.ok().json(), never = removals => never };
    let job_types = found["queues"][0]["job_types"].as_array().unwrap();
    assert_eq!(job_types.iter().find(|job| job["job_type"] == "kept").unwrap()["dead_letters"], 15_000);
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn a_longer_poll_interval_sends_fewer_commands_and_still_counts_every_death() {
    let usual = Redis::start().await;
    let quiet = Redis::start().await;
    for redis in [&usual, &quiet] {
        for queue in ["a", "b", "jobs"] {
            redis.call::<()>(&format!("HSET bull:{queue}:meta opts.maxLenEvents 10000"));
        }
    }
    let daemon = watch(&quiet, &format!("bullmq.poll_interval = '2s'\n[sources.usual]\nurl = '{}'", usual.url())).await;
    wait_for_events(&daemon, "backlog_read", 6).await;
    let polls = |redis: &Redis| {
        let stats = redis.call::<redis::InfoDict>("INFO commandstats");
        let calls = |name: &str| stats.get::<String>(name)?.split(['=', ',']).nth(1)?.parse::<u32>().ok();
        ["cmdstat_xread", "cmdstat_scan", "cmdstat_time"].into_iter().filter_map(calls).sum::<u32>()
    };
    quiet.call::<()>("CONFIG RESETSTAT");
    usual.call::<()>("CONFIG RESETSTAT");
    eventually("60 polls", || async { if polls(&usual) >= 60 { Ok(()) } else { Err("too few".into()) } }).await;
    assert!(polls(&quiet) < polls(&usual) / 4, "{} against {}", polls(&quiet), polls(&usual));

    let app = NodeApp::start("bullmq5", &quiet);
    app.run("work('jobs'); await addAndFail(queue('jobs'), 'job', 300, { error: 'boom' }, { removeOnFail: true })")
        .await;
    wait_for_true_counts(&daemon, &app, "jobs").await;
}
