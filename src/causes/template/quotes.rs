//! Decides whether a template keeps quoted text.
//!
//! Quoted text is one of five things. A name in the program (`column 'sku'`) is kept, and a value (`user 'jane'`)
//! becomes a gap. A key of JSON is kept if it speaks of the error. A message within the message is templated like the
//! outer one. A URL or a path is passed on to `places.rs`.

use super::compound::{has_fault, is_all_known, is_known};
use super::places::is_path;
use super::token::{MessageToken, TokenShape};
use super::words::key_roles;
use super::{LeftContext, PHRASES, PastQuotation, Separator, TemplateWriter};
use crate::causes::lexicon::{self, Roles, is_random};

/// The length beyond which quoted text is data. Qualified class names must still fit.
const MAX_NAME_BYTES: usize = 200;

/// The quoted text at the current token.
#[derive(Clone, Copy)]
struct Quotation<'a> {
    inside: &'a str,
    /// The rest of the message, after the closing mark.
    rest: &'a str,
    /// How many tokens the quotation takes up, with both marks.
    count: usize,
}

impl TemplateWriter<'_> {
    /// Handles the quotation that `open` starts. Its closing mark is at the offset `end`.
    pub(super) fn quotation(&mut self, open: MessageToken, end: usize) {
        let count = self.tokens[self.at..].iter().take_while(|token| token.start <= end).count();
        let inside = &self.text[open.end..end];
        let rest = &self.text[self.tokens[self.at + count - 1].end..];
        let quotation = Quotation { inside, rest, count };
        if self.braces > 0 && self.left.separator != Separator::Assignment && rest.starts_with(':') {
            return self.json_key(quotation);
        }
        if self.is_inner_message(quotation) {
            self.space();
            self.outer_braces.push(std::mem::take(&mut self.braces));
            self.at += 1;
            self.left = LeftContext::default();
            return;
        }
        if self.is_quoted_place(quotation) {
            return self.place(inside, count);
        }
        let name = if !self.is_quoted_name(quotation) {
            None
        } else if self.expects_code() && (self.is_error_code(inside) || has_fault(inside)) {
            Some(inside.into())
        } else {
            self.name(inside)
        };
        self.last_quote = Some(PastQuotation { end: self.at + count, was_kept: name.is_some() });
        match name {
            // A code stays unquoted, since it speaks of the error's nature and a name in the program does not.
            Some(code)
                if self.left.separator == Separator::Assignment && (self.expects_code() || !self.expects_name()) =>
            {
                self.write(&code, Roles::default(), count)
            }
            Some(name) => self.write(&format!("'{name}'"), Roles::default(), count),
            None => self.write_gap(count),
        }
    }

    /// Keeps a key that speaks of the error, such as `code`. Other keys come and go with the payload.
    fn json_key(&mut self, Quotation { inside: key, count, .. }: Quotation<'_>) {
        let (earlier_roles, roles) = key_roles(key);
        let is_of_thing = earlier_roles.has(Roles::ENTITY) && !earlier_roles.has(Roles::CODE)
            || key.to_ascii_lowercase().ends_with("key");
        let is_about_error = roles.has(Roles::CODE | Roles::PROSE | Roles::NAMING) && !is_of_thing;
        // A map of fields to complaints: `"email": ["is invalid"]`.
        let is_complaint =
            self.complains(count + 1 + usize::from(self.shape_ahead(count + 1) == Some(TokenShape::Mark(b'['))));
        match self.name(key) {
            Some(key) if is_about_error => self.write(&key, roles, count),
            Some(key) if is_complaint => self.write(&key, Roles::PROSE, count),
            _ => {
                self.write_gap(count + 1);
                self.left.separator = Separator::Assignment;
            }
        }
    }

    /// Returns whether the quoted text is JSON or an error message of its own.
    fn is_inner_message(&self, Quotation { inside, .. }: Quotation<'_>) -> bool {
        let left = self.left;
        if left.is(Roles::LITERAL) {
            return false;
        }
        let is_json = inside.starts_with(['{', '[']) && inside.contains(':');
        // `message: "…"` or `Error("…")`, but not `error "…"`.
        let is_labelled = left.is(Roles::PROSE) && (left.separator != Separator::Space || self.template.ends_with('('));
        // A message follows its code, as in `(1040, 'Too many connections')` or `Error 8: 'readonly database'`.
        let before_code = self.template.trim_end_matches([',', ':']).trim_end_matches(|it: char| it.is_ascii_digit());
        let follows_code = before_code == "(" && self.template.ends_with(',') || before_code.ends_with("rror ");
        is_json || inside.contains(' ') && (is_labelled || follows_code || !left.is(Roles::ENTITY) && self.complains(0))
    }

    /// Returns whether a quotation starts `ahead` tokens from here, has several words, and reports a fault.
    fn complains(&self, ahead: usize) -> bool {
        let Some(TokenShape::Open(end)) = self.shape_ahead(ahead) else { return false };
        let words = || self.tokens[self.at + ahead + 1..].iter().take_while(|token| token.start < end);
        let finds_fault =
            |word: &MessageToken| word.roles.has(Roles::FAULT) || PHRASES.complaints.has(self.text(*word));
        words().count() > 1 && words().any(finds_fault)
    }

    /// Returns whether the quoted text is a URL, a host or a path.
    fn is_quoted_place(&self, Quotation { inside, rest, .. }: Quotation<'_>) -> bool {
        // In JSON, "/items/0/price" points into the payload. A path with a dot names a file.
        let is_pointer = self.expects_name() && self.braces > 0 && !inside.contains('.');
        matches!(self.shape_ahead(1), Some(TokenShape::Url | TokenShape::Compound))
            && !self.left.is(Roles::LITERAL)
            && !is_pointer
            && (is_path(inside) || !self.expects_name() && !is_said_of_name(rest) && self.is_host_or_file(inside, rest))
    }

    /// Returns whether the quoted text is a name in the program or a code, and not a value.
    fn is_quoted_name(&self, Quotation { inside, rest, count }: Quotation<'_>) -> bool {
        let left = self.left;
        let words = &self.tokens[self.at + 1..self.at + count];
        let roles = lexicon::roles(inside.as_bytes());
        let is_call = inside.ends_with(')') && inside.split('(').next().is_some_and(|name| !name.contains(' '));
        if inside.len() > MAX_NAME_BYTES || words.iter().any(|word| word.shape == TokenShape::Value) {
            return false;
        }
        if inside.contains(' ') && !is_call {
            // A spreadsheet's column may be called "Unit Price".
            return self.expects_name() && words.len() <= 4 && inside.split(' ').all(is_known);
        }
        if left.separator == Separator::Colon && self.template.contains("nvalid input") {
            return false;
        }
        if let Some(earlier) = self.earlier_in_list() {
            return earlier.was_kept;
        }
        // A subscript, as in `Order["total"]`.
        let is_subscript =
            self.template.strip_suffix('[').is_some_and(|written| written.ends_with(char::is_alphabetic));
        if self.expects_name() || is_subscript {
            return true;
        }
        // A single character is a piece of the input.
        if inside.chars().nth(1).is_none() {
            return false;
        }
        if self.expects_code() || left.is(Roles::PROSE) && left.separator == Separator::Assignment {
            let is_state = inside.bytes().all(|byte| byte.is_ascii_alphabetic()) && !roles.has(Roles::FAULT);
            return !(left.is(Roles::ENTITY) && (is_state || left.rejection_left > 1));
        }
        if rest.is_empty() && (self.template.is_empty() || left.is(Roles::FAULT) && left.separator == Separator::Colon)
        {
            return self.is_missing_key(inside);
        }
        let is_of_thing = left.is(Roles::ENTITY) && !rest.starts_with(" is not defined") && !is_identifier(inside);
        let next = self.roles_ahead(count);
        if is_said_of_name(rest) && !is_of_thing || next.has(Roles::NAMING) && !next.has(Roles::FAULT | Roles::GRAMMAR)
        {
            return true;
        }
        if left.is(Roles::LITERAL | Roles::ENTITY) || left.separator == Separator::Assignment {
            return is_call && left.is(Roles::LITERAL)
                || roles.has(Roles::TYPE) && matches!(self.previous(), "got" | "received");
        }
        roles.has(Roles::TYPE) || left.separator != Separator::Colon && is_identifier(inside)
    }

    /// Returns the quotation before this one, if only commas, indexes, "and" or "or" stand between the two.
    fn earlier_in_list(&self) -> Option<PastQuotation> {
        let earlier = self.last_quote?;
        let between = self.tokens.get(earlier.end..self.at).filter(|between| (1..=8).contains(&between.len()))?;
        let joins = |token: &MessageToken| {
            matches!(token.shape, TokenShape::Mark(b',' | b'\n' | b'|' | b'.') | TokenShape::Number)
                || matches!(self.text(*token), "and" | "or")
        };
        between.iter().all(joins).then_some(earlier)
    }

    /// Returns whether the key of Python's `KeyError: 'sku'` is a field. It is one if the failing line spells it out.
    fn is_missing_key(&self, key: &str) -> bool {
        match self.site.source.filter(|source| source.contains('[')) {
            Some(source) => {
                source.split(['"', '\'']).skip(1).any(|literal| literal == key)
                    || key.contains('_') && is_all_known(key)
            }
            None => is_identifier(key) || key.bytes().all(|byte| byte.is_ascii_lowercase()),
        }
    }
}

fn is_said_of_name(rest: &str) -> bool {
    PHRASES.said_of_names.any_starts(rest)
}

/// Returns whether the text is written like a name in code: `order_id`, `orderId`, `com.shop.Order`, `getTotal()`.
fn is_identifier(text: &str) -> bool {
    if !text.is_ascii() || text.contains(['-', '@']) || text.starts_with(|first: char| first.is_ascii_digit()) {
        return false;
    }
    let has_hump = text.as_bytes().windows(2).any(|pair| pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase());
    let is_joined = text.contains(['_', '.']) && text.split(['_', '.', '[']).any(is_known);
    text.ends_with(')') || is_joined || has_hump && text.len() > 4 && !is_random(text.as_bytes())
}
