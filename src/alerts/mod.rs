//! Delivers alerts: decides which receivers are notified, when, and in what form.
//!
//! The engine gives each change of an alert to the [`Outbox`]. The outbox applies routing and silences, and queues a
//! [`Notification`] for each receiver. Webhooks and Alertmanager are told of each alert. Slack and PagerDuty are told
//! of incidents, in `threads`. The daemon runs one task for each receiver, which calls [`send`] at the [`Pace`] that
//! suits that receiver.

mod config;
mod notice;
mod notification;
mod outbox;
mod pace;
mod receiver_queue;
mod receivers;
mod silence;
#[cfg(test)]
mod tests;
mod threads;
mod tracked_alert;

pub use config::{AlertsConfig, QueueInfo, ReceiverConfig, ReceiverKind, Routing};
pub use notice::{Audience, Notice, NoticePaging, NoticeSection};
pub use notification::{AlertData, IncidentChange, IncidentData, Message, Notification, Remaining};
pub use outbox::Outbox;
pub use pace::Pace;
pub use receiver_queue::ReceiverHealth;
pub use receivers::{CALL_TIMEOUT, DeliveryFailure, send};
pub use silence::{Matcher, NO_CAUSE, Silence};
