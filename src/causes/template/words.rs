//! Decides whether a template keeps a word that has only letters.
//!
//! Ordinary words are kept. Names of people, products and tenants become gaps. A name is found by its capitals, or
//! because it is not in the lexicon and follows a word such as "tenant".

use super::token::{MessageToken, TokenShape};
use super::{Separator, TemplateWriter};
use crate::causes::lexicon::{self, Roles, is_random};

/// The most tokens in the name of one person or product. It bounds the look ahead.
const MAX_NAME_TOKENS: usize = 12;

impl TemplateWriter<'_> {
    /// Handles a word in lower case.
    pub(super) fn lower(&mut self, token: MessageToken) {
        let is_letter = token.end - token.start == 1;
        let is_quote_prefix =
            self.ahead(1).is_some_and(|next| !next.is_spaced && matches!(next.shape, TokenShape::Open(_)));
        // The prefix of Python's `b'…'` is left out.
        if is_letter && is_quote_prefix {
            self.space();
            self.at += 1;
            return;
        }
        let is_character =
            is_letter && matches!(self.last_word(), "Character" | "character" | "token") && self.ends_phrase(1);
        let is_value =
            is_character || self.is_unknown_value(token) || self.is_part_of_value(token) || self.is_value_slot(token);
        self.keep_if(!is_value, token);
    }

    /// Returns whether this is an unknown word in the place of a value, as "acme" is in "tenant acme is suspended".
    fn is_unknown_value(&self, token: MessageToken) -> bool {
        if token.roles.has(Roles::KNOWN) || !self.is_instance_slot() {
            return false;
        }
        match self.ahead(1) {
            // A word before a number, `=` or an opening mark usually labels what follows, and is then kept.
            Some(MessageToken {
                shape: TokenShape::Number | TokenShape::Mark(b'=' | b'(') | TokenShape::Open(_),
                is_spaced,
                ..
            }) => {
                self.left.separator != Separator::Space
                    || is_spaced && self.shape_ahead(1) == Some(TokenShape::Mark(b'('))
            }
            // The ending suggests a verb, such as "is" or "failed", so this word is its subject.
            Some(next) if next.roles.has(Roles::KNOWN) && self.text(next).ends_with(['d', 's']) => true,
            _ => self.ends_phrase(1),
        }
    }

    /// Handles a word with a capital. Inside a sentence it starts a name, unless it is ordinary, as "Bad Gateway" is.
    pub(super) fn capital(&mut self, token: MessageToken) {
        if self.is_part_of_value(token) {
            return self.write_gap(1);
        }
        let len = self.name_len();
        if self.is_name(&self.tokens[self.at..self.at + len]) { self.write_gap(len) } else { self.keep(token) }
    }

    /// Returns whether these capitalised words are the name of a person, a product or the like.
    fn is_name(&self, run: &[MessageToken]) -> bool {
        let first = run[0];
        let is_long = run.len() > 1;
        let is_known = first.roles.has(Roles::KNOWN) && !(is_long && matches!(self.text(first), "Will" | "May"));
        let unknown_words =
            run.iter().filter(|token| !token.roles.has(Roles::KNOWN) && token.shape != TokenShape::Number).count();
        if run.iter().any(|token| token.roles.has(Roles::FAULT)) && (is_known || unknown_words < 2) {
            return false;
        }
        if self.is_value_slot(first) || self.follows_refusal() && self.ends_phrase(run.len()) {
            return true;
        }
        let is_instance = self.is_instance_slot();
        let is_label = self.left.separator == Separator::Other && self.shape_ahead(1) == Some(TokenShape::Mark(b':'));
        let starts_sentence = matches!(self.left.separator, Separator::Start | Separator::Colon) && !is_instance
            || self.template.is_empty()
            || is_label;
        if is_known {
            let is_title = first.roles.has(Roles::ENTITY | Roles::GRAMMAR) || starts_sentence;
            return is_long && !is_title && (unknown_words > 0 || is_instance);
        }
        if self.is_german() {
            // Every noun has a capital, and a sentence may start with an adjective and a noun.
            let is_subject = self.ahead(run.len()).is_some_and(|next| self.text(next) == "hat");
            let is_addressee = matches!(self.last_word(), "an" | "von") && self.left.separator == Separator::Space;
            return is_long
                && (is_instance
                    || is_addressee
                    || is_subject
                    || unknown_words > 1 && !(starts_sentence && run.len() == 2));
        }
        is_long || !starts_sentence && !self.expects_name() && !self.expects_code()
    }

    /// Returns how many tokens the capitalised words from here take up, with "van", initials and model numbers.
    fn name_len(&self) -> usize {
        let is_initial = |token: MessageToken| token.shape == TokenShape::Upper && token.end - token.start == 1;
        let mut len = 1;
        for (count, &token) in self.tokens[self.at..].iter().enumerate().take(MAX_NAME_TOKENS).skip(1) {
            let previous = self.tokens[self.at + count - 1];
            let is_linked = previous.shape == TokenShape::Lower;
            match token.shape {
                TokenShape::Capital
                    if is_linked
                        && (token.roles.has(Roles::ENTITY)
                            || self.is_german() && len == 1 && self.left.is(Roles::GERMAN)) =>
                {
                    break;
                }
                TokenShape::Capital if token.is_spaced && !(token.roles.has(Roles::GRAMMAR) && count > len) => {
                    len = count + 1
                }
                TokenShape::Compound if token.is_spaced && is_double_name(self.text(token)) => len = count + 1,
                TokenShape::Lower if token.roles.has(Roles::PARTICLE) => {}
                TokenShape::Upper
                    if token.is_spaced
                        && (is_initial(token) || self.shape_ahead(count + 1) == Some(TokenShape::Capital)) => {}
                TokenShape::Number if len > 1 && token.end - token.start <= 2 => {}
                TokenShape::Mark(b'&') => {}
                TokenShape::Mark(b'.') if is_initial(previous) => {}
                _ => break,
            }
        }
        len
    }

    /// Returns whether a common German word is near. German capitalises every noun, so a capital does not show a name.
    fn is_german(&self) -> bool {
        let near = &self.tokens[self.at.saturating_sub(24)..self.tokens.len().min(self.at + 24)];
        near.iter().any(|token| token.roles.has(Roles::GERMAN) && token.shape != TokenShape::Upper)
    }

    /// Handles a word in capitals. A short one is usually a currency or a country, and a longer one an error code.
    pub(super) fn upper(&mut self, token: MessageToken) {
        let word = self.text(token);
        let is_errno = word.len() >= 5 && word.starts_with('E') && !self.left.is(Roles::ENTITY);
        if is_errno && self.left.separator != Separator::Assignment {
            return self.keep(token);
        }
        if self.is_part_of_value(token) || self.is_value_slot(token) {
            return self.write_gap(1);
        }
        let is_long_word = |token: Option<&MessageToken>| {
            token.is_some_and(|token| token.shape == TokenShape::Upper && token.end - token.start > 3)
        };
        let is_in_keywords =
            is_long_word(self.tokens.get(self.at + 1)) || is_long_word(self.tokens.get(self.at.wrapping_sub(1)));
        let is_kept = match word.len() {
            _ if self.expects_code() || self.expects_name() => true,
            1 => self.template.is_empty() && word == "A",
            2 | 3 => token.roles.has(Roles::ACRONYM) || token.roles.has(Roles::KNOWN) && is_in_keywords,
            _ => token.roles.has(Roles::KNOWN) || !self.is_instance_slot(),
        };
        self.keep_if(is_kept, token);
    }

    /// Handles a word in camel case, which is a name in the program unless it looks random.
    pub(super) fn camel(&mut self, token: MessageToken) {
        let word = self.text(token);
        let is_id = !token.roles.has(Roles::KNOWN) && is_random(word.as_bytes()) && !self.expects_name();
        if is_id || self.is_value_slot(token) || self.is_part_of_value(token) {
            return self.write_gap(1);
        }
        self.write_name(word, token.roles);
    }

    /// Writes a name in the program. Before a value, a key such as `statusCode` has the roles of "status code".
    pub(super) fn write_name(&mut self, name: &str, roles: Roles) {
        let is_key = matches!(self.shape_ahead(1), Some(TokenShape::Mark(b':' | b'=') | TokenShape::Number));
        let (earlier_roles, last) = if is_key { key_roles(name) } else { Default::default() };
        self.write(name, roles | last, 1);
        self.left.earlier_roles = earlier_roles;
    }
}

/// Returns whether the word is written like "Smith-Jones".
pub fn is_double_name(word: &str) -> bool {
    word.starts_with(char::is_uppercase)
        && word.contains(char::is_lowercase)
        && word.chars().all(|c| c.is_alphabetic() || c == '-' || c == '\'')
}

/// Returns the roles of the last two words in a name such as `error_code` or `zipCode`.
pub fn key_roles(name: &str) -> (Roles, Roles) {
    let is_one_word = |a: &u8, b: &u8| {
        a.is_ascii_alphabetic() && (b.is_ascii_lowercase() || a.is_ascii_uppercase() && b.is_ascii_uppercase())
    };
    let mut words = name.as_bytes().chunk_by(is_one_word).filter(|word| word[0].is_ascii_alphabetic());
    let last = words.next_back().map(lexicon::roles).unwrap_or_default();
    (words.next_back().map(lexicon::roles).unwrap_or_default(), last)
}
