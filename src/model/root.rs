//! The root of an error: what went wrong, whichever function met it.
//!
//! One database outage shows as many causes, such as "connection refused" and "the database system is shutting
//! down". Their roots match, so their alerts form one incident. `detect::root_of` finds the root of an error.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Name;

/// The root of an error, written as `kind:name`. For example, `product:PostgreSQL` or `host:api.stripe.com`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(transparent)]
#[schema(value_type = String)]
pub struct Root(Name);

/// How much an error says about what failed. The most exact kind is first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RootKind {
    /// A database, cache or broker of a known product is failing.
    Product,
    /// A web service with this host name is failing.
    Host,
    /// A server on this port is failing. The port is not a well-known one, so it may be any product.
    Port,
    /// A connection failed, and the error does not say to what.
    Connection,
    /// Another error that may pass by itself, such as a timeout. Its name is a hash of its text.
    Transient,
    /// Any other error. Its name is a hash of its text.
    Error,
}

impl RootKind {
    const ALL: [Self; 6] = [Self::Product, Self::Host, Self::Port, Self::Connection, Self::Transient, Self::Error];

    fn prefix(self) -> &'static str {
        match self {
            Self::Product => "product:",
            Self::Host => "host:",
            Self::Port => "port:",
            Self::Connection => "connection:",
            Self::Transient => "transient:",
            Self::Error => "error:",
        }
    }
}

impl Root {
    pub fn new(kind: RootKind, name: &str) -> Self {
        Self(format!("{}{name}", kind.prefix()).into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn kind(&self) -> RootKind {
        RootKind::ALL.into_iter().find(|kind| self.0.starts_with(kind.prefix())).unwrap_or(RootKind::Error)
    }

    /// Whether the fault seems to lie in something that the job depends on, and not in its own code or data.
    pub fn is_dependency(&self) -> bool {
        self.kind() != RootKind::Error
    }

    /// Whether the error says that a server is unreachable or failing. One outage gives many such errors.
    pub fn is_server_fault(&self) -> bool {
        !matches!(self.kind(), RootKind::Transient | RootKind::Error)
    }

    /// The name of the failing dependency for people, if the error names one.
    pub fn title(&self) -> Option<String> {
        let (_, name) = self.0.split_once(':')?;
        match self.kind() {
            RootKind::Product | RootKind::Host => Some(name.to_owned()),
            RootKind::Port => Some(format!("the server on port {name}")),
            RootKind::Connection | RootKind::Transient | RootKind::Error => None,
        }
    }

    /// Whether two errors can come from one problem.
    ///
    /// This is not transitive: a lost connection matches both PostgreSQL and Redis. So a root belongs to a group only
    /// if it matches every root in that group.
    pub fn matches(&self, other: &Self) -> bool {
        use RootKind::{Connection, Host, Port, Product};
        let may_be = |vague: &Self, exact: &Self| {
            matches!((vague.kind(), exact.kind()), (Connection, Product | Host | Port) | (Port, Product))
        };
        self == other || may_be(self, other) || may_be(other, self)
    }
}
