//! Smaller copies of the types that the parsers import. The files of the real ones would bring in every broker's client.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::sources::Lookup;
use crate::sources::format::{FieldLookups, FormatConfig};

/// The settings of a source that the format reader uses.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SourceConfig {
    #[serde(flatten)]
    pub fields: FieldLookups,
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
