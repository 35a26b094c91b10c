//! Judges plain words and numbers.

use super::token::{Shape, Token};
use super::{Link, Writer};
use crate::causes::chars::looks_random;
use crate::causes::lexicon::{self, Roles};

/// Ports from here up are mostly the client's own, and differ with each connection.
const FIRST_EPHEMERAL_PORT: u32 = 32768;
const HTTP_STATUSES: [u32; 24] = [
    301, 302, 400, 401, 402, 403, 404, 405, 408, 409, 410, 412, 413, 415, 422, 423, 429, 500, 501, 502, 503, 504, 520,
    529,
];

impl Writer<'_> {
    /// The lead asks for the name of a column, a property or the like.
    pub(super) fn wants_name(&self) -> bool {
        let lead = self.lead;
        // "user named", "tenant key" and "unknown event type" lead to values.
        let is_of_thing = lead.prior.has(Roles::ENTITY)
            && !lead.prior.has(Roles::NAMING)
            && (lead.is(Roles::ENTITY) && lead.rejected > 0 || self.previous() == "named");
        lead.is(Roles::NAMING) && !is_of_thing
    }

    /// The lead asks for an error code or a status; "coupon code" does not.
    pub(super) fn wants_code(&self) -> bool {
        let is_of_thing =
            self.lead.prior.has(Roles::ENTITY) && !self.lead.prior.has(Roles::CODE) && !self.lead.is(Roles::ENTITY);
        self.lead.is(Roles::CODE) && !is_of_thing
    }

    /// The token is the last of its phrase.
    fn ends_phrase(&self) -> bool {
        match self.shape_ahead(1) {
            None | Some(Shape::Close) => true,
            Some(Shape::Mark(mark)) => mark != b'=' && mark != b'#',
            _ => self.roles_ahead(1).has(Roles::GRAMMAR | Roles::FAULT),
        }
    }

    /// The lead alone makes this token a value, whatever word it is.
    pub(super) fn is_value_slot(&self, token: Token) -> bool {
        let lead = self.lead;
        if token.roles.has(Roles::FAULT | Roles::GRAMMAR) || self.shape_ahead(1) == Some(Shape::Mark(b'=')) {
            return false;
        }
        let is_thing = lead.is(Roles::ENTITY) || lead.is(Roles::CODE) && !self.wants_code();
        match lead.link {
            Link::Assignment => !(self.wants_name() || self.wants_code() || lead.is(Roles::PROSE | Roles::FAULT)),
            Link::Colon if self.wants_name() => false,
            // "unknown status: archived" and "user not found: jdoe"
            Link::Colon => {
                self.ends_phrase()
                    && (lead.rejected > 1 && (is_thing || lead.is(Roles::LITERAL)) || self.follows_not_found())
            }
            _ => false,
        }
    }

    fn follows_not_found(&self) -> bool {
        let Some(said) =
            ["not found:", "already exists:", "does not exist:"].iter().find_map(|end| self.out.strip_suffix(end))
        else {
            return false;
        };
        let subject = said.trim_end().rsplit(' ').next().unwrap_or_default();
        lexicon::roles(subject.as_bytes()).has(Roles::ENTITY)
    }

    /// The lead makes this token a value if it is no ordinary word.
    pub(super) fn is_instance_slot(&self) -> bool {
        let lead = self.lead;
        let is_thing = lead.is(Roles::ENTITY) || lead.is(Roles::CODE) && !self.wants_code();
        match lead.link {
            Link::Space => {
                (is_thing
                    || lead.is(Roles::OWNER | Roles::LITERAL) && !lead.is(Roles::GRAMMAR)
                    || lead.is(Roles::OWNER))
                    && !self.wants_name()
            }
            Link::Colon => (is_thing || lead.is(Roles::LITERAL)) && self.ends_phrase() && !self.wants_name(),
            _ => false,
        }
    }

    /// A unit, month or weekday next to a number.
    fn is_part_of_value(&self, token: Token) -> bool {
        let is_beside_number = || {
            self.gap_end.is_some()
                || [1, 2].iter().any(|&count| {
                    matches!(self.shape_ahead(count), Some(Shape::Number | Shape::Compound))
                        || self.roles_ahead(count).has(Roles::DATE)
                })
        };
        token.roles.has(Roles::UNIT) && self.follows_gap()
            || token.roles.has(Roles::DATE) && token.shape != Shape::Lower && is_beside_number()
    }

    pub(super) fn lower(&mut self, token: Token) {
        let is_label = matches!(self.shape_ahead(1), Some(Shape::Number | Shape::Mark(b'=' | b'(') | Shape::Open(_)))
            && self.lead.link == Link::Space;
        let is_stranger = !token.roles.has(Roles::KNOWN)
            && self.is_instance_slot()
            && !is_label
            && (self.ends_phrase()
                || self.roles_ahead(1).has(Roles::KNOWN) && self.is_verb_ahead()
                || self.lead.is(Roles::OWNER) && self.site.has_frame);
        let is_bytes_prefix = token.end - token.start == 1
            && self.ahead(1).is_some_and(|next| !next.is_spaced && matches!(next.shape, Shape::Open(_)));
        if is_bytes_prefix {
            self.space();
            self.at += 1;
            return;
        }
        let is_value =
            is_stranger || self.is_part_of_value(token) || self.is_value_slot(token) || self.is_refused_word(token);
        self.keep_if(!is_value, token);
    }

    fn is_verb_ahead(&self) -> bool {
        self.ahead(1).is_some_and(|next| self.text(next).ends_with("ed") || self.text(next).ends_with('s'))
    }

    /// "unsupported currency gold" ends in a value; "invalid user id" does not.
    fn is_refused_word(&self, token: Token) -> bool {
        let is_refusal = || {
            ["nknown ", "nsupported ", "nrecognized ", "nhandled ", "o such "]
                .iter()
                .any(|word| self.out[self.base..].contains(word))
        };
        let has_role = token.roles.without(Roles::KNOWN) != Roles::default();
        self.lead.rejected > 1
            && self.lead.link == Link::Space
            && self.lead.is(Roles::ENTITY)
            && !has_role
            && !self.wants_name()
            && self.ends_phrase()
            && is_refusal()
    }

    /// Capitals in mid-sentence are a name, unless they spell ordinary words such as "Service Unavailable".
    pub(super) fn capital(&mut self, token: Token) {
        if self.is_part_of_value(token) {
            return self.gap(1);
        }
        let len = self.name_len();
        let run = &self.tokens[self.at..self.at + len];
        let is_known = |token: &Token| token.roles.has(Roles::KNOWN);
        let strangers = run.iter().filter(|token| !is_known(token) && token.shape != Shape::Number).count();
        let has_fault = run.iter().any(|token| token.roles.has(Roles::FAULT));
        let is_value_slot = self.is_value_slot(token)
            || self.lead.link == Link::Colon && len > 1 && self.lead.rejected > 1 && self.lead.is(Roles::ENTITY);
        let starts_sentence = matches!(self.lead.link, Link::Start | Link::Colon) && !self.is_instance_slot()
            || self.out.len() == self.base
            || self.shape_ahead(1) == Some(Shape::Mark(b':')) && self.lead.link == Link::Loose;
        let is_name = if has_fault && (is_known(&token) || strangers < 2) {
            false
        } else if is_value_slot {
            true
        } else if is_known(&token) {
            let is_title = token.roles.has(Roles::ENTITY | Roles::GRAMMAR) || starts_sentence;
            !is_title && len > 1 && (strangers > 0 || self.is_instance_slot())
        } else if len > 1 {
            // A German sentence may start with an adjective and a noun.
            !(self.is_german() && (starts_sentence && len == 2 && !self.is_person_verb(2) || strangers < 2))
        } else {
            !starts_sentence && !self.wants_name() && !self.wants_code() && !self.is_german()
        };
        if is_name { self.gap(len) } else { self.keep(token) }
    }

    /// How many tokens the capitalised words from here take, with "van", initials and model numbers.
    fn name_len(&self) -> usize {
        let mut len = 1;
        for count in 1..12 {
            let Some(token) = self.ahead(count) else { break };
            let is_initial = |token: Token| token.shape == Shape::Upper && token.end - token.start == 1;
            match token.shape {
                Shape::Capital if token.is_spaced && !(token.roles.has(Roles::GRAMMAR) && count > len) => {
                    len = count + 1
                }
                Shape::Compound if token.is_spaced && is_double_name(self.text(token)) => len = count + 1,
                Shape::Lower if token.roles.has(Roles::PARTICLE) => {}
                Shape::Upper
                    if token.is_spaced
                        && (is_initial(token) || self.shape_ahead(count + 1) == Some(Shape::Capital)) => {}
                Shape::Number if len > 1 && token.end - token.start <= 2 => {}
                Shape::Mark(b'&') => {}
                Shape::Mark(b'.') if self.ahead(count - 1).is_some_and(is_initial) => {}
                _ => break,
            }
        }
        len
    }

    fn is_german(&self) -> bool {
        let near = &self.tokens[self.at.saturating_sub(24)..self.tokens.len().min(self.at + 24)];
        near.iter().any(|token| token.roles.has(Roles::GERMAN) && self.text(*token) != "MIT")
    }

    fn is_person_verb(&self, count: usize) -> bool {
        self.ahead(count).is_some_and(|token| self.text(token) == "hat")
    }

    /// Short capitals are a currency or a country; longer ones an error code, unless the lead says otherwise.
    pub(super) fn upper(&mut self, token: Token) {
        let word = self.text(token);
        let is_errno = word.len() >= 5 && word.starts_with('E') && !self.lead.is(Roles::ENTITY);
        let is_known = token.roles.has(Roles::KNOWN)
            && word.len() > 1
            && !(word.len() <= 3
                && (self.follows_gap()
                    && !token.roles.has(Roles::FAULT)
                    && self.previous().ends_with(|last: char| last.is_ascii_digit())
                    && self.ends_phrase()
                    || self.is_code_of_thing(token)));
        let is_value = self.is_part_of_value(token)
            || self.is_value_slot(token)
            || self.is_refused_word(token)
            || !is_known
                && !is_errno
                && !self.wants_code()
                && !self.wants_name()
                && (word.len() <= 3 || self.is_instance_slot());
        self.keep_if(!is_value || is_errno && self.lead.link != Link::Assignment, token);
    }

    /// "country IN" and "currency TRY" only look like words.
    fn is_code_of_thing(&self, token: Token) -> bool {
        let is_shouting = self.at > 0 && self.tokens[self.at - 1].shape == Shape::Upper;
        !is_shouting
            && self.ends_phrase()
            && self.text(token) != "ID"
            && (token.end - token.start == 2 && self.lead.link != Link::Start
                || matches!(self.previous(), "currency" | "country" | "to" | "from"))
    }

    pub(super) fn camel(&mut self, token: Token) {
        let word = self.text(token);
        let is_random = !token.roles.has(Roles::KNOWN) && looks_random(word.as_bytes()) && !self.wants_name();
        if is_random || self.is_value_slot(token) || self.is_part_of_value(token) {
            return self.gap(1);
        }
        self.put_name(word, token.roles);
    }

    /// As a lead, `statusCode` counts as "status code".
    pub(super) fn put_name(&mut self, name: &str, roles: Roles) {
        let (prior, last) = key_roles(name);
        let is_key = matches!(self.shape_ahead(1), Some(Shape::Mark(b':' | b'=') | Shape::Number));
        self.put(name, if is_key { roles | last } else { roles }, 1);
        self.lead.prior = prior;
    }

    pub(super) fn number(&mut self, token: Token) {
        let digits = self.text(token);
        let is_kept = digits.len() <= 6
            && self.is_code(digits)
            && !(self.roles_ahead(1).has(Roles::UNIT)
                || self.shape_ahead(1) == Some(Shape::Cjk) && !self.wants_code() && !self.lead.is(Roles::REPLY));
        self.keep_if(is_kept, token);
    }

    fn is_code(&self, digits: &str) -> bool {
        let number: u32 = digits.parse().unwrap_or(0);
        let (lead, said) = (self.lead, &self.out[self.base..]);
        let is_status = digits.len() == 3 && (300..600).contains(&number);
        if self.wants_code() {
            let word = said.trim_end_matches([' ', ':', '=', '"', '\'']);
            return match () {
                () if word.ends_with("ort") => number < FIRST_EPHEMERAL_PORT,
                // "expected 3 items", and Jackson's "character ('<' (code 60))".
                () if word.ends_with("xpected") || word.ends_with("… (code") && said.contains("haracter") => false,
                () => true,
            };
        }
        if digits.len() < 3 && !said.is_empty() {
            return false;
        }
        let next = self.ahead(1);
        let is_counting = next.is_some_and(|next| {
            next.shape == Shape::Lower
                && !next.roles.has(Roles::GRAMMAR | Roles::FAULT | Roles::REASON | Roles::CODE | Roles::REPLY)
        });
        let has_reason = next.is_some_and(|next| next.roles.has(Roles::REASON) && next.shape != Shape::Lower)
            || self.roles_ahead(2).has(Roles::REASON)
                && matches!(next.map(|next| next.shape), Some(Shape::Mark(b':' | b'-' | b'(') | Shape::Open(_)))
                && self.shape_ahead(2) == Some(Shape::Capital);
        let opens = said.trim_start_matches(['(', '[']).is_empty();
        let is_labelled_error =
            lead.link == Link::Space && ["rror", "RROR", "rror ("].iter().any(|word| said.ends_with(word));
        let follows_address = self.at >= 1
            && self.tokens[self.at.saturating_sub(3)..self.at].iter().any(|token| {
                token.shape == Shape::Url || token.shape == Shape::Compound && self.text(*token).starts_with('/')
            });
        let is_amount = said.ends_with("got") && said.contains("xpected") && !said.contains("tatus");
        match () {
            () if is_counting || is_amount => false,
            () if is_labelled_error => true,
            // A database's "23505: duplicate key" or "(1062, …", and an SMTP reply's "550 5.1.1".
            () if opens => {
                is_status
                    || digits.len() >= 4
                        && digits.len() <= 5
                        && matches!(next.map(|next| next.shape), Some(Shape::Mark(b':' | b',')))
            }
            () if !is_status => {
                (self.at >= 2 && self.previous() == ":" && self.text(self.tokens[self.at - 2]) == "]")
                    && is_port(digits)
            }
            () if has_reason && !lead.is(Roles::ENTITY) => true,
            () if lead.is(Roles::REPLY | Roles::FAULT) && !lead.is(Roles::GRAMMAR)
                || self.roles_ahead(1).has(Roles::CODE | Roles::REPLY)
                    && !self.roles_ahead(1).has(Roles::GRAMMAR)
                    && !lead.is(Roles::ENTITY)
                    && self.text(self.tokens[self.at + 1]) != "failed" =>
            {
                HTTP_STATUSES.contains(&number) || number >= 420
            }
            () => {
                (follows_address || lead.is(Roles::REPLY) || said.ends_with("]:")) && HTTP_STATUSES.contains(&number)
                    || said.ends_with("]:") && number == 443
            }
        }
    }
}

pub fn is_port(digits: &str) -> bool {
    !digits.starts_with('0') && digits.parse().is_ok_and(|port: u32| (21..FIRST_EPHEMERAL_PORT).contains(&port))
}

/// `Smith-Jones`
fn is_double_name(word: &str) -> bool {
    word.starts_with(char::is_uppercase)
        && word.contains(char::is_lowercase)
        && word.chars().all(|c| c.is_alphabetic() || c == '-' || c == '\'')
}

/// The roles of the last two words of a name such as `error_code` or `zipCode`.
pub fn key_roles(name: &str) -> (Roles, Roles) {
    let mut words = name
        .as_bytes()
        .chunk_by(|a, b| {
            a.is_ascii_alphabetic() && (b.is_ascii_lowercase() || a.is_ascii_uppercase() && b.is_ascii_uppercase())
        })
        .filter(|word| word[0].is_ascii_alphabetic());
    let last = words.next_back().map(lexicon::roles).unwrap_or_default();
    (words.next_back().map(lexicon::roles).unwrap_or_default(), last)
}
