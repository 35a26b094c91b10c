//! Checks `dlqd audit` against queues with good and bad settings.

use super::{NodeApp, Redis};
use crate::support::dlqd;

#[tokio::test]
#[ignore = "needs Redis and BullMQ"]
async fn each_setting_that_loses_dead_letters_is_found_and_a_sound_set_up_passes() {
    let redis = Redis::start().await;
    let app = NodeApp::start("bullmq5", &redis);
    app.run(
        "work('sound', { envelopes: queue('sound-dlq') });
         await add(queue('sound'), 'job', 20, {}, { removeOnComplete: true });
         await addAndFail(queue('sound'), 'job', 6);
         await queue('sound').clean(0, 2, 'failed');
         await (await queue('sound').getFailed())[0].remove();",
    )
    .await;
    let sound = dlqd(&["audit", &redis.url(), "--json"]).await.ok();
    assert!(!sound.stdout.contains("\"check\""), "{sound:?}");

    app.run(
        "await add(queue('by-option'), 'job', 1, {}, { removeOnFail: true });
         work('by-worker', { removeOnFail: { count: 0 } });
         await addAndFail(queue('by-worker'), 'job', 2);
         await add(queue('busy', { streams: { events: { maxLen: 1000 } } }), 'job', 1000);",
    )
    .await;
    redis.call::<()>("CONFIG SET maxmemory 1gb maxmemory-policy allkeys-lru");
    let output = dlqd(&["audit", &redis.url(), "--json"]).await;
    assert_eq!(output.code, 1, "{output:?}");
    let findings = output.json();
    let named = |finding: &serde_json::Value| {
        format!("{} {}", finding["queue"].as_str().unwrap(), finding["check"].as_str().unwrap())
    };
    let mut found: Vec<_> = findings["findings"].as_array().unwrap().iter().map(named).collect();
    found.sort();
    assert_eq!(
        found,
        ["* key_eviction", "busy short_event_stream", "by-option remove_on_fail", "by-worker remove_on_fail"]
    );
}
