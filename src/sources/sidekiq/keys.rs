//! Names the keys of one Sidekiq namespace, and sends commands on them.

use redis::{Cmd, Pipeline, Value, pipe};

use crate::sources::SourceError;
use crate::sources::redis::{Connections, ReplyExt, command, explain};

#[derive(Clone)]
pub struct SidekiqKeys {
    pub redis: Connections,
    /// The namespace of redis-namespace. It is empty without one.
    pub namespace: String,
}

/// A member of a sorted set.
pub struct ScoredMember {
    pub bytes: Vec<u8>,
    pub score: f64,
}

impl SidekiqKeys {
    pub fn key(&self, name: &str) -> String {
        if self.namespace.is_empty() { name.to_owned() } else { format!("{}:{name}", self.namespace) }
    }

    /// Sends commands in one round trip, and returns a reply for each.
    pub async fn run(&self, commands: &mut Pipeline) -> Result<Vec<Value>, SourceError> {
        self.redis.masters()[0].run(commands).await.map_err(|error| explain(&error, "Sidekiq"))
    }

    pub async fn call(&self, command: Cmd) -> Result<Value, SourceError> {
        Ok(self.run(pipe().add_command(command)).await?.pop().unwrap_or_default())
    }

    /// The length of a sorted set.
    pub async fn size(&self, set: &str) -> Result<u64, SourceError> {
        let mut size = redis::cmd("ZCARD");
        size.arg(self.key(set));
        Ok(self.call(size).await?.count().unwrap_or_default())
    }

    /// The members of a plain set, such as `queues`.
    pub async fn names_in(&self, set: &str) -> Result<Vec<String>, SourceError> {
        let mut members = redis::cmd("SMEMBERS");
        members.arg(self.key(set));
        Ok(self.call(members).await?.into_items().into_iter().filter_map(ReplyExt::into_text).collect())
    }

    /// The command that lists the first `limit` members with scores from `min` to `max`.
    pub fn range_command(&self, set: &str, min: f64, max: f64, limit: usize) -> Cmd {
        command("ZRANGEBYSCORE", self.key(set), (score_text(min), score_text(max), "WITHSCORES", "LIMIT", 0, limit))
    }

    pub async fn range(&self, set: &str, min: f64, max: f64, limit: usize) -> Result<Vec<ScoredMember>, SourceError> {
        Ok(scored_members(self.call(self.range_command(set, min, max, limit)).await?))
    }
}

/// A score in the shortest text that Redis reads back exactly.
pub fn score_text(score: f64) -> String {
    format!("{score:?}")
}

/// Reads a reply in which members and scores alternate.
pub fn scored_members(reply: Value) -> Vec<ScoredMember> {
    let mut items = reply.into_items().into_iter();
    let mut members = Vec::with_capacity(items.len() / 2);
    while let (Some(member), Some(score)) = (items.next(), items.next()) {
        let score = score.text().and_then(|text| text.parse().ok()).unwrap_or_default();
        members.push(ScoredMember { bytes: member.into_bytes().unwrap_or_default(), score });
    }
    members
}

/// The position of a score in the list. Every score has its own, and they are in the same order.
pub fn position_of(score: f64) -> i64 {
    reverse_negatives(score.to_bits().cast_signed())
}

/// The score at a position. Positions beyond every score give an infinity.
pub fn score_at(position: i64) -> f64 {
    let position = position.clamp(position_of(f64::NEG_INFINITY), position_of(f64::INFINITY));
    f64::from_bits(reverse_negatives(position).cast_unsigned())
}

/// Read as integers, the bits of positive floats are in order, and those of negative ones in reverse order.
fn reverse_negatives(bits: i64) -> i64 {
    if bits < 0 { bits ^ i64::MAX } else { bits }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_keep_the_order_and_the_exact_value_of_scores() {
        let scores =
            [f64::NEG_INFINITY, -2.5, -1.0, 0.0, 1_798_894_389.076_077_7, 1_798_894_389.076_078, f64::INFINITY];
        assert!(scores.map(position_of).is_sorted_by(|a, b| a < b));
        assert_eq!(scores.map(position_of).map(score_at), scores);
        assert_eq!([i64::MIN, i64::MAX].map(score_at).map(score_text), ["-inf", "inf"]);
    }
}
