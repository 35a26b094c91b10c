//! A dead letter's properties, made ready for another try.

use foldhash::HashSet;

use crate::sources::rabbitmq::amqp::{Message, Property, TableBuilder};
use crate::sources::rabbitmq::letter::{REPLAY_COUNT, REPLAY_ID, REPLAY_TARGET};

const KEPT_AS: &[u8] = b"x-dlqd-original-";
const PERSISTENT: &[u8] = &[2];
/// More than the headers below can add.
pub const MAX_ADDED_BYTES: usize = 1024;

/// Headers that the broker would act on. A kept `x-death` can get the message dropped as a cycle,
/// or make a worker give up at once, and `CC` would send further copies.
fn is_the_brokers(name: &[u8]) -> bool {
    matches!(name, b"x-death" | b"CC" | b"BCC" | b"x-delivery-count")
        || name.starts_with(b"x-first-death-")
        || name.starts_with(b"x-last-death-")
}

/// Every other header and property keeps its bytes and its place.
pub fn properties(message: &Message, user: &str, target: &str, replay_id: &str, replays: u32) -> Vec<u8> {
    let mut properties = message.properties();
    let old = properties.headers();
    let moved: HashSet<_> = old.entries().map(|(name, _)| name).filter(|name| is_the_brokers(name)).collect();
    let mut headers = TableBuilder::default();
    for (name, field) in old.entries() {
        let superseded = name.strip_prefix(KEPT_AS).is_some_and(|name| moved.contains(name));
        if is_the_brokers(name) {
            headers.field(&[KEPT_AS, name].concat(), field);
        } else if !superseded && ![REPLAY_ID, REPLAY_COUNT, REPLAY_TARGET].iter().any(|own| own.as_bytes() == name) {
            headers.field(name, field);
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

/// For a copy in the same queue, whose deliveries are counted anew.
pub fn recounted(message: &Message) -> Vec<u8> {
    let mut properties = message.properties();
    let mut headers = TableBuilder::default();
    for (name, field) in properties.headers().entries().filter(|(name, _)| *name != b"x-delivery-count") {
        headers.field(name, field);
    }
    properties.set(Property::Headers, Some(&headers.0));
    properties.set(Property::UserId, None);
    properties.write()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::rabbitmq::amqp::{Field, Properties};

    #[test]
    fn binary_and_repeated_headers_keep_their_bytes_and_order_through_two_replays() {
        let mut headers = TableBuilder::default();
        headers.text("z", b"1");
        headers.field(b"\xff", Field(b"V"));
        headers.text("z", b"\xfe");
        let user_headers = headers.0.clone();
        headers.text("CC", b"other");
        let mut first = Properties::default();
        first.set(Property::Headers, Some(&headers.0));
        first.set(Property::CorrelationId, Some(b"\x80"));

        let mut message = Message { properties: first.write(), ..Message::default() };
        for replays in 0..2 {
            message.properties = properties(&message, "dlqd", "orders", "id", replays);
        }
        let sent = message.properties();
        assert!(sent.headers().0.starts_with(&user_headers));
        assert_eq!(sent.get(Property::CorrelationId), Some(&b"\x80"[..]));
        assert_eq!((sent.headers().entries().count(), sent.headers().number(REPLAY_COUNT)), (7, Some(2)));
        assert_eq!(sent.headers().text("x-dlqd-original-CC").unwrap(), "other");
    }
}
