//! Builds the AMQP requests that dlqd sends. Each function returns one method, ready for `AmqpConnection::call`.

use amq_protocol::protocol::{AMQPClass, basic, confirm, exchange, queue};
use amq_protocol::types::{AMQPValue, FieldTable, ShortString};
use serde_json::{Map, Value};

use crate::sources::rabbitmq::topology::Binding;

/// Converts a name to an AMQP short string, which holds at most 255 bytes.
pub fn short(text: &str) -> ShortString {
    ShortString::truncated(text)
}

/// Converts a JSON object, the form in which the management API shows arguments, to an AMQP table.
pub fn table(json: &Value) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, json) in json.as_object().into_iter().flat_map(Map::iter) {
        table.insert(short(name), value(json));
    }
    table
}

fn value(json: &Value) -> AMQPValue {
    match json {
        Value::Null => AMQPValue::Void,
        Value::Bool(flag) => AMQPValue::Boolean(*flag),
        Value::Number(number) => match number.as_i64() {
            Some(whole) => AMQPValue::LongLongInt(whole),
            None => AMQPValue::Double(number.as_f64().unwrap_or_default()),
        },
        Value::String(text) => AMQPValue::LongString(text.as_bytes().into()),
        Value::Array(items) => AMQPValue::FieldArray(items.iter().map(value).collect::<Vec<_>>().into()),
        Value::Object(_) => AMQPValue::FieldTable(table(json)),
    }
}

/// Declares a durable queue, or else an exclusive one, which the broker deletes when the connection ends.
pub fn declare_queue(name: &str, durable: bool, arguments: &Value) -> AMQPClass {
    let queue = short(name);
    let arguments = table(arguments);
    let declare = queue::Declare { queue, durable, exclusive: !durable, arguments, ..Default::default() };
    AMQPClass::Queue(queue::AMQPMethod::Declare(declare))
}

/// Asks for a queue's counts with a passive declare, which creates nothing.
pub fn count(name: &str) -> AMQPClass {
    let declare = queue::Declare { queue: short(name), passive: true, ..Default::default() };
    AMQPClass::Queue(queue::AMQPMethod::Declare(declare))
}

pub fn purge(name: &str) -> AMQPClass {
    AMQPClass::Queue(queue::AMQPMethod::Purge(queue::Purge { queue: short(name), nowait: false }))
}

pub fn delete_queue(name: &str) -> AMQPClass {
    AMQPClass::Queue(queue::AMQPMethod::Delete(queue::Delete { queue: short(name), ..Default::default() }))
}

/// Gives `queue` a binding with the same exchange, key and arguments as `binding`.
pub fn bind(queue: &str, binding: &Binding) -> AMQPClass {
    AMQPClass::Queue(queue::AMQPMethod::Bind(queue::Bind {
        queue: short(queue),
        exchange: short(&binding.source),
        routing_key: short(&binding.routing_key),
        arguments: table(&binding.arguments),
        nowait: false,
    }))
}

pub fn unbind(queue: &str, binding: &Binding) -> AMQPClass {
    AMQPClass::Queue(queue::AMQPMethod::Unbind(queue::Unbind {
        queue: short(queue),
        exchange: short(&binding.source),
        routing_key: short(&binding.routing_key),
        arguments: table(&binding.arguments),
    }))
}

/// Declares a fanout exchange, which the broker deletes when its last binding is removed.
pub fn declare_fanout(name: &str, durable: bool, arguments: &Value) -> AMQPClass {
    let exchange = short(name);
    let kind = short("fanout");
    let arguments = table(arguments);
    let declare = exchange::Declare { exchange, kind, durable, auto_delete: true, arguments, ..Default::default() };
    AMQPClass::Exchange(exchange::AMQPMethod::Declare(declare))
}

pub fn delete_exchange(name: &str) -> AMQPClass {
    AMQPClass::Exchange(exchange::AMQPMethod::Delete(exchange::Delete { exchange: short(name), ..Default::default() }))
}

/// Limits how many unacknowledged messages the channel's next consumer may hold. Zero means no limit.
pub fn prefetch(prefetch_count: u16) -> AMQPClass {
    AMQPClass::Basic(basic::AMQPMethod::Qos(basic::Qos { prefetch_count, global: false }))
}

pub fn consume(name: &str, exclusive: bool, arguments: &Value) -> AMQPClass {
    let consume = basic::Consume { queue: short(name), exclusive, arguments: table(arguments), ..Default::default() };
    AMQPClass::Basic(basic::AMQPMethod::Consume(consume))
}

/// Asks for the first message of a queue. It stays hidden there until it is acknowledged or the channel closes.
pub fn get(name: &str) -> AMQPClass {
    AMQPClass::Basic(basic::AMQPMethod::Get(basic::Get { queue: short(name), no_ack: false }))
}

pub fn ack(delivery_tag: u64) -> AMQPClass {
    AMQPClass::Basic(basic::AMQPMethod::Ack(basic::Ack { delivery_tag, multiple: false }))
}

pub fn ack_up_to(delivery_tag: u64) -> AMQPClass {
    AMQPClass::Basic(basic::AMQPMethod::Ack(basic::Ack { delivery_tag, multiple: true }))
}

/// Makes the broker confirm each message that is published on the channel.
pub fn confirms() -> AMQPClass {
    AMQPClass::Confirm(confirm::AMQPMethod::Select(confirm::Select { nowait: false }))
}
