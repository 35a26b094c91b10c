//! Judges words that are only letters.

use super::token::{Shape, Token};
use super::{Link, Writer};
use crate::causes::lexicon::{self, Roles, is_random};

const MAX_NAME_TOKENS: usize = 12;

impl Writer<'_> {
    pub(super) fn lower(&mut self, token: Token) {
        let is_letter = token.end - token.start == 1;
        let is_quote_prefix = self.ahead(1).is_some_and(|next| !next.is_spaced && matches!(next.shape, Shape::Open(_)));
        if is_letter && is_quote_prefix {
            self.space();
            self.at += 1;
            return;
        }
        let is_character =
            is_letter && matches!(self.lead_word(), "Character" | "character" | "token") && self.ends_phrase(1);
        let is_value =
            is_character || self.is_stranger(token) || self.is_part_of_value(token) || self.is_value_slot(token);
        self.keep_if(!is_value, token);
    }

    /// The "acme" of "tenant acme is suspended".
    fn is_stranger(&self, token: Token) -> bool {
        if token.roles.has(Roles::KNOWN) || !self.is_instance_slot() {
            return false;
        }
        match self.ahead(1) {
            // It labels the value that follows.
            Some(Token { shape: Shape::Number | Shape::Mark(b'=' | b'(') | Shape::Open(_), is_spaced, .. }) => {
                self.lead.link != Link::Space || is_spaced && self.shape_ahead(1) == Some(Shape::Mark(b'('))
            }
            Some(next) if next.roles.has(Roles::KNOWN) && self.text(next).ends_with(['d', 's']) => true,
            _ => self.ends_phrase(1),
        }
    }

    /// Capitals in mid-sentence are a name, unless they spell ordinary words such as "Service Unavailable".
    pub(super) fn capital(&mut self, token: Token) {
        if self.is_part_of_value(token) {
            return self.gap(1);
        }
        let len = self.name_len();
        if self.is_name(&self.tokens[self.at..self.at + len]) { self.gap(len) } else { self.keep(token) }
    }

    fn is_name(&self, run: &[Token]) -> bool {
        let first = run[0];
        let is_long = run.len() > 1;
        let is_known = first.roles.has(Roles::KNOWN) && !(is_long && matches!(self.text(first), "Will" | "May"));
        let strangers =
            run.iter().filter(|token| !token.roles.has(Roles::KNOWN) && token.shape != Shape::Number).count();
        if run.iter().any(|token| token.roles.has(Roles::FAULT)) && (is_known || strangers < 2) {
            return false;
        }
        if self.is_value_slot(first) || self.follows_refusal() && self.ends_phrase(run.len()) {
            return true;
        }
        let is_instance = self.is_instance_slot();
        let is_label = self.lead.link == Link::Loose && self.shape_ahead(1) == Some(Shape::Mark(b':'));
        let starts_sentence =
            matches!(self.lead.link, Link::Start | Link::Colon) && !is_instance || self.out.is_empty() || is_label;
        if is_known {
            let is_title = first.roles.has(Roles::ENTITY | Roles::GRAMMAR) || starts_sentence;
            return is_long && !is_title && (strangers > 0 || is_instance);
        }
        if self.is_german() {
            // Every noun has a capital, and a sentence may start with an adjective and a noun.
            let is_subject = self.ahead(run.len()).is_some_and(|next| self.text(next) == "hat");
            let is_addressee = matches!(self.lead_word(), "an" | "von") && self.lead.link == Link::Space;
            return is_long
                && (is_instance
                    || is_addressee
                    || is_subject
                    || strangers > 1 && !(starts_sentence && run.len() == 2));
        }
        is_long || !starts_sentence && !self.wants_name() && !self.wants_code()
    }

    /// How many tokens the capitalised words from here take, with "van", initials and model numbers.
    fn name_len(&self) -> usize {
        let is_initial = |token: Token| token.shape == Shape::Upper && token.end - token.start == 1;
        let mut len = 1;
        for (count, &token) in self.tokens[self.at..].iter().enumerate().take(MAX_NAME_TOKENS).skip(1) {
            let previous = self.tokens[self.at + count - 1];
            let is_bridged = previous.shape == Shape::Lower;
            match token.shape {
                Shape::Capital
                    if is_bridged
                        && (token.roles.has(Roles::ENTITY)
                            || self.is_german() && len == 1 && self.lead.is(Roles::GERMAN)) =>
                {
                    break;
                }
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
                Shape::Mark(b'.') if is_initial(previous) => {}
                _ => break,
            }
        }
        len
    }

    fn is_german(&self) -> bool {
        let near = &self.tokens[self.at.saturating_sub(24)..self.tokens.len().min(self.at + 24)];
        near.iter().any(|token| token.roles.has(Roles::GERMAN) && token.shape != Shape::Upper)
    }

    /// Short capitals are a currency or a country; longer ones an error code, unless the lead says otherwise.
    pub(super) fn upper(&mut self, token: Token) {
        let word = self.text(token);
        let is_errno = word.len() >= 5 && word.starts_with('E') && !self.lead.is(Roles::ENTITY);
        if is_errno && self.lead.link != Link::Assignment {
            return self.keep(token);
        }
        if self.is_part_of_value(token) || self.is_value_slot(token) {
            return self.gap(1);
        }
        let is_long_word = |token: Option<&Token>| {
            token.is_some_and(|token| token.shape == Shape::Upper && token.end - token.start > 3)
        };
        let is_in_keywords =
            is_long_word(self.tokens.get(self.at + 1)) || is_long_word(self.tokens.get(self.at.wrapping_sub(1)));
        let is_kept = match word.len() {
            _ if self.wants_code() || self.wants_name() => true,
            1 => self.out.is_empty() && word == "A",
            2 | 3 => token.roles.has(Roles::ACRONYM) || token.roles.has(Roles::KNOWN) && is_in_keywords,
            _ => token.roles.has(Roles::KNOWN) || !self.is_instance_slot(),
        };
        self.keep_if(is_kept, token);
    }

    pub(super) fn camel(&mut self, token: Token) {
        let word = self.text(token);
        let is_id = !token.roles.has(Roles::KNOWN) && is_random(word.as_bytes()) && !self.wants_name();
        if is_id || self.is_value_slot(token) || self.is_part_of_value(token) {
            return self.gap(1);
        }
        self.put_name(word, token.roles);
    }

    /// As a lead, `statusCode` counts as "status code".
    pub(super) fn put_name(&mut self, name: &str, roles: Roles) {
        let is_key = matches!(self.shape_ahead(1), Some(Shape::Mark(b':' | b'=') | Shape::Number));
        let (prior, last) = if is_key { key_roles(name) } else { Default::default() };
        self.put(name, roles | last, 1);
        self.lead.prior = prior;
    }
}

/// `Smith-Jones`
pub fn is_double_name(word: &str) -> bool {
    word.starts_with(char::is_uppercase)
        && word.contains(char::is_lowercase)
        && word.chars().all(|c| c.is_alphabetic() || c == '-' || c == '\'')
}

/// The roles of the last two words of a name such as `error_code` or `zipCode`.
pub fn key_roles(name: &str) -> (Roles, Roles) {
    let is_one_word = |a: &u8, b: &u8| {
        a.is_ascii_alphabetic() && (b.is_ascii_lowercase() || a.is_ascii_uppercase() && b.is_ascii_uppercase())
    };
    let mut words = name.as_bytes().chunk_by(is_one_word).filter(|word| word[0].is_ascii_alphabetic());
    let last = words.next_back().map(lexicon::roles).unwrap_or_default();
    (words.next_back().map(lexicon::roles).unwrap_or_default(), last)
}
