//! What is particular to replay on BullMQ. The contract suite has the rest.

use serde_json::{Value, json};

use super::{App, Redis, VERSIONS, documented_acl, watch_url};
use crate::support::{Daemon, eventually};

const REPLAY_USER: &str = "replay = { allow = true, username = 'dlqd-replay', password = 'PASSWORD' }";

/// Watches and replays as the two users in the manual.
async fn replaying(redis: &Redis, more: &str) -> Daemon {
    redis.call::<()>(&documented_acl("dlqd"));
    redis.call::<()>(&documented_acl("dlqd-replay"));
    watch_url(&format!("redis://dlqd:PASSWORD@127.0.0.1:{}", redis.port), &format!("{REPLAY_USER}\n{more}")).await
}

/// Runs a replay to its end, and gives the run.
async fn replay(daemon: &Daemon, queue: &str, more: &[&str]) -> Value {
    daemon.cli(&[&["replay", "--queue", queue, "--yes", "--json"], more].concat()).await.ok().json()
}

async fn refusal(daemon: &Daemon, queue: &str, more: &[&str]) -> String {
    let output = daemon.cli(&[&["replay", "--queue", queue, "--yes"], more].concat()).await;
    assert_ne!(output.code, 0, "{output:?}");
    output.stdout + &output.stderr
}

async fn wait_for_depth(daemon: &Daemon, queue: &str, depth: u32) {
    daemon.wait_for_metric("dlqd_depth", &[("queue", queue)], depth.into()).await;
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn every_version_runs_a_replayed_job_as_it_was_and_can_tell_that_it_is_one() {
    let redis = Redis::start().await;
    let apps = VERSIONS.map(|version| App::start(version, &redis));
    let daemon = replaying(&redis, "").await;
    let check = async |queue: &str, app: &App| {
        app.run(&format!(
            "const jobs = queue('{queue}');
             state.runs = [];
             const processor = async (job) => {{
               if (!state.fixed) throw new Error('boom');
               state.runs.push([job.id, job.data, job.opts.dlqd.replays, typeof job.opts.dlqd.replayId, job.opts.attempts]);
             }};
             work('{queue}', {{ processor, drainDelay: 600 }});
             for (const [jobId, opts] of Object.entries({{ a: {{ priority: 3 }}, b: {{ lifo: true }}, 'ada@example.org': {{ removeOnComplete: true }} }})) {{
               await kill(jobs, 'job', 1, {{ list: [], text: 'ü' }}, {{ jobId, attempts: 2, ...opts }});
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
    let app = App::start("bullmq5", &redis);
    app.run("work('jobs'); await kill(queue('jobs'), 'job', 30)").await;
    let daemon = replaying(&redis, "").await;
    wait_for_depth(&daemon, "jobs", 30).await;
    let halted = daemon.cli(&["replay", "--queue", "jobs", "--yes", "--json"]).await.json();
    let sampled = halted["progress"]["sent"].as_u64().unwrap();
    daemon.wait_for_metric("dlqd_replays_total", &[("outcome", "failed")], sampled as f64).await;

    app.run("state.fixed = true").await;
    let resumed = daemon.cli(&["replay", "resume", halted["id"].as_str().unwrap()]).await.ok();
    assert!(resumed.stdout.contains("plan another replay"), "{resumed:?}");
    assert_eq!(replay(&daemon, "jobs", &[]).await["progress"]["succeeded"], sampled);
    wait_for_depth(&daemon, "jobs", 0).await;
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn a_pause_or_a_missing_permission_stops_a_replay_before_anything_moves() {
    let redis = Redis::start().await;
    let app = App::start("bullmq5", &redis);
    app.run("work('jobs'); await kill(queue('jobs'), 'job', 4); state.fixed = true").await;
    let daemon = replaying(&redis, "").await;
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
    let app = App::start("bullmq6", &redis);
    app.run(
        "state.runs = [];
         const processor = async (job) => {
           if (!state.fixed) throw new Error('boom');
           state.runs.push(`${job.name} ${job.data.key} ${job.data.secret}`);
         };
         work('jobs', { processor, envelopes: queue('jobs-dlq'), removeOnComplete: { count: 0 } });
         for (const name of ['one', 'two']) await kill(queue('jobs'), name, 2, (key) => ({ key, secret: 'kept' }));
         await kill(queue('jobs'), 'lost', 2, (key) => ({ key, secret: 'kept' }), { removeOnFail: true });
         state.fixed = true;",
    )
    .await;
    let scan = crate::support::dlqd(&["scan", &redis.url(), "--json"]).await.ok().json();
    let read: Vec<_> =
        scan["queues"].as_array().unwrap().iter().map(|it| json!([it["queue"], it["dead_letters"]])).collect();
    assert!(read.contains(&json!(["jobs", 4])) && read.contains(&json!(["jobs-dlq", 2])), "{read:?}");

    let daemon = replaying(&redis, "").await;
    wait_for_depth(&daemon, "jobs-dlq", 6).await;
    wait_for_depth(&daemon, "jobs", 4).await;
    assert_eq!(replay(&daemon, "jobs", &["--job-type", "one"]).await["progress"]["succeeded"], 2);
    wait_for_depth(&daemon, "jobs-dlq", 4).await;
    let run = replay(&daemon, "jobs-dlq", &[]).await;
    assert_eq!(run["progress"]["succeeded"], 2);
    assert!(run["plan"]["skipped"].to_string().contains("payload_complete"), "{run}");
    wait_for_depth(&daemon, "jobs", 0).await;
    wait_for_depth(&daemon, "jobs-dlq", 2).await;

    // With its queue unwatched, the replayer has to find the outcomes itself.
    let daemon = replaying(&redis, "exclude = 'jobs'\nbullmq.envelope.payload_complete = true").await;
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
        let app = App::start("bullmq5", &redis);
        let opts = json!({"removeOnComplete": !trim});
        app.run(&format!(
            "const worker = work('jobs');
             await kill(queue('jobs'), 'job', 3, {{ error: 'boom' }}, {opts});
             await worker.close();"
        ))
        .await;
        let mut daemon = replaying(&redis, "").await;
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
async fn a_flows_child_goes_back_to_its_parent_and_the_parent_is_left_alone() {
    let redis = Redis::start().await;
    let app = App::start("bullmq6", &redis);
    app.run(
        "work('jobs');
         const children = [{ name: 'child', queueName: 'jobs', data: { error: 'boom' }, opts: { failParentOnFailure: true } }];
         await new bullmq.FlowProducer({ connection }).add({ name: 'parent', queueName: 'jobs', data: {}, children });
         await until(() => deaths() === 2);
         state.fixed = true;",
    )
    .await;
    let daemon = replaying(&redis, "").await;
    wait_for_depth(&daemon, "jobs", 2).await;
    assert_eq!(replay(&daemon, "jobs", &["--dismiss", "--job-type", "child"]).await["progress"]["sent"], 0);
    let run = replay(&daemon, "jobs", &[]).await;
    assert_eq!((&run["plan"]["count"], &run["progress"]["succeeded"]), (&json!(1), &json!(1)));
    app.run("await (await queue('jobs').getFailed())[0].retry(); await until(() => state.succeeded.length === 2)")
        .await;
}
