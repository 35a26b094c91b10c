//! Checks envelope queues that applications write by hand: their formats, their names, and counting each death once.
//!
//! The scripts run in `tests/fixtures/bullmq/app.js`, which defines `queue`, `work`, `add`, `addAndFail` and `state`.

use serde_json::{Value, json};

use super::{NodeApp, Redis, exported_events, replay, wait_for_depth, wait_for_events, watch, watch_with_replay};
use crate::support::{Daemon, dlqd, eventually};

const DEATHS: &str = "dlqd_dead_letters_total";

/// Waits until the queue's entry in the status contains `text`, and returns that entry.
async fn wait_for_status(daemon: &Daemon, queue: &str, text: &str) -> String {
    eventually(text, || async {
        let status = daemon.get("/v1/status").await;
        let entry = status["queues"].as_array().unwrap().iter().find(|entry| entry["queue"] == queue);
        let entry = entry.map(Value::to_string).unwrap_or_default();
        if entry.contains(text) { Ok(entry) } else { Err(entry) }
    })
    .await
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn hand_written_envelopes_give_their_error_and_job_type_with_no_config() {
    let redis = Redis::start().await;
    let app = NodeApp::start("bullmq5", &redis);
    let daemon = watch(&redis, "").await;
    app.run(
        "const data = { sku: 'A-7' };
         const error = 'the price list is empty';
         const failedAt = new Date().toISOString();
         await queue('a.dlq.v1').add('exhausted', { jobId: '1', jobName: 'refund.issue', data, error });
         await queue('b.dead-letter.queue').add('send mail', { originalJobId: '1', data, failedReason: error });
         await queue('c-dlq').add('dead', { originalJob: { id: '1', name: 'price', data }, error: { message: error } });
         await queue('d-dlq').add('dead-letter-job', { ...data, reason: error, failedAt });
         await queue('e-dlq').add('dead-letter-job', { why: error, thing: data });",
    )
    .await;
    let deaths = wait_for_events(&daemon, "dead_letter", 5).await;
    let facts = |queue: &str| {
        let death = deaths.iter().find(|death| death["queue"] == queue).unwrap();
        json!([death["job_type"], death["error"]])
    };
    let error = "the price list is empty";
    assert_eq!(facts("a.dlq.v1"), json!(["refund.issue", error]));
    assert_eq!(facts("b.dead-letter.queue"), json!(["send mail", error]));
    assert_eq!(facts("c-dlq"), json!(["price", error]));
    assert_eq!(facts("d-dlq"), json!(["unknown", error]));
    wait_for_status(&daemon, "c-dlq", "error from error.message").await;
    let unread = wait_for_status(&daemon, "e-dlq", "no error was found in the fields why, thing").await;
    assert!(!unread.contains("A-7"), "{unread}");

    let mapped = watch(&redis, "formats.mine = { queue = 'e-*', error = 'why', job_type = 'thing.sku' }").await;
    wait_for_status(&mapped, "e-dlq", "error from why").await;
    let deaths = wait_for_events(&mapped, "dead_letter", 5).await;
    assert!(deaths.iter().all(|death| death["error"] == error), "{deaths:?}");
    assert_eq!(deaths.iter().filter(|death| death["job_type"] == "A-7").count(), 1);
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn a_death_counts_once_when_a_shared_envelope_queue_does_not_say_where_it_came_from() {
    let redis = Redis::start().await;
    let app = NodeApp::start("bullmq5", &redis);
    // Both queues have the same job ids and the same error. Only one envelope format gives the id.
    let fail = "const data = (start) => (n) => ({ error: 'boom', key: `${start}${state.round}-${n}` });
                await addAndFail(queue('orders'), 'charge', 20, data('o'));
                await addAndFail(queue('mail'), 'send', 10, data('m'));
                state.round++;";
    app.run(&format!(
        "const envelopes = queue('shop.dlq.v1');
         const wrap = (job, error) => ['dead', {{ originalJobId: job.id, data: job.data, failedReason: error.message }}];
         work('orders', {{ envelopes, wrap }});
         work('mail', {{ envelopes }});
         state.round = 0;
         {fail}"
    ))
    .await;
    let scan = dlqd(&["scan", &redis.url(), "--json"]).await.ok().json();
    let read: u64 = scan["queues"].as_array().unwrap().iter().map(|it| it["dead_letters"].as_u64().unwrap()).sum();
    assert_eq!(read, 30);

    let mut daemon = watch_with_replay(&redis, "").await;
    wait_for_events(&daemon, "backlog_read", 3).await;
    app.run(fail).await;
    daemon.kill();
    app.run(fail).await;
    daemon.restart().await;
    app.run("await addAndFail(queue('orders'), 'charge', 5, { error: 'bang' }, { removeOnFail: true })").await;
    // This job never failed in its own queue, so its envelope is the only record. It is added until one is counted,
    // since dlqd takes every envelope for a copy during the first moments after a restart.
    let add_lone_envelope = "await queue('shop.dlq.v1').add('dead', { jobName: 'audit', data: {}, error: 'invalid' })";
    eventually("a lone envelope to be counted", || async {
        app.run(add_lone_envelope).await;
        daemon.metrics().await.sum(DEATHS, &[("job_type", "audit")]).filter(|&count| count > 0.0).ok_or("none".into())
    })
    .await;
    daemon.wait_for_metric(DEATHS, &[("queue", "orders")], 45.0).await;
    daemon.wait_for_metric(DEATHS, &[("queue", "mail")], 20.0).await;
    let deaths = exported_events(&daemon, "dead_letter").await;
    assert_eq!(deaths.iter().filter(|death| death["job_type"] != "audit").count(), 95);
    daemon.wait_for_metric("dlqd_depth_copies", &[], 90.0).await;

    // A replay of one queue takes its own envelopes with it, and none of the other's.
    app.run("state.fixed = true").await;
    assert_eq!(replay(&daemon, "mail", &[]).await["progress"]["succeeded"], 30);
    let left = "const envelopes = await queue('shop.dlq.v1').getWaiting();
                const keys = envelopes.map((job) => (job.data.data ?? job.data.originalData).key);
                return ['o', 'm'].map((start) => keys.filter((key) => key?.startsWith(start)).length);";
    assert_eq!(app.run(left).await, json!([60, 0]));
    assert_eq!(replay(&daemon, "shop.dlq.v1", &[]).await["progress"]["succeeded"], 60);
    wait_for_depth(&daemon, "orders", 0).await;
    assert_eq!(app.run(left).await, json!([0, 0]));
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn a_queue_with_a_doubtful_name_holds_envelopes_only_if_its_jobs_show_it() {
    let redis = Redis::start().await;
    let app = NodeApp::start("bullmq5", &redis);
    app.run(
        "state.envelope = { originalJobId: '1', originalJobName: 'charge', data: {}, failedReason: 'declined' };
         await add(queue('failed-jobs'), 'dead', 2, state.envelope);
         await (await queue('billing-failed').add('ping', {})).remove();
         await add(queue('payment.failed'), 'notify', 4, { orderId: 1, reason: 'card expired' });
         const worker = work('error-reports');
         await add(queue('error-reports'), 'report', 1);
         await until(() => state.succeeded.length === 1);
         await worker.close();
         await add(queue('error-reports'), 'report', 3, state.envelope);",
    )
    .await;
    let mut daemon = watch(&redis, "replay.allow = true").await;
    wait_for_events(&daemon, "backlog_read", 4).await;
    app.run("await add(queue('billing-failed'), 'dead', 3, state.envelope)").await;
    for (queue, depth) in [("failed-jobs", 2), ("billing-failed", 3), ("payment.failed", 0), ("error-reports", 0)] {
        wait_for_depth(&daemon, queue, depth).await;
    }
    daemon.wait_for_metric(DEATHS, &[], 3.0).await;

    daemon.restart().await;
    assert_eq!(replay(&daemon, "billing-failed", &["--dismiss"]).await["progress"]["sent"], 3);
    assert_eq!(redis.call::<u32>("LLEN bull:billing-failed:wait"), 0);
    wait_for_events(&daemon, "dead_letter", 5).await;
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn a_replay_sends_the_payload_that_its_plan_shows_and_never_the_envelope() {
    let redis = Redis::start().await;
    let app = NodeApp::start("bullmq5", &redis);
    app.run(
        "state.runs = [];
         work('orders', { processor: async (job) => state.runs.push([job.name, job.data]) });
         await queue('orders').waitUntilReady();
         const dlq = queue('dead-letter');
         const failure = { originalQueue: 'orders', error: 'boom' };
         await dlq.add('dead', { ...failure, jobName: 'as object', jobData: { n: 1 }, other: { n: 9 } });
         await dlq.add('as text', { ...failure, payload: JSON.stringify({ n: 2 }) });
         await dlq.add('dead', { ...failure, data: { n: 3 } });
         await dlq.add('hidden', { ...failure, order: { n: 4 } });",
    )
    .await;
    let allowed = "replay.allow = true\nbullmq.envelope.payload_complete = true";
    let mut daemon = watch(&redis, allowed).await;
    wait_for_depth(&daemon, "dead-letter", 4).await;
    let planned = daemon.cli(&["replay", "--queue", "dead-letter", "--json"]).await.ok().json();
    let plan = planned["plan"].to_string();
    assert_eq!(planned["plan"]["count"], 2, "{plan}");
    for text in ["only the JSON in its field jobData", "does not name its job", "may be a wrapper"] {
        assert!(plan.contains(text), "{text}: {plan}");
    }

    // The config now points to another field than the plan showed, so the run leaves both envelopes.
    let config = |more: &str| format!("[sources.main]\nurl = '{}'\n{allowed}\n{more}", redis.url());
    daemon.write_config(&config("payload = 'other'"));
    daemon.restart().await;
    let changed = daemon.cli(&["replay", "approve", planned["id"].as_str().unwrap(), "--json"]).await.json();
    assert_eq!(changed["progress"]["sent"], 0, "{changed}");
    assert_eq!(redis.call::<u32>("LLEN bull:dead-letter:wait"), 4);

    daemon.write_config(&config(""));
    daemon.restart().await;
    wait_for_depth(&daemon, "dead-letter", 4).await;
    assert_eq!(replay(&daemon, "dead-letter", &[]).await["progress"]["succeeded"], 2);
    assert_eq!(app.run("return state.runs").await, json!([["as object", {"n": 1}], ["as text", {"n": 2}]]));
}
