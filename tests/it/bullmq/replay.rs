//! Checks the parts of replay that only BullMQ has: job options, pauses, envelopes and flows.
//!
//! The contract suite checks what all brokers share.

use serde_json::json;

use super::{NodeApp, Redis, VERSIONS, replay, wait_for_depth, watch_with_replay};
use crate::support::{Daemon, eventually};

/// Runs a replay that must not succeed, and returns what the command printed.
async fn refusal(daemon: &Daemon, queue: &str, more: &[&str]) -> String {
    let output = daemon.cli(&[&["replay", "--queue", queue, "--yes"], more].concat()).await;
    assert_ne!(output.code, 0, "{output:?}");
    output.stdout + &output.stderr
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn every_version_runs_a_replayed_job_as_it_was_and_can_tell_that_it_is_one() {
    let redis = Redis::start().await;
    let apps = VERSIONS.map(|version| NodeApp::start(version, &redis));
    let daemon = watch_with_replay(&redis, "").await;
    let check = async |queue: &str, app: &NodeApp| {
        app.run(&format!(
            "const jobs = queue('{queue}');
             state.runs = [];
             const processor = async (job) => {{
               if (!state.fixed) throw new Error('boom');
               state.runs.push([job.id, job.data, job.opts.dlqd.replays, typeof job.opts.dlqd.replayId, job.opts.attempts]);
             }};
             work('{queue}', {{ processor, drainDelay: 600 }});
             for (const [jobId, opts] of Object.entries({{ a: {{ priority: 3 }}, b: {{ lifo: true }}, 'ada@example.org': {{ removeOnComplete: true }} }})) {{
               await addAndFail(jobs, 'job', 1, {{ list: [], text: 'ü' }}, {{ jobId, attempts: 2, ...opts }});
             }}"
        ))
        .await;
        wait_for_depth(&daemon, queue, 3).await;
        daemon.cli(&["replay", "--queue", queue, "--yes"]).await;
        daemon.wait_for_metric("dlqd_replays_total", &[("queue", queue), ("outcome", "failed")], 3.0).await;
        app.run("state.fixed = true").await;
        for run in
            daemon.get("/v1/replays").await["replays"].as_array().unwrap().iter().filter(|run| run["queue"] == queue)
        {
            daemon.cli(&["replay", "cancel", run["id"].as_str().unwrap()]).await;
        }
        assert_eq!(replay(&daemon, queue, &[]).await["progress"]["succeeded"], 3, "{queue}");
        let run = |id| json!([id, {"list": [], "text": "ü"}, 2, "string", 2]);
        assert_eq!(app.run("return state.runs.sort()").await, json!([run("a"), run("ada@example.org"), run("b")]));
        wait_for_depth(&daemon, queue, 0).await;
    };
    futures_util::future::join_all(VERSIONS.iter().zip(&apps).map(|(version, app)| check(version, app))).await;
    daemon.assert_nowhere("ada@example.org").await;
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn a_run_that_is_resumed_after_the_fix_points_to_its_failed_sample() {
    let redis = Redis::start().await;
    let app = NodeApp::start("bullmq5", &redis);
    app.run("work('jobs'); await addAndFail(queue('jobs'), 'job', 30)").await;
    let daemon = watch_with_replay(&redis, "").await;
    wait_for_depth(&daemon, "jobs", 30).await;
    let halted = daemon.cli(&["replay", "--queue", "jobs", "--yes", "--json"]).await.json();
    let sampled = halted["progress"]["sent"].as_u64().unwrap();
    daemon.wait_for_metric("dlqd_replays_total", &[("outcome", "failed")], sampled as f64).await;

    app.run("state.fixed = true").await;
    let resumed = daemon.cli(&["replay", "resume", halted["id"].as_str().unwrap()]).await;
    assert_eq!(resumed.code, 1, "{resumed:?}");
    assert!(resumed.stdout.contains("plan another replay"), "{resumed:?}");
    assert_eq!(replay(&daemon, "jobs", &[]).await["progress"]["succeeded"], sampled);
    wait_for_depth(&daemon, "jobs", 0).await;
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn a_pause_or_a_missing_permission_stops_a_replay_before_anything_moves() {
    let redis = Redis::start().await;
    let app = NodeApp::start("bullmq5", &redis);
    app.run("work('jobs'); await addAndFail(queue('jobs'), 'job', 4); state.fixed = true").await;
    let daemon = watch_with_replay(&redis, "").await;
    wait_for_depth(&daemon, "jobs", 4).await;
    redis.call::<()>("ACL SETUSER dlqd-replay -lpush");
    assert!(refusal(&daemon, "jobs", &[]).await.contains("+lpush"));
    redis.call::<()>("ACL SETUSER dlqd-replay +lpush");
    assert!(refusal(&daemon, "jobs", &["--target", "other"]).await.contains("its own queue"));

    let planned = daemon.cli(&["replay", "--queue", "jobs", "--json"]).await.ok().json();
    let id = planned["id"].as_str().unwrap();
    app.run("await queue('jobs').pause()").await;
    assert!(daemon.cli(&["replay", "approve", id]).await.stdout.contains("is paused"));
    daemon.cli(&["replay", "cancel", id]).await.ok();
    assert!(refusal(&daemon, "jobs", &[]).await.contains("is paused"));
    assert_eq!(redis.call::<u32>("ZCARD bull:jobs:failed"), 4);

    assert_eq!(replay(&daemon, "jobs", &["--dismiss", "--limit", "3"]).await["progress"]["sent"], 3);
    wait_for_depth(&daemon, "jobs", 1).await;
    assert_eq!(redis.call::<u32>("EXISTS bull:jobs:1 bull:jobs:2 bull:jobs:3 bull:jobs:4"), 1);
    assert_eq!(app.run("return state.succeeded.length").await, 0);
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn an_envelope_stands_for_its_original_and_is_replayed_itself_only_when_declared_complete() {
    let redis = Redis::start().await;
    let app = NodeApp::start("bullmq6", &redis);
    app.run(
        "state.runs = [];
         const processor = async (job) => {
           if (!state.fixed) throw new Error('boom');
           state.runs.push(`${job.name} ${job.data.key} ${job.data.secret}`);
         };
         work('jobs', { processor, envelopes: queue('jobs-dlq'), removeOnComplete: { count: 0 } });
         for (const name of ['one', 'two']) await addAndFail(queue('jobs'), name, 2, (key) => ({ key, secret: 'kept' }));
         await addAndFail(queue('jobs'), 'lost', 2, (key) => ({ key, secret: 'kept' }), { removeOnFail: true });
         state.fixed = true;",
    )
    .await;
    let scan = crate::support::dlqd(&["scan", &redis.url(), "--json"]).await.ok().json();
    let read: Vec<_> =
        scan["queues"].as_array().unwrap().iter().map(|it| json!([it["queue"], it["dead_letters"]])).collect();
    assert!(read.contains(&json!(["jobs", 4])) && read.contains(&json!(["jobs-dlq", 2])), "{read:?}");

    let daemon = watch_with_replay(&redis, "").await;
    wait_for_depth(&daemon, "jobs-dlq", 6).await;
    wait_for_depth(&daemon, "jobs", 4).await;
    assert_eq!(replay(&daemon, "jobs", &["--job-type", "one"]).await["progress"]["succeeded"], 2);
    wait_for_depth(&daemon, "jobs-dlq", 4).await;
    let run = replay(&daemon, "jobs-dlq", &[]).await;
    assert_eq!(run["progress"]["succeeded"], 2);
    assert!(run["plan"]["skipped"].to_string().contains("payload_complete"), "{run}");
    wait_for_depth(&daemon, "jobs", 0).await;
    wait_for_depth(&daemon, "jobs-dlq", 2).await;

    // The target queue is not watched now, so the replayer has to find the outcomes itself.
    let daemon = watch_with_replay(&redis, "exclude = 'jobs'\nbullmq.envelope.payload_complete = true").await;
    wait_for_depth(&daemon, "jobs-dlq", 2).await;
    assert_eq!(replay(&daemon, "jobs-dlq", &[]).await["progress"]["succeeded"], 2);
    wait_for_depth(&daemon, "jobs-dlq", 0).await;
    let runs = ["lost 0 undefined", "lost 1 undefined", "one 0 kept", "one 1 kept", "two 0 kept", "two 1 kept"];
    assert_eq!(app.run("return state.runs.sort()").await, json!(runs));
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn outcomes_arrive_after_a_restart_even_if_their_events_were_trimmed() {
    for trim in [false, true] {
        let redis = Redis::start().await;
        let app = NodeApp::start("bullmq5", &redis);
        let opts = json!({"removeOnComplete": !trim});
        app.run(&format!(
            "const worker = work('jobs');
             await addAndFail(queue('jobs'), 'job', 3, {{ error: 'boom' }}, {opts});
             await worker.close();"
        ))
        .await;
        let mut daemon = watch_with_replay(&redis, "").await;
        wait_for_depth(&daemon, "jobs", 3).await;
        let run = replay(&daemon, "jobs", &["--detach"]).await;
        wait_for_depth(&daemon, "jobs", 0).await;
        daemon.kill();
        app.run("state.fixed = true; work('jobs'); await until(() => state.succeeded.length === 3)").await;
        if trim {
            redis.call::<()>("XTRIM bull:jobs:events MAXLEN 1");
        }
        daemon.restart().await;
        let path = format!("/v1/replays/{}", run["id"].as_str().unwrap());
        eventually("the outcomes", || async {
            let run = daemon.get(&path).await;
            if run["progress"]["succeeded"] == 3 { Ok(()) } else { Err(run.to_string()) }
        })
        .await;
        daemon.wait_for_metric("dlqd_replays_total", &[("job_type", "job")], 3.0).await;
        assert_eq!(app.run("return state.succeeded.length").await, 3);
    }
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn a_flows_parent_is_replayed_once_its_children_have_succeeded() {
    let redis = Redis::start().await;
    let apps = VERSIONS.map(|version| NodeApp::start(version, &redis));
    let daemon = watch_with_replay(&redis, "").await;
    let check = async |queue: &str, app: &NodeApp| {
        app.run(&format!(
            "work('{queue}');
             const job = (name, data, children) =>
               ({{ name, queueName: '{queue}', data: {{ key: name, ...data }}, children, opts: {{ failParentOnFailure: true }} }});
             const flow = job('root', {{}}, [job('parent', {{}}, [job('child', {{ error: 'boom' }})])]);
             await new bullmq.FlowProducer({{ connection }}).add({{ ...flow, opts: {{}} }});
             await until(async () => (await queue('{queue}').getFailedCount()) === 3);
             state.fixed = true;"
        ))
        .await;
        wait_for_depth(&daemon, queue, 3).await;
        let dismissal = ["replay", "--queue", queue, "--dismiss", "--job-type", "child", "--yes", "--json"];
        assert_eq!(daemon.cli(&dismissal).await.json()["progress"]["sent"], 0, "{queue}");
        assert!(refusal(&daemon, queue, &["--job-type", "parent"]).await.contains("children first"), "{queue}");

        for (job_type, left) in [("child", 2), ("parent", 1), ("root", 0)] {
            let run = replay(&daemon, queue, &[]).await;
            assert_eq!(run["plan"]["job_types"], json!({job_type: 1}), "{queue}");
            assert_eq!(run["progress"]["succeeded"], 1, "{queue}");
            wait_for_depth(&daemon, queue, left).await;
        }
        let succeeded = app.run("await until(() => state.succeeded.length >= 3); return state.succeeded").await;
        assert_eq!(succeeded, json!(["child", "parent", "root"]), "{queue}");
    };
    futures_util::future::join_all(VERSIONS.iter().zip(&apps).map(|(version, app)| check(version, app))).await;
}

mod long {
    use super::*;

    /// The queues are larger than what dlqd matches at once, and 1,500 jobs share each time of death.
    #[tokio::test]
    #[ignore = "needs Redis"]
    async fn every_job_of_a_large_queue_is_matched_with_its_envelope() {
        let redis = Redis::start().await;
        redis.eval(
            "redis.call('HSET', 'bull:jobs:meta', 'opts.maxLenEvents', 10000)
             redis.call('HSET', 'bull:jobs-dlq:meta', 'opts.maxLenEvents', 10000)
             for id = 1, 50000 do
               local at, name = 1700000000000 + math.floor(id / 1500) * 100, id % 100 == 0 and 'rare' or 'usual'
               -- Retention has deleted the oldest failed jobs, and left their envelopes.
               if id > 5000 then
                 redis.call('HSET', 'bull:jobs:' .. id, 'name', name, 'finishedOn', at, 'failedReason', 'boom', 'data', id)
                 redis.call('ZADD', 'bull:jobs:failed', at, id)
               end
               local envelope = cjson.encode({ originalJobName = name, originalData = id, errorMessage = 'boom' })
               redis.call('HSET', 'bull:jobs-dlq:' .. id, 'name', 'failed-job', 'timestamp', at + 20, 'data', envelope)
               redis.call('LPUSH', 'bull:jobs-dlq:wait', id)
             end",
        );
        let daemon = watch_with_replay(&redis, "").await;
        wait_for_depth(&daemon, "jobs-dlq", 50_000).await;
        let planned = daemon.cli(&["replay", "--queue", "jobs-dlq", "--json"]).await.ok().json();
        assert_eq!(planned["plan"]["count"], 45_000);
        assert_eq!(planned["plan"]["skipped"].as_object().unwrap().values().collect::<Vec<_>>(), [5000]);

        assert_eq!(replay(&daemon, "jobs", &["--dismiss", "--job-type", "rare"]).await["progress"]["sent"], 450);
        assert_eq!(redis.call::<u32>("ZCARD bull:jobs:failed"), 44_550);
        assert_eq!(redis.call::<u32>("LLEN bull:jobs-dlq:wait"), 49_550);
        assert_eq!(redis.call::<u32>("EXISTS bull:jobs-dlq:5100 bull:jobs-dlq:30000 bull:jobs-dlq:50000"), 0);
    }
}
