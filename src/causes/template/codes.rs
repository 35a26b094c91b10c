//! The few numbers that tell causes apart: statuses, error codes and the ports of services.

use super::token::{Shape, Token};
use super::{Link, Writer};
use crate::causes::lexicon::Roles;

/// Ports from here up are mostly the client's own, and differ with each connection.
const FIRST_EPHEMERAL_PORT: u32 = 32768;
/// The HTTP and SMTP statuses that are taken for one on slight evidence.
const USUAL_STATUSES: [u32; 32] = [
    301, 302, 400, 401, 402, 403, 404, 405, 408, 409, 410, 412, 413, 415, 421, 422, 423, 429, 450, 451, 452, 500, 501,
    502, 503, 504, 529, 535, 550, 552, 553, 554,
];
/// The vendors' prefixes of error codes such as `ORA-00001`.
const CODE_PREFIXES: [&str; 16] = [
    "ORA-", "PLS-", "TNS-", "SQL", "HHH", "HV", "ARJUNA", "SRMSG", "AADSTS", "IDX", "NJS-", "DPY-", "ERR-", "ERR_",
    "ERR", "HTTP",
];

impl Writer<'_> {
    pub(super) fn number(&mut self, token: Token) {
        let digits = self.text(token);
        let is_measure = self.roles_ahead(1).has(Roles::UNIT);
        self.keep_if(digits.len() <= 6 && !is_measure && self.is_code(digits), token);
    }

    fn is_code(&self, digits: &str) -> bool {
        let number = digits.parse().unwrap_or(0);
        let word = self.lead_word();
        if self.wants_code() {
            // Jackson says "character ('<' (code 60))".
            let is_character = self.out.ends_with("… (code") && self.out.contains("haracter");
            return !is_character && !word.ends_with("xpected") && (!word.ends_with("ort") || is_port(digits));
        }
        if self.out.ends_with("]:") {
            return is_port(digits);
        }
        if digits.len() == 3 && (300..600).contains(&number) {
            return self.is_status(number);
        }
        let is_labelled =
            self.lead.link == Link::Space && word.eq_ignore_ascii_case("error") && !self.counts_something();
        // A database's "23505: duplicate key" or "(1062, …".
        let is_heading = self.opens_message() && matches!(self.shape_ahead(1), Some(Shape::Mark(b':' | b',')));
        is_labelled && digits.len() >= 2 || is_heading && (4..=5).contains(&digits.len())
    }

    fn is_status(&self, number: u32) -> bool {
        let lead = self.lead;
        let next = self.ahead(1);
        let is_reason =
            |count: usize| self.roles_ahead(count).has(Roles::REASON) && self.shape_ahead(count) != Some(Shape::Lower);
        let is_bridged = matches!(self.shape_ahead(1), Some(Shape::Mark(b':' | b'-' | b'(' | b',') | Shape::Open(_)));
        if next.is_some_and(|next| is_smtp_detail(self.text(next))) {
            return true;
        }
        // Python's smtplib gives a pair: (550, b'No such user').
        let is_quote = |count| matches!(self.shape_ahead(count), Some(Shape::Open(_)));
        if self.previous() == "(" && self.shape_ahead(1) == Some(Shape::Mark(b',')) && (is_quote(2) || is_quote(3)) {
            return USUAL_STATUSES.contains(&number);
        }
        // "order 404" is an id, and "expected 500, got 404" an amount.
        let is_amount = self.lead_word() == "got" && self.out.contains("xpected") && !self.out.contains("tatus");
        if lead.is(Roles::ENTITY) && lead.link == Link::Space || is_amount || self.counts_something() {
            return false;
        }
        if is_reason(1) || is_bridged && is_reason(2) || self.opens_message() {
            return true;
        }
        let recent = &self.tokens[self.at.saturating_sub(3)..self.at];
        let follows_address =
            recent.iter().any(|&token| token.shape == Shape::Url || self.text(token).starts_with('/'));
        let follows_reply = lead.is(Roles::REPLY | Roles::FAULT) || self.out.ends_with(">:");
        let is_named_next =
            next.is_some_and(|next| matches!(self.text(next), "error" | "response" | "status" | "오류" | "에러"));
        (follows_address || follows_reply || is_named_next)
            && (USUAL_STATUSES.contains(&number) || lead.is(Roles::REPLY) && number > 500)
    }

    /// As in "500 rows".
    fn counts_something(&self) -> bool {
        let telling = Roles::GRAMMAR | Roles::FAULT | Roles::REASON | Roles::CODE | Roles::REPLY;
        self.ahead(1).is_some_and(|next| match next.shape {
            Shape::Lower => !next.roles.has(telling) && self.text(next).ends_with('s'),
            Shape::Cjk => !next.is_spaced && self.text(next).starts_with(['건', '개', '명', '件', '个']),
            _ => false,
        })
    }

    fn opens_message(&self) -> bool {
        self.out.trim_start_matches(['(', '[']).is_empty()
    }

    /// `word` has letters and digits.
    pub(super) fn is_error_code(&self, word: &str) -> bool {
        let is_labelled = self.wants_code() && !self.lead_word().ends_with("xpected")
            || self.lead.link == Link::Space && self.lead_word().eq_ignore_ascii_case("error");
        if word.starts_with("0x") {
            return is_labelled && word.len() == 10;
        }
        if is_smtp_detail(word) {
            return self.previous().len() == 3 && self.out.ends_with(|last: char| last.is_ascii_digit());
        }
        let is_plain = |byte: u8| byte.is_ascii_uppercase() || byte.is_ascii_digit() || byte == b'-' || byte == b'_';
        let prefix = word.trim_end_matches(|last: char| last.is_ascii_digit());
        // MongoDB's E11000, Prisma's P2002 and PostgreSQL's 40P01.
        let is_heading = self.opens_message()
            && word.len() <= 6
            && (matches!(prefix, "E" | "P") || self.shape_ahead(1) == Some(Shape::Mark(b':')));
        word.len() <= 12 && word.bytes().all(is_plain) && (is_labelled || is_heading || CODE_PREFIXES.contains(&prefix))
    }
}

/// Such as `5.1.1`.
fn is_smtp_detail(word: &str) -> bool {
    matches!(word.as_bytes(), [b'4' | b'5', b'.', b'0'..=b'7', b'.', b'0'..=b'9', ..]) && word.len() <= 7
}

pub fn is_port(digits: &str) -> bool {
    !digits.starts_with('0') && digits.parse().is_ok_and(|port: u32| (21..FIRST_EPHEMERAL_PORT).contains(&port))
}
