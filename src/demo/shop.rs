//! The invented shop: its job types, and the errors that they throw.

use crate::model::Span;

pub struct JobType {
    pub queue: &'static str,
    pub name: &'static str,
    pub per_second: f64,
    /// Everyday failures, each with how many an hour.
    pub faults: &'static [(Fault, f64)],
    /// From the first failure to the last attempt.
    pub retries_last: Span,
}

/// `{n}` in the message stands for a number that differs each time.
#[derive(PartialEq)]
pub struct Fault {
    pub class: &'static str,
    pub message: &'static str,
    /// Each function with its file, innermost first.
    pub frames: &'static [(&'static str, &'static str)],
    pub heals: bool,
}

pub const SERVICES: [&str; 3] = ["billing", "notifications", "orders"];
pub const CHARGE: usize = 0;
pub const SEND_EMAIL: usize = 2;

/// What the bad deploy does to `CHARGE`.
pub const BUG: Fault = Fault {
    class: "TypeError",
    message: "Cannot read properties of undefined (reading 'currency')",
    frames: &[("toMinorUnits", "billing/money.js"), ("chargeInvoice", "billing/charge.js")],
    heals: true,
};

/// What an outage in the shop's past did to `SEND_EMAIL`.
pub const OUTAGE: Fault = Fault {
    class: "Error",
    message: "connect ECONNREFUSED 192.0.2.25:587",
    frames: &[("openSmtp", "notifications/smtp.js"), ("sendEmail", "notifications/email.js")],
    heals: true,
};

const GATEWAY_TIMEOUT: Fault = Fault {
    class: "TimeoutError",
    message: "payment gateway did not answer within 10000ms for invoice {n}",
    frames: &[("callGateway", "billing/gateway.js"), ("chargeInvoice", "billing/charge.js")],
    heals: true,
};
const CARD_DECLINED: Fault = Fault {
    class: "UnrecoverableError",
    message: "card 4242 4242 4242 4242 was declined for invoice {n}: expired_card",
    frames: &[("chargeInvoice", "billing/charge.js")],
    heals: false,
};
const REFUND_TOO_LARGE: Fault = Fault {
    class: "ValidationError",
    message: "refund {n} exceeds the captured amount",
    frames: &[("checkRefund", "billing/refund.js")],
    heals: false,
};
const NO_MAILBOX: Fault = Fault {
    class: "UnrecoverableError",
    message: "550 mailbox unavailable: customer{n}@example.com",
    frames: &[("sendEmail", "notifications/email.js")],
    heals: false,
};
const ENDPOINT_DOWN: Fault = Fault {
    class: "HttpError",
    message: "Request failed with status code 503",
    frames: &[("postWebhook", "notifications/webhook.js")],
    heals: true,
};
const DEADLOCK: Fault = Fault {
    class: "DatabaseError",
    message: "deadlock detected",
    frames: &[("reserveStock", "orders/stock.js"), ("fulfilOrder", "orders/fulfil.js")],
    heals: true,
};
const NO_ADDRESS: Fault = Fault {
    class: "ValidationError",
    message: "order {n} has no shipping address",
    frames: &[("buildLabel", "orders/label.js"), ("fulfilOrder", "orders/fulfil.js")],
    heals: false,
};

pub static JOB_TYPES: [JobType; 6] = [
    job("billing", "invoice.charge", 30.0, &[(GATEWAY_TIMEOUT, 8.0), (CARD_DECLINED, 3.0)], 3),
    job("billing", "invoice.refund", 2.0, &[(REFUND_TOO_LARGE, 1.0)], 3),
    job("notifications", "email.send", 12.0, &[(NO_MAILBOX, 6.0)], 40),
    job("notifications", "webhook.deliver", 20.0, &[(ENDPOINT_DOWN, 30.0)], 600),
    job("orders", "order.fulfil", 8.0, &[(DEADLOCK, 4.0), (NO_ADDRESS, 1.0)], 12),
    job("orders", "order.export", 0.5, &[], 60),
];

const fn job(
    queue: &'static str,
    name: &'static str,
    per_second: f64,
    faults: &'static [(Fault, f64)],
    retry_seconds: i64,
) -> JobType {
    JobType { queue, name, per_second, faults, retries_last: Span::from_secs(retry_seconds) }
}

impl Fault {
    /// The message and the stack, as Node would print them.
    pub fn thrown(&self, number: u64) -> (String, String) {
        let message = self.message.replace("{n}", &number.to_string());
        let frames = (self.frames.iter().zip([42, 87]))
            .map(|((function, file), line)| format!("\n    at {function} (/srv/shop/src/{file}:{line}:17)"))
            .collect::<String>();
        let worker =
            "\n    at async Worker.processJob (/srv/shop/node_modules/bullmq/dist/cjs/classes/worker.js:455:28)";
        let stack = format!("{}: {message}{frames}{worker}", self.class);
        (message, stack)
    }
}
