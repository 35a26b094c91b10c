//! Adds the marks of a replay to a message's properties, and sets aside those that the broker would act on.

use foldhash::HashSet;

use crate::sources::rabbitmq::amqp::{AmqpMessage, DELIVERY_HEADERS, Properties, Property, TableBuilder};
use crate::sources::rabbitmq::letter::{REPLAY_COUNT, REPLAY_ID, REPLAY_TARGET};

/// The prefix that a header gets when it is kept only for the record.
const KEPT_PREFIX: &[u8] = b"x-dlqd-original-";
/// The delivery mode that makes the broker write a message to disk.
const PERSISTENT: &[u8] = &[2];
/// An upper bound on how much a replay adds to a message's headers.
pub const MAX_ADDED_BYTES: usize = 1024;

/// Whether the broker or a framework would act on this header if it were sent again.
///
/// An old `x-death` can get the message dropped as a cycle, or make a worker give up at once. `CC` and `BCC` send
/// further copies. With `MT-Redelivery-Count`, MassTransit would take its delayed retries to be used up.
pub fn must_be_set_aside(name: &[u8]) -> bool {
    matches!(name, b"x-death" | b"CC" | b"BCC" | b"MT-Redelivery-Count")
        || DELIVERY_HEADERS.contains(&name)
        || name.starts_with(b"x-first-death-")
        || name.starts_with(b"x-last-death-")
}

/// Returns the properties with which `user` replays a message that was replayed `replays` times before.
/// Every header and property that is not named in this file keeps its bytes and its position.
pub fn properties(original: &[u8], user: &str, target: &str, replay_id: &str, replays: u32) -> Vec<u8> {
    let mut properties = Properties::read(original);
    let old = properties.headers();
    let set_aside: HashSet<_> = old.entries().map(|(name, _)| name).filter(|name| must_be_set_aside(name)).collect();
    let mut headers = TableBuilder::default();
    for (name, value) in old.entries() {
        // What an earlier replay added is dropped where this one writes it anew.
        let is_written_anew = name.strip_prefix(KEPT_PREFIX).is_some_and(|name| set_aside.contains(name))
            || [REPLAY_ID, REPLAY_COUNT, REPLAY_TARGET].iter().any(|own| own.as_bytes() == name);
        if must_be_set_aside(name) {
            headers.field(&[KEPT_PREFIX, name].concat(), value);
        } else if !is_written_anew {
            headers.field(name, value);
        }
    }
    // The broker refuses a user id that is not the publisher's.
    if let Some(other) = properties.get(Property::UserId).filter(|id| *id != user.as_bytes()) {
        headers.text("x-dlqd-original-user-id", other);
        properties.set(Property::UserId, None);
    }
    headers.text(REPLAY_ID, replay_id.as_bytes());
    headers.integer(REPLAY_COUNT, i64::from(replays) + 1);
    headers.text(REPLAY_TARGET, target.as_bytes());
    properties.set(Property::Headers, Some(&headers.0));
    properties.set(Property::DeliveryMode, Some(PERSISTENT));
    properties.write()
}

/// Returns the properties for a copy that goes to the tail of the same quorum queue, with no deliveries counted.
pub fn without_delivery_count(message: &AmqpMessage) -> Vec<u8> {
    let mut properties = message.properties();
    let mut headers = TableBuilder::default();
    for (name, value) in properties.headers().entries().filter(|(name, _)| !DELIVERY_HEADERS.contains(name)) {
        headers.field(name, value);
    }
    properties.set(Property::Headers, Some(&headers.0));
    properties.set(Property::UserId, None);
    properties.write()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::rabbitmq::amqp::TableValue;

    #[test]
    fn binary_and_repeated_headers_keep_their_bytes_and_order_through_two_replays() {
        let mut headers = TableBuilder::default();
        headers.text("z", b"1");
        headers.field(b"\xff", TableValue(b"V"));
        headers.text("z", b"\xfe");
        let user_headers = headers.0.clone();
        headers.text("CC", b"other");
        let mut first = Properties::default();
        first.set(Property::Headers, Some(&headers.0));
        first.set(Property::CorrelationId, Some(b"\x80"));

        let mut message = AmqpMessage { properties: first.write(), ..AmqpMessage::default() };
        for replays in 0..2 {
            message.properties = properties(&message.properties, "dlqd", "orders", "id", replays);
        }
        let sent = message.properties();
        assert!(sent.headers().0.starts_with(&user_headers));
        assert_eq!(sent.get(Property::CorrelationId), Some(&b"\x80"[..]));
        assert_eq!((sent.headers().entries().count(), sent.headers().number(REPLAY_COUNT)), (7, Some(2)));
        assert_eq!(sent.headers().text("x-dlqd-original-CC").unwrap(), "other");
    }
}
