//! Guesses which fields of a hand-written dead letter hold the error, the origin and the other facts.
//!
//! The hard part is that business payloads have fields such as `reason` and `message` too. So each possible error gets
//! points for its own name, and more points for other signs that the message was written as a dead letter.

use std::sync::LazyLock;

use bstr::ByteSlice;
use regex::bytes::Regex;

use super::clues::Clue;
use super::vocabulary::FieldRole::{self, *};
use super::{Field, FieldValues};

/// The points that a field needs to be taken as the error. `error` has them alone, and `reason` needs one more sign.
const ENOUGH_POINTS: u8 = 2;
/// How much of a text is searched for the wording of an error. The wording comes early, and a search costs time.
const SEARCHED_BYTES: usize = 200;
/// A longer job type is more likely a sentence.
const MAX_JOB_TYPE_BYTES: usize = 100;
/// The fields with which the data of one job refers to another job.
const JOB_FIELDS: [&[u8]; 4] = [b"jobId", b"jobName", b"originalJobId", b"originalJobName"];

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("a fixed pattern compiles")
}

/// Wording that programs use and people do not.
static PROGRAM_ERROR: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?-u)\w(Error|Exception)\b|\bError: |\bE(CONN|TIMEDOUT|NOTFOUND)|(?i:connection re(fused|set)|timed out|cannot read propert)",
    )
});
/// A text that only says that the retries ran out, or a constant such as `PROCESSING_FAILED`.
static SAYS_LITTLE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?-u)^[\w.-]*$|(?i:^[\w ]{0,20}(retr|attempt)[\w ]{0,12}(exceeded|exhausted|reached)\W*$|^(exceeded |exhausted )?max[\w ]{0,20}$|^processing (failed|error)$)",
    )
});
/// The type of a business event that reports a failure, such as `PaymentFailed`.
static FAILURE_EVENT: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?i-u)fail|error|reject|declin|cancel|refund"));

/// How sure it is that the body was written as a dead letter, apart from its error.
pub struct BodySigns {
    points: u8,
    /// A name such as `originalTopic` or `dlqReason` leaves no doubt.
    pub is_proven: bool,
    /// The body is a log event or reports a business failure, so an error in it is its normal content.
    is_about_errors: bool,
    has_payload: bool,
    has_failed_status: bool,
}

impl BodySigns {
    /// Weighs the clues. `holds_jobs` says that the body is the data of a job, as on BullMQ.
    pub fn of(clues: &[Clue<'_>], holds_jobs: bool) -> Self {
        let body = || clues.iter().filter(|clue| clue.is_in_body() && !clue.found.value.is_blank());
        let mut is_present = [false; Unknown as usize + 1];
        for clue in body().filter(|clue| !clue.meaning.has_unknown_prefix) {
            is_present[clue.role() as usize] = true;
        }
        let has = |roles: &[FieldRole]| roles.iter().any(|&role| is_present[role as usize]);
        let has_original =
            body().any(|clue| clue.meaning.says_original && matches!(clue.role(), Payload | Message | Original));
        // A job knows its own id and name. So a job whose data holds them beside an error describes another job.
        let names_job =
            |clue: &Clue<'_>| clue.depth == 0 && JOB_FIELDS.iter().any(|it| it.eq_ignore_ascii_case(clue.name));
        let describes_failed_job = holds_jobs && body().any(names_job) && has(&[ErrorText, Error, FailureReason]);
        let is_proven = describes_failed_job || body().any(Clue::proves_dead_letter);
        let signs = [
            has_original,
            has(&[FailedAt, FirstFailedAt]),
            has(&[Attempts, Retries]),
            has(&[Stack, ErrorClass]),
            has(&[Queue]) && has(&[Payload, Message, Offset]),
        ];
        let names_failure = |clue: &Clue<'_>| {
            let is_type = clue.depth == 0 && (matches!(clue.role(), JobType | Type) || clue.name == b"event");
            is_type && !clue.is_structured() && clue.text().is_some_and(|text| FAILURE_EVENT.is_match(start_of(text)))
        };
        let is_failed = |text: &[u8]| text.eq_ignore_ascii_case(b"failed") || text.eq_ignore_ascii_case(b"error");
        Self {
            points: if is_proven { ENOUGH_POINTS } else { signs.into_iter().map(u8::from).sum() },
            is_proven,
            is_about_errors: !is_proven && !has_original && (has(&[LogLevel]) || body().any(names_failure)),
            has_payload: has_original || has(&[Payload]),
            has_failed_status: body().any(|clue| clue.role() == Status && clue.text().is_some_and(is_failed)),
        }
    }

    /// Whether there are enough points to believe that the field describes the failure.
    pub fn accepts(&self, clue: &Clue<'_>) -> bool {
        let Some(own_points) = self.own_points(clue) else { return false };
        if !clue.is_in_body() || clue.meaning.says_dead_letter {
            return own_points > 0;
        }
        let points = own_points + self.points;
        let reads_like_error = || clue.text().is_some_and(|text| PROGRAM_ERROR.is_match(start_of(text)));
        !self.is_about_errors && (points >= ENOUGH_POINTS || (points + 1 == ENOUGH_POINTS && reads_like_error()))
    }

    /// The points for the field's own name. `None` if it cannot describe a failure.
    fn own_points(&self, clue: &Clue<'_>) -> Option<u8> {
        let is_marked = clue.meaning.says_dead_letter;
        let is_qualified = clue.meaning.has_unknown_prefix && !is_marked;
        let is_sentence = || !clue.is_structured() && !clue.meaning.says_original && !is_qualified;
        let points = match clue.role() {
            ErrorText | Error if !is_qualified => 2,
            ErrorText | Error | FailureReason | ErrorClass => 1,
            // A technology stack is no stack trace.
            Stack if clue.name != b"stack" || self.points > 1 || clue.text().is_some_and(has_lines) => 1,
            Reason | ErrorCode if !is_qualified => 1,
            Message | Details if is_sentence() && (is_marked || self.has_failed_status) && clue.is_in_body() => 1,
            // Beside a payload, `message` is not the message that failed.
            Message | Details if is_sentence() && self.has_payload => 0,
            _ => return None,
        };
        let is_list_of_lines = clue.role() == Stack && clue.found.value.json().items().next().is_some();
        let is_json_header = !clue.is_in_body() && clue.found.value.json().is_object();
        ((clue.text().is_some() || is_list_of_lines) && !is_json_header).then_some(points)
    }
}

fn has_lines(text: &[u8]) -> bool {
    text.contains_str("\\n") || text.contains(&b'\n')
}

fn start_of(text: &[u8]) -> &[u8] {
    &text[..text.len().min(SEARCHED_BYTES)]
}

/// Chooses a value for each field but the payload.
pub fn choose<'a>(clues: &[Clue<'a>], signs: &BodySigns) -> FieldValues<'a> {
    let mut values = FieldValues::default();
    let accepted: Vec<_> = clues.iter().filter(|clue| signs.accepts(clue)).collect();
    let first_accepted = |role| accepted.iter().find(|clue| clue.role() == role).map(|clue| clue.found);
    values[Field::Error] = best_error(&accepted, signs).map(|clue| clue.found);
    values[Field::ErrorClass] = first_accepted(ErrorClass);
    values[Field::Stack] = first_accepted(Stack);

    let body_has_error = accepted.iter().any(|clue| clue.is_in_body());
    let headers_have_error = accepted.iter().any(|clue| !clue.is_in_body());
    // The first clue for a field wins, and `originalTopic` must outrank `topic`.
    let explicit = clues.iter().filter(|clue| clue.meaning.says_original);
    for clue in explicit.chain(clues.iter().filter(|clue| !clue.meaning.says_original)) {
        let is_dead_letter = if clue.is_in_body() { body_has_error || signs.is_proven } else { headers_have_error };
        if let Some(field) = field_of(clue, is_dead_letter) {
            values[field].get_or_insert(clue.found);
        }
    }
    values
}

/// The most informative of the fields that describe the failure.
fn best_error<'c, 'a>(accepted: &[&'c Clue<'a>], signs: &BodySigns) -> Option<&'c Clue<'a>> {
    let by_name = [ErrorText, Error, FailureReason, Reason, Message, Details, ErrorCode];
    let mut candidates = accepted.iter().copied().filter(|clue| by_name.contains(&clue.role())).peekable();
    let first = candidates.next()?;
    if candidates.peek().is_none() {
        return Some(first);
    }
    // The smallest rank wins, and `false` is smaller than `true`.
    let rank = |clue: &&Clue<'_>| {
        let says_little = clue.text().is_some_and(|text| SAYS_LITTLE.is_match(start_of(text)));
        let may_be_business = clue.is_in_body() && !clue.meaning.says_dead_letter && !signs.has_payload;
        (says_little, may_be_business, by_name.iter().position(|&role| role == clue.role()))
    };
    [first].into_iter().chain(candidates).min_by_key(rank)
}

/// The field that a clue gives, other than the error. `is_dead_letter` says that its part of the message has one.
fn field_of(clue: &Clue<'_>, is_dead_letter: bool) -> Option<Field> {
    let meaning = clue.meaning;
    if (meaning.has_unknown_prefix && !meaning.says_dead_letter) || clue.found.value.is_blank() {
        return None;
    }
    if clue.role() == JobType || (meaning.says_original && matches!(clue.role(), Type | Name) && is_dead_letter) {
        return is_job_type(clue.text()?).then_some(Field::JobType);
    }
    // A lone `source_topic` header may be the application's own, but `original-topic` is about a failure.
    let is_explicit = || clue.proves_dead_letter() && !clue.name.to_ascii_lowercase().contains_str("source");
    let is_retry_header = clue.role() == Retries && !clue.is_in_body();
    if !is_dead_letter && !is_retry_header && !is_explicit() {
        return None;
    }
    Some(match clue.role() {
        // `dlqTopic` names the dead letter queue itself.
        Queue if clue.text().is_some() && (meaning.says_original || clue.depth > 0 || !meaning.says_dead_letter) => {
            Field::Origin
        }
        Exchange => Field::Exchange,
        RoutingKey => Field::RoutingKey,
        Partition => Field::Partition,
        Offset => Field::Offset,
        // A bare `group` or `groupId` is as likely to be the application's own.
        Group if meaning.says_original || clue.name.to_ascii_lowercase().contains_str("consumer") => Field::Group,
        Key if meaning.says_original && !clue.is_in_body() => Field::Key,
        FailedAt => Field::FailedAt,
        Time if meaning.says_original => Field::EnqueuedAt,
        Time if meaning.says_dead_letter => Field::FailedAt,
        FirstFailedAt => Field::FirstFailedAt,
        Attempts => Field::Attempts,
        Retries => Field::Retries,
        Id if meaning.says_original || clue.name.eq_ignore_ascii_case(b"jobid") => Field::Id,
        _ => return None,
    })
}

/// Whether the text could be the name of a job type.
pub fn is_job_type(text: &[u8]) -> bool {
    (1..=MAX_JOB_TYPE_BYTES).contains(&text.len()) && !text.contains(&b' ') && !text.starts_with(b"{")
}
