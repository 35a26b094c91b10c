//! Decides whether a template keeps a word that has digits or punctuation inside it.
//!
//! Such a word may be a name in the program (`order_id`, `lines.0.price`), which tells causes apart and is kept. Or it
//! may be a value (`ORD-17`, `acme-corp`), which becomes a gap. Hosts and paths are passed on to `places.rs`.

use super::places::is_path;
use super::token::{MessageToken, TokenShape};
use super::words::is_double_name;
use super::{GAP, TemplateWriter};
use crate::causes::chars::line_end;
use crate::causes::lexicon::{self, Roles, is_random};

impl TemplateWriter<'_> {
    /// Keeps the word, keeps a part of it, or writes a gap for it.
    pub(super) fn compound(&mut self, token: MessageToken) {
        let word = self.text(token);
        if token.roles.has(Roles::KNOWN) || has_digit(word) && self.is_error_code(word) {
            return self.keep(token);
        }
        if word.starts_with("HTTP/") {
            return self.write("HTTP", Roles::CODE, 1);
        }
        // Java's "No enum constant com.shop.Status.whatever was sent".
        if self.template.ends_with("enum constant") {
            let class = word.split('.').find(|part| part.starts_with(char::is_uppercase)).unwrap_or_default();
            self.write(&format!("{class}.{GAP}"), Roles::default(), 1);
            return self.skip_to(line_end(self.text.as_bytes(), token.end));
        }
        let has_port = word.contains(':') && !word.contains("::") || word.starts_with("::");
        if is_path(word) || has_port || self.is_host_or_file(word, &self.text[token.end..]) {
            return self.place(word, 1);
        }
        if is_double_name(word)
            && !is_all_known(word)
            && !self.expects_name()
            && self.shape_ahead(1) != Some(TokenShape::Mark(b':'))
        {
            return self.capital(token);
        }
        if self.is_compound_value(token, word) {
            return self.write_gap(1);
        }
        match self.name(word) {
            Some(name) => self.write_name(&name, token.roles),
            None => self.write_gap(1),
        }
    }

    /// Returns whether the word is a value, such as an id, a slug or a login.
    fn is_compound_value(&self, token: MessageToken, word: &str) -> bool {
        let is_slug = word.contains('-');
        if self.expects_name() {
            return has_digit(word) && is_slug;
        }
        if word.contains('@') {
            return true;
        }
        if has_digit(word) {
            // Only a field such as `lines.0.price`, or a function such as `Job.run/1`, is more than an id.
            let ends_as_name = word.ends_with(char::is_alphabetic) || word.contains('/');
            return !(word.contains('.') && word.starts_with(char::is_alphabetic) && ends_as_name) || is_slug;
        }
        if has_fault(word) {
            return false;
        }
        if self.is_value_slot(token) || self.left.rejection_left > 1 && self.left.is(Roles::ENTITY) {
            return true;
        }
        if self.expects_code() {
            return false;
        }
        if is_slug {
            // In "for read-only users" it describes the next word.
            let is_adjective = self.roles_ahead(1).has(Roles::NAMING | Roles::ENTITY);
            let is_label = self.shape_ahead(1) == Some(TokenShape::Mark(b':'));
            return self.is_instance_slot() && !is_adjective || !is_all_known(word) && !is_label;
        }
        let is_login =
            word.contains(['.', '_']) && !parts(word).any(is_known) && !self.text[token.end..].starts_with(" is not ");
        !word.contains(char::is_uppercase) && !is_all_known(word) && (self.is_instance_slot() || is_login)
    }

    /// Returns a name in the program with a gap for each index, as in `items[…].price`. Returns `None` for an id.
    pub(super) fn name(&self, word: &str) -> Option<String> {
        // Generated names of constraints and indexes hold digits, and stay the same.
        let left = self.last_word();
        if left.eq_ignore_ascii_case("constraint")
            || left == "index" && word.contains('_') && self.template.contains("key")
        {
            return Some(word.into());
        }
        // The JVM numbers the variables whose names it does not know.
        if is_prefixed_id(word) || word.starts_with("<local") {
            return None;
        }
        let mut name = String::with_capacity(word.len());
        let mut rest = word;
        while let Some(start) = rest.find(char::is_alphanumeric) {
            let end = rest[start..].find(|c: char| !c.is_alphanumeric()).map_or(rest.len(), |len| start + len);
            let marks = &rest[..start];
            let part = &rest[start..end];
            let letters = part.trim_end_matches(|last: char| last.is_ascii_digit());
            let is_inner = marks.ends_with(['[', '.', '/', '$']) || marks == "_" && end < rest.len();
            let is_index = letters.is_empty() && !name.is_empty() && is_inner;
            let is_id = letters.is_empty()
                || part.len() - letters.len() > 2
                || has_digit(letters)
                || is_random(part.as_bytes());
            if is_id && !is_index && !is_known(part) {
                return None;
            }
            name.extend([marks, if is_index { GAP } else { part }]);
            rest = &rest[end..];
        }
        if name.is_empty() { None } else { Some(name + rest) }
    }
}

/// Returns whether this is an id such as `cus_Nffr`, even one that by chance has no digit.
fn is_prefixed_id(word: &str) -> bool {
    let Some((prefix, tail)) = word.split_once('_') else { return false };
    if !prefix.bytes().all(|byte| byte.is_ascii_lowercase()) || !tail.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return false;
    }
    let is_mixed = tail.contains(|c: char| c.is_ascii_uppercase() || c.is_ascii_digit());
    let is_unspeakable =
        prefix.len() <= 4 && tail.len() >= 5 && (prefix == "cus" || !tail.contains(['a', 'e', 'i', 'o', 'u', 'y']));
    !prefix.is_empty()
        && (is_unspeakable || is_mixed && !is_known(tail.trim_end_matches(|last: char| last.is_ascii_digit())))
}

/// Splits a word at hyphens, underscores and dots.
pub fn parts(word: &str) -> impl Iterator<Item = &str> {
    word.split(['-', '_', '.']).filter(|part| !part.is_empty())
}

/// Returns whether this is an ordinary word of the lexicon.
pub fn is_known(word: &str) -> bool {
    lexicon::roles(word.as_bytes()).has(Roles::KNOWN)
}

pub fn is_all_known(word: &str) -> bool {
    parts(word).all(is_known)
}

/// Returns whether a part of the word says that something went wrong, as in `card_declined`.
pub fn has_fault(word: &str) -> bool {
    parts(word).any(|part| lexicon::listed(part.as_bytes()).has(Roles::FAULT))
}

fn has_digit(word: &str) -> bool {
    word.bytes().any(|byte| byte.is_ascii_digit())
}
