//! Decides which numbers a template keeps.
//!
//! Most numbers in a message are ids, counts or amounts, and become gaps. A few tell causes apart: an HTTP or SMTP
//! status, an error code, and the port of a service. Some rules compare a word without its first letter, such as
//! "xpected", because that letter may be a capital.

use super::token::{MessageToken, TokenShape};
use super::{PHRASES, Separator, TemplateWriter};
use crate::causes::lexicon::Roles;

/// Where Linux starts to give out ports to clients. Such a port differs with each connection.
const FIRST_EPHEMERAL_PORT: u32 = 32768;

impl TemplateWriter<'_> {
    /// Keeps a number that is a status, a code or a port, and writes a gap for any other.
    pub(super) fn number(&mut self, token: MessageToken) {
        let digits = self.text(token);
        let is_measure = self.roles_ahead(1).has(Roles::UNIT);
        self.keep_if(digits.len() <= 6 && !is_measure && self.is_code(digits), token);
    }

    /// Returns whether the current token, which is these digits, is a status, a code or a port.
    fn is_code(&self, digits: &str) -> bool {
        let number = digits.parse().unwrap_or(0);
        let word = self.last_word();
        if self.expects_code() {
            // Jackson says "character ('<' (code 60))".
            let is_character = self.template.ends_with("… (code") && self.template.contains("haracter");
            return !is_character && !word.ends_with("xpected") && (!word.ends_with("ort") || is_port(digits));
        }
        // The port of an IPv6 address, as in `[::1]:6379`.
        if self.template.ends_with("]:") {
            return is_port(digits);
        }
        if digits.len() == 3 && (300..600).contains(&number) {
            return self.is_status(number);
        }
        let is_labelled =
            self.left.separator == Separator::Space && word.eq_ignore_ascii_case("error") && !self.counts_something();
        // A database's "23505: duplicate key" or "(1062, …".
        let is_heading = matches!(self.shape_ahead(1), Some(TokenShape::Mark(b':' | b',')));
        is_labelled && (digits.len() >= 2 || is_heading)
            || is_heading && self.opens_message() && (4..=5).contains(&digits.len())
    }

    /// Returns whether the words around a number from 300 to 599 show that it is an HTTP or SMTP status.
    fn is_status(&self, number: u32) -> bool {
        let left = self.left;
        let next = self.ahead(1);
        let is_reason = |count: usize| {
            self.roles_ahead(count).has(Roles::REASON) && self.shape_ahead(count) != Some(TokenShape::Lower)
        };
        let is_linked =
            matches!(self.shape_ahead(1), Some(TokenShape::Mark(b':' | b'-' | b'(' | b',') | TokenShape::Open(_)));
        if next.is_some_and(|next| is_smtp_detail(self.text(next))) {
            return true;
        }
        // Python's smtplib gives a pair: (550, b'No such user').
        let is_quote = |count| matches!(self.shape_ahead(count), Some(TokenShape::Open(_)));
        if self.previous() == "(" && self.shape_ahead(1) == Some(TokenShape::Mark(b',')) && (is_quote(2) || is_quote(3))
        {
            return PHRASES.usual_statuses.contains(&number);
        }
        // "order 404" is an id, and "expected 500, got 404" an amount.
        let is_amount =
            self.last_word() == "got" && self.template.contains("xpected") && !self.template.contains("tatus");
        if left.is(Roles::ENTITY) && left.separator == Separator::Space || is_amount || self.counts_something() {
            return false;
        }
        if is_reason(1) || is_linked && is_reason(2) || self.opens_message() {
            return true;
        }
        let recent = &self.tokens[self.at.saturating_sub(3)..self.at];
        let follows_address =
            recent.iter().any(|&token| token.shape == TokenShape::Url || self.text(token).starts_with('/'));
        let follows_reply = left.is(Roles::REPLY | Roles::FAULT) || self.template.ends_with(">:");
        let is_named_next = next.is_some_and(|next| PHRASES.after_status.has(self.text(next)));
        (follows_address || follows_reply || is_named_next)
            && (PHRASES.usual_statuses.contains(&number) || left.is(Roles::REPLY) && number > 500)
    }

    /// Returns whether the current number is a count, as in "500 rows".
    fn counts_something(&self) -> bool {
        let not_counted = Roles::GRAMMAR | Roles::FAULT | Roles::REASON | Roles::CODE | Roles::REPLY;
        self.ahead(1).is_some_and(|next| match next.shape {
            TokenShape::Lower => !next.roles.has(not_counted) && self.text(next).ends_with('s'),
            TokenShape::Cjk => !next.is_spaced && PHRASES.cjk.counters.any_starts(self.text(next)),
            _ => false,
        })
    }

    /// Returns whether the current token is the first of the message, apart from brackets.
    fn opens_message(&self) -> bool {
        self.template.trim_start_matches(['(', '[']).is_empty()
    }

    /// Returns whether a word of letters and digits is an error code, such as `ORA-00060`.
    pub(super) fn is_error_code(&self, word: &str) -> bool {
        let is_labelled = self.expects_code() && !self.last_word().ends_with("xpected")
            || self.left.separator == Separator::Space && self.last_word().eq_ignore_ascii_case("error");
        // An HRESULT of Windows, such as 0x80004005. Other hexadecimal numbers are addresses in memory.
        if word.starts_with("0x") {
            return is_labelled && word.len() == 10;
        }
        if is_smtp_detail(word) {
            return self.previous().len() == 3 && self.template.ends_with(|last: char| last.is_ascii_digit());
        }
        let is_plain = |byte: u8| byte.is_ascii_uppercase() || byte.is_ascii_digit() || byte == b'-' || byte == b'_';
        let prefix = word.trim_end_matches(|last: char| last.is_ascii_digit());
        // MongoDB's E11000, Prisma's P2002 and PostgreSQL's 40P01.
        let is_heading = self.opens_message()
            && word.len() <= 6
            && (matches!(prefix, "E" | "P") || self.shape_ahead(1) == Some(TokenShape::Mark(b':')));
        word.len() <= 12
            && word.bytes().all(is_plain)
            && (is_labelled || is_heading || PHRASES.code_prefixes.has(prefix))
    }
}

/// Returns whether this is an enhanced status code of SMTP, such as `5.1.1`.
fn is_smtp_detail(word: &str) -> bool {
    matches!(word.as_bytes(), [b'4' | b'5', b'.', b'0'..=b'7', b'.', b'0'..=b'9', ..]) && word.len() <= 7
}

/// Returns whether a service could listen on this port.
pub fn is_port(digits: &str) -> bool {
    !digits.starts_with('0') && digits.parse().is_ok_and(|port: u32| (21..FIRST_EPHEMERAL_PORT).contains(&port))
}
