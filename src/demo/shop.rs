//! The invented shop: its job types, and the errors that they throw.

use crate::model::Span;

/// One kind of job that the shop runs.
pub struct ShopJobType {
    pub queue: &'static str,
    pub name: &'static str,
    pub per_second: f64,
    /// The errors that it fails with on an ordinary day, each with its rate per hour.
    pub errors: &'static [(ShopError, f64)],
    /// The time from its first failure to its last attempt.
    pub retries_last: Span,
    /// The error that it throws while the orders database is down. `None` if it does not use that database.
    pub database_error: Option<&'static ShopError>,
}

/// An error that a job throws. `{n}` in the message stands for a number that differs each time.
#[derive(PartialEq)]
pub struct ShopError {
    pub class: &'static str,
    pub message: &'static str,
    /// The stack: each function with its file, innermost first.
    pub frames: &'static [(&'static str, &'static str)],
    /// Whether a job that died of it can succeed when it is retried.
    pub can_succeed_later: bool,
}

pub const SERVICES: [&str; 3] = ["billing", "notifications", "orders"];
/// The index of `invoice.charge` in `JOB_TYPES`.
pub const CHARGE: usize = 0;
/// The index of `email.send` in `JOB_TYPES`.
pub const SEND_EMAIL: usize = 2;

/// The error that the bad deploy causes in `CHARGE`.
pub const BUG: ShopError = ShopError {
    class: "TypeError",
    message: "Cannot read properties of undefined (reading 'currency')",
    frames: &[("toMinorUnits", "billing/money.js"), ("chargeInvoice", "billing/charge.js")],
    can_succeed_later: true,
};

/// The error that an earlier outage caused in `SEND_EMAIL`.
pub const OUTAGE: ShopError = ShopError {
    class: "Error",
    message: "connect ECONNREFUSED 192.0.2.25:587",
    frames: &[("openSmtp", "notifications/smtp.js"), ("sendEmail", "notifications/email.js")],
    can_succeed_later: true,
};

// One outage shows as several causes, because the texts and the functions differ.
const REFUND_WITHOUT_DATABASE: ShopError = ShopError {
    class: "Error",
    message: "connect ECONNREFUSED 10.0.0.5:5432",
    frames: &[("loadOrder", "billing/orders.js"), ("refundInvoice", "billing/refund.js")],
    can_succeed_later: true,
};
const EMAIL_WITHOUT_DATABASE: ShopError = ShopError {
    class: "Error",
    message: "connect ECONNREFUSED 10.0.0.5:5432",
    frames: &[("loadReceipt", "notifications/receipt.js"), ("sendEmail", "notifications/email.js")],
    can_succeed_later: true,
};
const ORDER_WITHOUT_DATABASE: ShopError = ShopError {
    class: "DatabaseError",
    message: "the database system is shutting down",
    frames: &[("reserveStock", "orders/stock.js"), ("fulfilOrder", "orders/fulfil.js")],
    can_succeed_later: true,
};

const GATEWAY_TIMEOUT: ShopError = ShopError {
    class: "TimeoutError",
    message: "payment gateway did not answer within 10000ms for invoice {n}",
    frames: &[("callGateway", "billing/gateway.js"), ("chargeInvoice", "billing/charge.js")],
    can_succeed_later: true,
};
const CARD_DECLINED: ShopError = ShopError {
    class: "UnrecoverableError",
    message: "card 4242 4242 4242 4242 was declined for invoice {n}: expired_card",
    frames: &[("chargeInvoice", "billing/charge.js")],
    can_succeed_later: false,
};
const REFUND_TOO_LARGE: ShopError = ShopError {
    class: "ValidationError",
    message: "refund {n} exceeds the captured amount",
    frames: &[("checkRefund", "billing/refund.js")],
    can_succeed_later: false,
};
const NO_MAILBOX: ShopError = ShopError {
    class: "UnrecoverableError",
    message: "550 mailbox unavailable: customer{n}@example.com",
    frames: &[("sendEmail", "notifications/email.js")],
    can_succeed_later: false,
};
const ENDPOINT_DOWN: ShopError = ShopError {
    class: "HttpError",
    message: "Request failed with status code 503",
    frames: &[("postWebhook", "notifications/webhook.js")],
    can_succeed_later: true,
};
const DEADLOCK: ShopError = ShopError {
    class: "DatabaseError",
    message: "deadlock detected",
    frames: &[("reserveStock", "orders/stock.js"), ("fulfilOrder", "orders/fulfil.js")],
    can_succeed_later: true,
};
const NO_ADDRESS: ShopError = ShopError {
    class: "ValidationError",
    message: "order {n} has no shipping address",
    frames: &[("buildLabel", "orders/label.js"), ("fulfilOrder", "orders/fulfil.js")],
    can_succeed_later: false,
};

pub static JOB_TYPES: [ShopJobType; 6] = [
    job("billing", "invoice.charge", 30.0, &[(GATEWAY_TIMEOUT, 8.0), (CARD_DECLINED, 3.0)], 3),
    job("billing", "invoice.refund", 2.0, &[(REFUND_TOO_LARGE, 1.0)], 3).using_database(&REFUND_WITHOUT_DATABASE),
    job("notifications", "email.send", 12.0, &[(NO_MAILBOX, 6.0)], 40).using_database(&EMAIL_WITHOUT_DATABASE),
    job("notifications", "webhook.deliver", 20.0, &[(ENDPOINT_DOWN, 30.0)], 600),
    job("orders", "order.fulfil", 8.0, &[(DEADLOCK, 4.0), (NO_ADDRESS, 1.0)], 12)
        .using_database(&ORDER_WITHOUT_DATABASE),
    job("orders", "order.export", 0.5, &[], 60),
];

const fn job(
    queue: &'static str,
    name: &'static str,
    per_second: f64,
    errors: &'static [(ShopError, f64)],
    retry_seconds: i64,
) -> ShopJobType {
    ShopJobType { queue, name, per_second, errors, retries_last: Span::from_secs(retry_seconds), database_error: None }
}

impl ShopJobType {
    const fn using_database(self, error: &'static ShopError) -> Self {
        Self { database_error: Some(error), ..self }
    }
}

impl ShopError {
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
