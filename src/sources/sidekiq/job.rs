//! Reads the JSON of a Sidekiq job, and rewrites it for a replay.
//!
//! A member of the dead set need not be JSON: Sidekiq puts a payload there as it is when it cannot parse it.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::IgnoredAny;

use crate::intake::HashKey;
use crate::model::{Time, UNKNOWN};
use crate::sources::format::Json;
use crate::sources::polled::ListedJob;

/// The field in which a replayed job carries its replay id. Sidekiq keeps fields that it does not know.
pub const REPLAY_FIELD: &str = "dlqd_replay";
pub const NOT_A_JOB: &str = "it is not a job that Sidekiq can read";
/// A compressed backtrace that is longer than this is left out. It bounds the memory for one job.
const MAX_BACKTRACE_BYTES: usize = 1 << 20;
/// The Active Job classes that send mail. Their first two arguments name the mailer and its method.
const MAIL_JOBS: [&str; 3] =
    ["ActionMailer::MailDeliveryJob", "ActionMailer::DeliveryJob", "ActionMailer::Parameterized::DeliveryJob"];

/// The fields of a job that dlqd uses.
#[derive(Default)]
pub struct SidekiqJob<'a> {
    bytes: &'a [u8],
    jid: Option<Json<'a>>,
    queue: Option<Json<'a>>,
    class: Option<Json<'a>>,
    /// The Active Job class. `class` is then only Active Job's wrapper.
    wrapped: Option<Json<'a>>,
    display_class: Option<Json<'a>>,
    args: Option<Json<'a>>,
    error_class: Option<Json<'a>>,
    error_message: Option<Json<'a>>,
    error_backtrace: Option<Json<'a>>,
    created_at: Option<Json<'a>>,
    /// The time of the first failure.
    failed_at: Option<Json<'a>>,
    /// The time of the latest failure, if there was more than one.
    retried_at: Option<Json<'a>>,
    /// The number of failures, less one.
    retry_count: Option<Json<'a>>,
    dead: Option<Json<'a>>,
}

fn text(value: Option<Json<'_>>) -> Option<String> {
    value?.scalar().filter(|text| !text.is_empty()).map(Cow::into_owned)
}

/// Sidekiq 8 writes milliseconds, and earlier versions seconds. After an upgrade one job can hold both.
fn time(value: Option<Json<'_>>) -> Option<Time> {
    Time::from_epoch(value?.scalar()?.parse().ok()?).ok()
}

fn integer(value: Json<'_>) -> Option<i64> {
    value.scalar()?.parse().ok()
}

impl<'a> SidekiqJob<'a> {
    pub fn parse(bytes: &'a [u8]) -> Self {
        let mut job = Self { bytes, ..Self::default() };
        for member in Json::new(bytes).members() {
            let field = match member.name {
                b"jid" => &mut job.jid,
                b"queue" => &mut job.queue,
                b"class" => &mut job.class,
                b"wrapped" => &mut job.wrapped,
                b"display_class" => &mut job.display_class,
                b"args" => &mut job.args,
                b"error_class" => &mut job.error_class,
                b"error_message" => &mut job.error_message,
                b"error_backtrace" => &mut job.error_backtrace,
                b"created_at" => &mut job.created_at,
                b"failed_at" => &mut job.failed_at,
                b"retried_at" => &mut job.retried_at,
                b"retry_count" => &mut job.retry_count,
                b"dead" => &mut job.dead,
                _ => continue,
            };
            *field = Some(member.value).filter(|value| !value.is_null());
        }
        job
    }

    pub fn is_job(&self) -> bool {
        self.class.is_some() && self.args.is_some() && self.queue.is_some()
    }

    /// The job's id. A member without one is known by a hash of its bytes.
    pub fn id(&self) -> String {
        text(self.jid).unwrap_or_else(|| format!("{:016x}", HashKey::default().hash_bytes(self.bytes).0))
    }

    pub fn queue(&self) -> String {
        text(self.queue).unwrap_or_else(|| UNKNOWN.into())
    }

    /// When the job failed, if it has failed exactly once.
    pub fn only_failure(&self) -> Option<Time> {
        if self.retried_at.is_some() { None } else { time(self.failed_at) }
    }

    /// Whether the job has `dead: false`, so that Sidekiq deletes it after its last retry.
    pub fn skips_dead_set(&self) -> bool {
        self.dead.is_some_and(|dead| dead.bytes() == b"false")
    }

    pub fn job_type(&self) -> Option<String> {
        let class = text(self.display_class).or_else(|| text(self.wrapped)).or_else(|| text(self.class))?;
        if MAIL_JOBS.contains(&class.as_str())
            && let Some(args) = self.args
            && let (Some(mailer), Some(method)) = (text(args.at("/0/arguments/0")), text(args.at("/0/arguments/1")))
        {
            return Some(format!("{mailer}#{method}"));
        }
        Some(class)
    }

    pub fn details(&self, with_payload: bool) -> ListedJob {
        let is_job = self.is_job();
        let unreadable = (!is_job).then(|| "Sidekiq could not read the job's JSON".to_owned());
        ListedJob {
            job_type: self.job_type(),
            error_class: text(self.error_class),
            message: text(self.error_message).or(unreadable),
            stack: self.error_backtrace.and_then(backtrace),
            attempts: self.retry_count.and_then(integer).and_then(|count| count.checked_add(1)?.try_into().ok()),
            enqueued_at: time(self.created_at),
            first_failed_at: time(self.failed_at),
            payload: if with_payload { self.bytes.to_vec() } else { Vec::new() },
            obstacle: (!is_job).then_some(NOT_A_JOB),
        }
    }

    /// The job as Sidekiq's own retry would push it, with the replay's id added. Returns `None` if it is no job.
    ///
    /// Every other field keeps its bytes, because decoding and encoding would change large numbers.
    pub fn for_replay(&self, replay_id: &str, now: Time) -> Option<Vec<u8>> {
        if !self.is_job() || serde_json::from_slice::<IgnoredAny>(self.bytes).is_err() {
            return None;
        }
        let mut rewritten = b"{".to_vec();
        for member in Json::new(self.bytes).members().filter(|member| !member.is_named(REPLAY_FIELD)) {
            let old_integer = integer(member.value);
            let new_value = match member.name {
                b"retry_count" => old_integer.map(|count| count.saturating_sub(1).to_string()),
                // The new time has the unit of the old one.
                b"enqueued_at" if old_integer == time(Some(member.value)).map(Time::millis) => {
                    Some(now.millis().to_string())
                }
                b"enqueued_at" => Some(format!("{:.3}", now.millis() as f64 / 1000.0)),
                _ => None,
            };
            let value = new_value.as_ref().map_or(member.value.bytes(), String::as_bytes);
            rewritten.extend([b"\"", member.name, b"\":", value, b","].concat());
        }
        rewritten.extend(format!("\"{REPLAY_FIELD}\":\"{replay_id}\"}}").bytes());
        Some(rewritten)
    }
}

/// Reads a backtrace: a JSON array of lines, or such an array in zlib and Base64. Ruby's Marshal format is left out.
fn backtrace(stored: Json<'_>) -> Option<String> {
    let join = |lines: Json<'_>| {
        let lines: Vec<_> = lines.items().filter_map(Json::scalar).collect();
        (!lines.is_empty()).then(|| lines.join("\n"))
    };
    if stored.is_array() {
        return join(stored);
    }
    let compressed = BASE64_STANDARD.decode(stored.string()?.replace('\n', "")).ok()?;
    let lines = miniz_oxide::inflate::decompress_to_vec_zlib_with_limit(&compressed, MAX_BACKTRACE_BYTES).ok()?;
    join(Json::new(&lines))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn replayed(job: &str) -> Option<String> {
        let rewritten = SidekiqJob::parse(job.as_bytes()).for_replay("r-1", Time::from_millis(1_800_000_000_500))?;
        String::from_utf8(rewritten).ok()
    }

    #[test]
    fn a_replay_changes_only_the_count_and_the_time_in_its_own_unit() {
        let start = r#"{"class":"A","queue":"q","args":[12345678901234567890123,[],{"retry_count":1.10}]"#;
        assert_eq!(
            replayed(&format!(r#"{start},"retry_count":25,"enqueued_at":1798894389.07,"dlqd_replay":"old"}}"#))
                .unwrap(),
            format!(r#"{start},"retry_count":24,"enqueued_at":1800000000.500,"dlqd_replay":"r-1"}}"#)
        );
        assert_eq!(
            replayed(&format!(r#"{start},"enqueued_at":1798894389075}}"#)).unwrap(),
            format!(r#"{start},"enqueued_at":1800000000500,"dlqd_replay":"r-1"}}"#)
        );
        for broken in ["", "oops", "[1]", r#"{"class":"A"}"#, &format!("{start},oops}}")] {
            assert_eq!(replayed(broken), None, "{broken}");
        }
    }

    #[test]
    fn a_backtrace_that_inflates_without_end_is_left_out() {
        let stored = |lines: &str| {
            let compressed = miniz_oxide::deflate::compress_to_vec_zlib(lines.as_bytes(), 1);
            backtrace(Json::new(format!("\"{}\\n\"", BASE64_STANDARD.encode(compressed)).as_bytes()))
        };
        assert_eq!(stored(r#"["a.rb:1","b.rb:2"]"#).unwrap(), "a.rb:1\nb.rb:2");
        assert_eq!(stored(&format!("[\"{}\"]", "a".repeat(MAX_BACKTRACE_BYTES))), None);
        assert_eq!(stored("\u{4}\u{8}[\u{6}"), None);
    }
}
