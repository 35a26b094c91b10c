//! Fuzzes the AMQP codec, with no socket. Each input is read as a stream of frames, and as a message's properties.

use std::hint::black_box;
use std::io::Cursor;

use tokio::io::AsyncReadExt;

use crate::sources::rabbitmq::amqp::message::{AmqpMessage, DELIVERY_COUNT, Property};
use crate::sources::rabbitmq::amqp::table::{HeaderTable, TableBuilder, TableValue};
use crate::sources::rabbitmq::amqp::wire::{FRAME_OVERHEAD, Wire};
use crate::stand_ins::QueueType;

/// How deep nested values are followed. It keeps this file's own recursion within the stack.
const MAX_DEPTH: usize = 16;

pub fn check(input: &[u8]) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(check_frames(input));
    check_properties(input);
}

/// The frames are the input's bytes in order, though the input arrives in two pieces.
async fn check_frames(input: &[u8]) {
    let cut = input.last().map_or(0, |&byte| usize::from(byte) % input.len());
    let pieces = Cursor::new(input[..cut].to_vec()).chain(Cursor::new(input[cut..].to_vec()));
    let mut wire = Wire::new(tokio::io::join(pieces, tokio::io::sink()));
    let mut rest = input;
    while let Ok(frame) = wire.next().await {
        let size = u32::try_from(frame.payload.len()).unwrap();
        let written = [&[frame.kind][..], &frame.channel.to_be_bytes(), &size.to_be_bytes(), frame.payload].concat();
        assert!(rest.starts_with(&written), "a frame differs from the bytes that were sent");
        rest = &rest[frame.payload.len() + FRAME_OVERHEAD..];
    }
}

/// Properties survive being written and read again, and a quorum queue's count of deliveries changes no fingerprint.
fn check_properties(input: &[u8]) {
    let message = message_with(input.to_vec());
    let properties = message.properties();
    black_box((properties.timestamp(), properties.headers().number::<u32>(DELIVERY_COUNT)));
    let copy = message_with(properties.write());
    assert_eq!(copy.properties().write(), copy.properties);
    assert_eq!(copy.fingerprint(1, QueueType::Classic), message.fingerprint(1, QueueType::Classic));

    let mut headers = copy_table(properties.headers(), MAX_DEPTH);
    headers.integer(DELIVERY_COUNT, 7);
    let mut counted = properties;
    counted.set(Property::Headers, Some(&headers.0));
    let redelivered = message_with(counted.write());
    assert_eq!(redelivered.fingerprint(1, QueueType::Quorum), message.fingerprint(1, QueueType::Quorum));
}

fn message_with(properties: Vec<u8>) -> AmqpMessage {
    AmqpMessage { properties, ..AmqpMessage::default() }
}

/// Copies a table entry by entry. The copy must have the same bytes, up to the first malformed entry.
fn copy_table(table: HeaderTable<'_>, depth: usize) -> TableBuilder {
    let mut copy = TableBuilder::default();
    for (name, value) in table.entries() {
        copy.field(name, value);
        read_value(value, depth);
    }
    assert!(table.0.starts_with(&copy.0), "a copied table differs from the original");
    copy
}

fn read_value(value: TableValue<'_>, depth: usize) {
    black_box(value.text());
    let Some(depth) = depth.checked_sub(1) else { return };
    if let Some(table) = value.table() {
        copy_table(table, depth);
    }
    for item in value.items() {
        read_value(item, depth);
    }
}
