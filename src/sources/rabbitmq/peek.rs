//! Reads messages from the head of a user's queue, for `scan --inspect`, the `peek` setting and replays.
//!
//! A message that was read stays in its queue, hidden from consumers, until it is acknowledged or released. Reading
//! uses gets and not a consumer, because the broker deletes an auto-delete queue when its last consumer ends.

use amq_protocol::protocol::{AMQPClass, basic};

use super::amqp::{AmqpConnection, AmqpMessage, CONTROL, Channel, ChannelEvent, methods};
use crate::sources::SourceError;

/// The channel that holds the messages which were read.
pub const READING: Channel = CONTROL + 1;

/// How many gets `read_all` keeps in flight. Over a round trip of 80 ms, this allows 25,000 messages a second.
const GETS_IN_FLIGHT: usize = 2000;
/// The most bytes that are asked for at once, going by the largest message so far. It bounds memory.
const BYTES_IN_FLIGHT: usize = 8 << 20;

/// Shows `visit` each message that is in the queue now. Later arrivals are not read. No message is kept in memory.
pub async fn read_all(
    connection: &mut AmqpConnection,
    queue: &str,
    visit: &mut (dyn FnMut(AmqpMessage) + Send),
) -> Result<(), SourceError> {
    let Some(first) = read_some(connection, queue, 1).await?.pop() else { return Ok(()) };
    let mut unrequested = first.behind as usize;
    let mut largest = first.size();
    let mut in_flight = 0;
    visit(first);
    while unrequested + in_flight > 0 {
        let gets = fitting_count(GETS_IN_FLIGHT, largest).saturating_sub(in_flight).min(unrequested);
        send_gets(connection, queue, gets);
        unrequested -= gets;
        in_flight += gets;
        match next_answer(connection).await? {
            Some(message) => {
                largest = largest.max(message.size());
                visit(message);
            }
            None => unrequested = 0,
        }
        in_flight -= 1;
    }
    Ok(())
}

/// Reads the next `count` messages in one round trip. It returns fewer at the end of the queue.
pub async fn read_some(
    connection: &mut AmqpConnection,
    queue: &str,
    count: usize,
) -> Result<Vec<AmqpMessage>, SourceError> {
    send_gets(connection, queue, count);
    let mut messages = Vec::new();
    for _ in 0..count {
        messages.extend(next_answer(connection).await?);
    }
    Ok(messages)
}

/// Lowers `wanted` to the number of messages of this size that may be in memory at once. It is at least one.
pub fn fitting_count(wanted: usize, message_bytes: usize) -> usize {
    wanted.min(BYTES_IN_FLIGHT / message_bytes.max(1)).max(1)
}

/// Gives back every message that was read and not acknowledged. They return to the head of their queue.
pub async fn release(connection: &mut AmqpConnection) -> Result<(), SourceError> {
    connection.close_channels(&[READING], &mut |_, _| {}).await
}

fn send_gets(connection: &mut AmqpConnection, queue: &str, count: usize) {
    for _ in 0..count {
        connection.open_channel(READING);
        connection.send(READING, &methods::get(queue));
    }
}

/// Waits for the answer to a get. `None` means that the queue was empty.
async fn next_answer(connection: &mut AmqpConnection) -> Result<Option<AmqpMessage>, SourceError> {
    loop {
        match connection.expect().await? {
            (READING, ChannelEvent::Message(message)) => return Ok(Some(message)),
            (READING, ChannelEvent::Reply(AMQPClass::Basic(basic::AMQPMethod::GetEmpty(_)))) => return Ok(None),
            (READING, ChannelEvent::Ended(error)) => return Err(error),
            _ => {}
        }
    }
}
