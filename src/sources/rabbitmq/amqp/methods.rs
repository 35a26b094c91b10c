//! The requests that dlqd makes.

use amq_protocol::protocol::{AMQPClass, basic, confirm, exchange, queue};
use amq_protocol::types::{AMQPValue, FieldTable, ShortString};
use serde_json::{Map, Value};

pub fn short(text: &str) -> ShortString {
    ShortString::truncated(text)
}

/// From the form in which the management API shows arguments.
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

/// A queue that is not durable is exclusive.
pub fn declare_queue(name: &str, durable: bool, arguments: &Value) -> AMQPClass {
    let queue = short(name);
    let arguments = table(arguments);
    let declare = queue::Declare { queue, durable, exclusive: !durable, arguments, ..Default::default() };
    AMQPClass::Queue(queue::AMQPMethod::Declare(declare))
}

/// A passive declare, which creates nothing.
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

pub fn bind(queue: &str, exchange: &str, key: &str, arguments: &Value) -> AMQPClass {
    let queue = short(queue);
    let exchange = short(exchange);
    let routing_key = short(key);
    let arguments = table(arguments);
    AMQPClass::Queue(queue::AMQPMethod::Bind(queue::Bind { queue, exchange, routing_key, arguments, nowait: false }))
}

pub fn unbind(queue: &str, exchange: &str, key: &str, arguments: &Value) -> AMQPClass {
    let queue = short(queue);
    let exchange = short(exchange);
    let routing_key = short(key);
    let arguments = table(arguments);
    AMQPClass::Queue(queue::AMQPMethod::Unbind(queue::Unbind { queue, exchange, routing_key, arguments }))
}

/// It goes with its last binding.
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

pub fn prefetch(prefetch_count: u16) -> AMQPClass {
    AMQPClass::Basic(basic::AMQPMethod::Qos(basic::Qos { prefetch_count, global: false }))
}

pub fn consume(name: &str, exclusive: bool, arguments: &Value) -> AMQPClass {
    let consume = basic::Consume { queue: short(name), exclusive, arguments: table(arguments), ..Default::default() };
    AMQPClass::Basic(basic::AMQPMethod::Consume(consume))
}

pub fn get(name: &str) -> AMQPClass {
    AMQPClass::Basic(basic::AMQPMethod::Get(basic::Get { queue: short(name), no_ack: false }))
}

pub fn ack(delivery_tag: u64) -> AMQPClass {
    AMQPClass::Basic(basic::AMQPMethod::Ack(basic::Ack { delivery_tag, multiple: false }))
}

pub fn ack_up_to(delivery_tag: u64) -> AMQPClass {
    AMQPClass::Basic(basic::AMQPMethod::Ack(basic::Ack { delivery_tag, multiple: true }))
}

pub fn confirms() -> AMQPClass {
    AMQPClass::Confirm(confirm::AMQPMethod::Select(confirm::Select { nowait: false }))
}
