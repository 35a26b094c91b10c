//! The audit's check of Redis's eviction policy, which concerns every library on the server.

use redis::cmd;

use super::connections::Connections;
use super::reply::ReplyExt;
use crate::model::Finding;

/// Checks whether Redis deletes keys when its memory is full. It is skipped if the Redis user may not run `INFO`.
pub async fn check_eviction(redis: &Connections) -> Option<Finding> {
    for master in redis.masters() {
        let mut read_memory_info = cmd("INFO");
        read_memory_info.arg("memory");
        let info = master.call(read_memory_info).await.ok()?;
        let value = |name| info.text()?.lines().find_map(|line: &str| line.strip_prefix(name));
        if let Some(policy) = value("maxmemory_policy:")
            && policy.starts_with("allkeys")
            && value("maxmemory:") != Some("0")
        {
            return Some(Finding {
                queue: "*".into(),
                check: "key_eviction".into(),
                advice_only: false,
                problem: format!(
                    "maxmemory-policy is {policy}: when memory is full, Redis deletes jobs and whole failed sets."
                ),
                fix: "CONFIG SET maxmemory-policy noeviction".into(),
            });
        }
    }
    None
}
