//! Delivery: who is told of an alert, when, and in what form.

mod config;
mod outbox;
mod pace;
mod receivers;
mod silence;
#[cfg(test)]
mod tests;

pub use config::{AlertsConfig, QueueInfo, ReceiverConfig, ReceiverKind, Routing};
pub use outbox::{Message, Notification, Outbox, ReceiverHealth};
pub use pace::Pace;
pub use receivers::{AlertData, Failure, send};
pub use silence::{Matcher, Silence};
