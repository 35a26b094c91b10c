//! Tells when two URLs lead to the same broker, so that dlqd does not watch or count that broker twice.

use serde::{Deserialize, Serialize};

use crate::model::Name;
use crate::sources::{Endpoint, SourceConfig};

/// The port that a URL of each scheme has when it names none.
const DEFAULT_PORTS: [(&str, u16); 7] = [
    ("redis", 6379),
    ("rediss", 6379),
    ("amqp", 5672),
    ("amqps", 5671),
    ("kafka", 9092),
    ("kafkas", 9092),
    ("postgres", 5432),
];

/// A broker's URL in one standard spelling, without credentials or options. The ledger stores it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerAddress(String);

impl BrokerAddress {
    /// Returns `None` if the source's URL is malformed.
    pub fn of(source: &SourceConfig) -> Option<Self> {
        let mut endpoint = source.endpoint().ok()?;
        if endpoint.scheme == "postgresql" {
            endpoint.scheme = "postgres".into();
        }
        let default_port = DEFAULT_PORTS.iter().find(|(scheme, _)| *scheme == endpoint.scheme).map(|(_, port)| *port);
        for (host, port) in &mut endpoint.hosts {
            host.make_ascii_lowercase();
            if host == "localhost" {
                *host = "127.0.0.1".into();
            }
            *port = port.or(default_port);
        }
        endpoint.hosts.sort();
        let is_default_database = endpoint.scheme.starts_with("redis") && endpoint.path == "0";
        if is_default_database {
            endpoint.path.clear();
        }
        Some(Self(endpoint.to_string()))
    }

    /// The address in the name of a source that was given on the command line. This reverses `source_name`.
    pub fn in_source_name(name: &str) -> Option<Self> {
        Self::of(&SourceConfig::from_url(&name.replacen(':', "://", 1)))
    }
}

/// The name of a source that is given on the command line, such as `redis:127.0.0.1`.
pub(super) fn source_name(endpoint: &Endpoint) -> Name {
    endpoint.to_string().replacen("://", ":", 1).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(url: &str) -> BrokerAddress {
        BrokerAddress::of(&SourceConfig::from_url(url)).unwrap()
    }

    #[test]
    fn spellings_of_one_broker_are_equal_and_other_brokers_are_not() {
        assert_eq!(address("redis://LOCALHOST"), address("redis://me:secret@127.0.0.1:6379/0?replay=on"));
        assert_eq!(address("kafka://a,b:9092"), address("kafka://b,a"));
        assert_eq!(BrokerAddress::in_source_name("amqp:mq/shop"), Some(address("amqp://mq:5672/shop")));
        assert_eq!(BrokerAddress::in_source_name("main"), None);
        for other in ["redis://127.0.0.1:6380", "redis://127.0.0.1/1", "redis://127.0.0.2", "kafka://127.0.0.1:6379"] {
            assert_ne!(address("redis://127.0.0.1"), address(other));
        }
    }
}
