//! Lists the fields of a message that no known framework wrote, each with what its name suggests.
//!
//! This is the first half of guessing a format. `guess` weighs the list, and `wrapper` looks in it for a payload.

use bstr::ByteSlice;

use super::message::{Located, Location, MAX_MEMBERS, MessageValue, RawMessage, USUAL_MEMBERS};
use super::vocabulary::{FieldRole, NameMeaning};

/// How many fields are listed in all. It bounds the work that one message can cause.
const MAX_CLUES: usize = 3 * MAX_MEMBERS;
/// How many objects deep a field is looked for, as in `metadata.error.message`.
const MAX_DEPTH: usize = 2;
/// RabbitMQ writes these itself. They say how a message was routed, not what went wrong in the application.
const BROKER_HEADERS: [&[u8]; 3] = [b"x-first-death-", b"x-last-death-", b"dlqd-"];

/// One field of a message.
#[derive(Clone, Copy)]
pub struct Clue<'a> {
    pub name: &'a [u8],
    pub meaning: NameMeaning,
    pub found: Located<'a>,
    /// How many objects lie around it, not counting the body. A header or a member of the body has depth 0.
    pub depth: usize,
}

impl<'a> Clue<'a> {
    pub fn role(&self) -> FieldRole {
        self.meaning.role
    }

    pub fn is_in_body(&self) -> bool {
        self.found.location.is_in_body()
    }

    /// The value's bytes if it is text that is not empty, with any escapes still in them.
    pub fn text(&self) -> Option<&'a [u8]> {
        self.found.value.raw_text().filter(|text| !text.is_empty())
    }

    /// Whether the value is an object or a list, or one that was serialized to text.
    /// In Base64, `{"` starts as `eyJ`, and gzip as `H4sI`.
    pub fn is_structured(&self) -> bool {
        let json = self.found.value.json();
        let is_json_text = |text: &[u8]| ["{", "[{", "eyJ", "H4sI"].iter().any(|start| text.starts_with_str(start));
        json.is_object() || json.is_array() || self.text().is_some_and(is_json_text)
    }

    /// Whether the name alone shows that the message is a dead letter, as `originalTopic` and `dlqReason` do.
    pub fn proves_dead_letter(&self) -> bool {
        use FieldRole::*;
        // `originalMessage` is no proof, because a reply in a chat has one too.
        let is_position = matches!(self.role(), Queue | Partition | Offset | RoutingKey | Exchange);
        self.meaning.says_dead_letter || (self.meaning.says_original && is_position)
    }
}

/// Lists the message's headers, and then the fields of its body.
pub fn collect<'a>(message: &RawMessage<'a>) -> Vec<Clue<'a>> {
    let mut clues = Vec::with_capacity(USUAL_MEMBERS);
    // The newest header of a name is the last one, and among equal clues the first one wins.
    for header in message.headers.iter().rev().take(MAX_MEMBERS) {
        if let Some(value) = header.value.as_deref()
            && !BROKER_HEADERS.iter().any(|prefix| header.name.contains_str(prefix))
        {
            let found = Located { value: MessageValue::Bytes(value), location: Location::HEADERS.then(&header.name) };
            add(&mut clues, Clue { name: &header.name, meaning: header_meaning(&header.name), found, depth: 0 });
        }
    }
    for member in message.members() {
        let found = Located { value: MessageValue::Json(member.value), location: Location::BODY.then(member.name) };
        add(&mut clues, Clue { name: member.name, meaning: NameMeaning::of(member.name), found, depth: 0 });
    }
    clues
}

/// Headers often start with the name of a company or a product, which changes nothing about an error's header.
pub fn header_meaning(name: &[u8]) -> NameMeaning {
    use FieldRole::*;
    let mut meaning = NameMeaning::of(name);
    let is_about_failure =
        matches!(meaning.role, ErrorText | Error | FailureReason | ErrorClass | ErrorCode | Stack | FailedAt | Retries);
    if is_about_failure || meaning.says_original {
        meaning.has_unknown_prefix = false;
    }
    meaning
}

/// Adds the clue, and the fields inside it if it describes an error or its context.
fn add<'a>(clues: &mut Vec<Clue<'a>>, clue: Clue<'a>) {
    use FieldRole::*;
    if clues.len() >= MAX_CLUES {
        return;
    }
    clues.push(clue);
    let is_error = matches!(clue.role(), Error | ErrorText | FailureReason | Reason);
    let is_context =
        clue.role() == Context || clue.meaning.says_dead_letter && !matches!(clue.role(), Payload | Message);
    if clue.depth >= MAX_DEPTH || !(is_error || is_context) {
        return;
    }
    let mut json = clue.found.value.json();
    let mut location = clue.found.location;
    // A list of errors has one for each attempt, and the last one was fatal.
    if is_error && let Some(last) = json.items().last() {
        json = last;
        location = location.then(b"-");
        if json.is_string() {
            let found = Located { value: MessageValue::Json(json), location };
            clues.push(Clue { found, depth: clue.depth + 1, ..clue });
        }
    }
    for member in json.members().take(MAX_MEMBERS) {
        let mut meaning = NameMeaning::of(member.name);
        meaning.says_dead_letter |= clue.meaning.says_dead_letter;
        if is_error {
            meaning.role = role_inside_error(meaning.role, clue.role());
            meaning.has_unknown_prefix |= clue.meaning.has_unknown_prefix;
        } else {
            meaning.says_original |= clue.meaning.says_original || matches!(clue.name, b"source" | b"origin");
        }
        let found = Located { value: MessageValue::Json(member.value), location: location.then(member.name) };
        add(clues, Clue { name: member.name, meaning, found, depth: clue.depth + 1 });
    }
}

/// Inside an error, `message` is the error's message and `name` is its class.
fn role_inside_error(role: FieldRole, outer: FieldRole) -> FieldRole {
    use FieldRole::*;
    match (role, outer) {
        (Message | Details | Reason, Reason | FailureReason) => outer,
        (Type | Name | Code, Reason | FailureReason) => Unknown,
        (Message, _) => ErrorText,
        (Details | Reason | FailureReason, _) => Error,
        (Type | Name, _) => ErrorClass,
        (Code, _) => ErrorCode,
        _ => role,
    }
}
