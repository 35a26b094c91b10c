//! Walks through the keys of every master with `SCAN`, a step at a time.

use redis::cmd;

use super::connections::Connections;
use super::errors::explain;
use super::reply::ReplyExt;
use crate::sources::SourceError;

/// Larger steps need fewer round trips. This many keys hold Redis for about a millisecond.
const KEYS_PER_STEP: usize = 1000;

/// How far one walk has come.
#[derive(Default)]
pub struct KeyWalk {
    master: usize,
    cursor: u64,
    pub is_done: bool,
}

impl KeyWalk {
    /// Takes one step, and returns its keys that match `pattern`. `is_urgent` allows larger steps over a slow link.
    pub async fn step(
        &mut self,
        redis: &Connections,
        pattern: &str,
        is_urgent: bool,
    ) -> Result<Vec<String>, SourceError> {
        let master = &redis.masters()[self.master];
        let count = if is_urgent { KEYS_PER_STEP * master.batch_scale() } else { KEYS_PER_STEP };
        let mut scan = cmd("SCAN");
        scan.arg((self.cursor, "MATCH", pattern, "COUNT", count));
        let page = master.call(scan).await.map_err(|error| explain(&error, "looking for queues"))?;
        self.cursor = page.item(0).text().and_then(|cursor| cursor.parse().ok()).unwrap_or_default();
        if self.cursor == 0 {
            self.master += 1;
            self.is_done = self.master == redis.masters().len();
        }
        Ok(page.item(1).items().iter().filter_map(ReplyExt::text).map(String::from).collect())
    }
}
