//! Smaller copies of the types that the parsers import. The files of the real ones would bring in every broker's client.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::sources::Lookup;
use crate::sources::format::{FormatConfig, PayloadEncoding};

/// The settings of a source that the format reader uses.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SourceConfig {
    pub job_type: Option<Lookup>,
    pub error: Option<Lookup>,
    pub error_class: Option<Lookup>,
    pub stack: Option<Lookup>,
    pub origin: Option<Lookup>,
    pub payload: Option<Lookup>,
    pub payload_encoding: Option<PayloadEncoding>,
    pub failed_at: Option<Lookup>,
    pub attempts: Option<Lookup>,
    pub id: Option<Lookup>,
    pub formats: BTreeMap<String, FormatConfig>,
    pub version: Option<Lookup>,
    pub keep: BTreeMap<String, Lookup>,
}

/// The type of a RabbitMQ queue.
#[derive(Clone, Copy, PartialEq)]
pub enum QueueType {
    Classic,
    Quorum,
}

/// A RabbitMQ binding, which `amqp::methods` imports.
pub struct Binding {
    pub source: String,
    pub routing_key: String,
    pub arguments: serde_json::Value,
}
