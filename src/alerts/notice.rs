//! Notices: messages that are not alerts, such as a halted replay or the daily digest. They go through the outbox too.

use serde::{Deserialize, Serialize};

use super::{ReceiverConfig, ReceiverKind};
use crate::incidents::IncidentPlace;
use crate::model::{Name, Severity, Time};

/// A message for people. All of its text is plain, and each receiver escapes it. A webhook receives this as `data`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Notice {
    /// The `type` of the webhook call, such as `replay.halted`.
    pub kind: String,
    /// What it is about, such as one replay. Notices with the same subject are delivered in order.
    pub subject: String,
    pub at: Time,
    pub severity: Severity,
    pub title: String,
    pub sections: Vec<NoticeSection>,
    pub link: Option<String>,
    pub incident: Option<Name>,
    /// The same content for programs.
    pub data: serde_json::Value,
    pub paging: NoticePaging,
}

/// A part of a notice. Its heading may be empty.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NoticeSection {
    pub heading: String,
    pub lines: Vec<String>,
}

/// What a notice does in PagerDuty and Alertmanager, which know it by its subject.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NoticePaging {
    /// It goes only to Slack and webhooks.
    None,
    /// Someone has to act.
    Opens,
    /// It ends what an earlier notice opened.
    Closes,
}

/// Who is sent a notice.
pub enum Audience {
    /// These receivers, whatever their filters.
    Receivers(Vec<Name>),
    /// The receivers whose filters let one of these places and the notice's severity pass.
    Places(Vec<IncidentPlace>),
}

impl Notice {
    pub(super) fn goes_to(&self, name: &Name, receiver: &ReceiverConfig, audience: &Audience) -> bool {
        let is_pager = matches!(receiver.kind, ReceiverKind::Pagerduty | ReceiverKind::Alertmanager);
        if !receiver.takes_alerts() || (is_pager && self.paging == NoticePaging::None) {
            return false;
        }
        match audience {
            Audience::Receivers(names) => names.contains(name),
            Audience::Places(places) => {
                // The end of a page is less severe than its start, and still has to arrive.
                let ends_page = is_pager && self.paging == NoticePaging::Closes;
                (ends_page || receiver.wants_severity(self.severity))
                    && places.iter().any(|it| receiver.wants_place(it))
            }
        }
    }

    /// Its sections as plain text.
    pub(super) fn text(&self) -> String {
        let lines = self.sections.iter().flat_map(|section| std::iter::once(&section.heading).chain(&section.lines));
        lines.filter(|line| !line.is_empty()).map(String::as_str).collect::<Vec<_>>().join("\n")
    }
}
