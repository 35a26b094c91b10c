//! What dlqd reports when `removeOnFail` deletes dead jobs.

use super::{NodeApp, Redis, VERSIONS, wait_for_depth, wait_for_events, watch};
use crate::support::eventually;

const EXPIRED: &str = "dlqd_expired_dead_letters_total";

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn deleted_jobs_count_as_expired_and_those_that_people_remove_do_not() {
    let redis = Redis::start().await;
    let apps = VERSIONS.map(|version| NodeApp::start(version, &redis));
    let mut daemon = watch(&redis, "").await;
    let fail = "await addAndFail(state.jobs, 'job', 20, { error: 'boom' }, { removeOnFail: 5, attempts: 2 });";
    for (queue, app) in VERSIONS.iter().zip(&apps) {
        app.run(&format!("work('{queue}'); state.jobs = queue('{queue}'); {fail}")).await;
        daemon.wait_for_metric(EXPIRED, &[("queue", queue)], 15.0).await;
    }
    daemon.stop().await;
    for app in &apps {
        app.run(&format!(
            "const [removed, retried] = await state.jobs.getFailed();
             await removed.remove();
             state.fixed = true;
             await retried.retry();
             await until(() => state.succeeded.length === 1);
             state.fixed = false;
             await state.jobs.clean(0, 1, 'failed');
             {fail}"
        ))
        .await;
    }
    daemon.restart().await;
    // Of 40 dead jobs, five are in the queue, and people took out three.
    for queue in VERSIONS {
        daemon.wait_for_metric("dlqd_dead_letters_total", &[("queue", queue)], 40.0).await;
        daemon.wait_for_metric(EXPIRED, &[("queue", queue)], 32.0).await;
    }
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn a_job_that_is_deleted_before_it_is_read_has_the_same_cause_as_one_that_is_kept() {
    let redis = Redis::start().await;
    let app = NodeApp::start("bullmq5", &redis);
    let fail = "await addAndFail(queue('jobs'), 'job', 300, (n) => ({ error: `order ${1000 + n} was refused` }), { removeOnFail: 5 })";
    app.run(&format!("work('jobs'); {fail}")).await;
    let mut daemon = watch(&redis, "").await;
    daemon.wait_for_metric(EXPIRED, &[], 295.0).await;
    daemon.stop().await;
    app.run(fail).await;
    daemon.restart().await;
    let deaths = wait_for_events(&daemon, "dead_letter", 600).await;
    assert!(deaths.iter().all(|death| death["cause"] == deaths[0]["cause"]), "{}", daemon.get("/v1/causes").await);
}

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn the_expiring_alert_ends_when_every_job_has_outlived_its_age_limit() {
    let redis = Redis::start().await;
    let app = NodeApp::start("bullmq5", &redis);
    let daemon = watch(&redis, "").await;
    app.run(
        "work('jobs'); await addAndFail(queue('jobs'), 'job', 2, { error: 'boom' }, { removeOnFail: { age: 3600 } })",
    )
    .await;
    let wait_until_expiring_is = async |wanted: bool| {
        eventually("the alert to change", || async {
            let status = daemon.get("/v1/status").await;
            let is_firing = status["alerts"].as_array().unwrap().iter().any(|alert| alert["rule"] == "expiring");
            if is_firing == wanted { Ok(status) } else { Err(status.to_string()) }
        })
        .await
    };
    wait_until_expiring_is(true).await;

    // Dating the jobs two hours back stands for the passing of that time.
    // Their order is reversed, so that dlqd reads them again.
    redis.eval(
        "local at = redis.call('TIME')[1] * 1000 - 7200000
         for place, id in ipairs(redis.call('ZREVRANGE', 'bull:jobs:failed', 0, -1)) do
           redis.call('HSET', 'bull:jobs:' .. id, 'finishedOn', at + place)
           redis.call('ZADD', 'bull:jobs:failed', at + place, id)
         end",
    );
    let status = wait_until_expiring_is(false).await;
    assert!(status["queues"][0]["advice"].as_str().unwrap().contains("when the next job fails"), "{status}");
    wait_for_depth(&daemon, "jobs", 2).await;

    app.run("await addAndFail(queue('jobs'), 'job', 1, { error: 'boom' }, { removeOnFail: { age: 3600 } })").await;
    daemon.wait_for_metric(EXPIRED, &[], 2.0).await;
}
