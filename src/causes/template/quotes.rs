//! Judges quoted text: a name in the program, a value, a key of JSON, or a message within the message.

use super::compound::{has_fault, is_all_known, is_known};
use super::token::{Shape, Token};
use super::words::key_roles;
use super::{Lead, Link, Writer};
use crate::causes::lexicon::{self, Roles, is_random};

const MAX_NAME_BYTES: usize = 200;
/// What is said of a field, and never of a value.
#[rustfmt::skip]
const SAID_OF_NAMES: [&str; 18] = [
    " must ", " is required", " is a required", " is not allowed", " is not defined", " not defined", " is null",
    " is missing", " is undefined", " is not set", " is not a function", " cannot be null", " cannot be empty",
    " can't be blank", " should ", " object", " was unexpected", " length must",
];

#[derive(Clone, Copy)]
struct Quotation<'a> {
    inside: &'a str,
    /// The message after it.
    rest: &'a str,
    /// Its tokens, with both marks.
    count: usize,
}

impl Writer<'_> {
    pub(super) fn quotation(&mut self, open: Token, end: usize) {
        let count = self.tokens[self.at..].iter().take_while(|token| token.start <= end).count();
        let inside = &self.text[open.end..end];
        let rest = &self.text[self.tokens[self.at + count - 1].end..];
        let quotation = Quotation { inside, rest, count };
        if self.braces > 0 && self.lead.link != Link::Assignment && rest.starts_with(':') {
            return self.json_key(quotation);
        }
        if self.is_inner_message(quotation) {
            self.space();
            self.outer_braces.push(std::mem::take(&mut self.braces));
            self.at += 1;
            self.lead = Lead::default();
            return;
        }
        if self.is_quoted_place(quotation) {
            return self.place(inside, count);
        }
        let name = match self.is_quoted_name(quotation) {
            true if self.wants_code() && (self.is_error_code(inside) || has_fault(inside)) => Some(inside.into()),
            true => self.name(inside),
            false => None,
        };
        self.last_quote = Some((self.at + count, name.is_some()));
        match name {
            // A code stays unquoted, since it speaks of the error's nature and a name in the program does not.
            Some(code) if self.lead.link == Link::Assignment && (self.wants_code() || !self.wants_name()) => {
                self.put(&code, Roles::default(), count)
            }
            Some(name) => self.put(&format!("'{name}'"), Roles::default(), count),
            None => self.gap(count),
        }
    }

    /// Only the keys that speak of the error are kept, since the others come and go with the payload.
    fn json_key(&mut self, Quotation { inside: key, count, .. }: Quotation<'_>) {
        let (prior, roles) = key_roles(key);
        let is_of_thing =
            prior.has(Roles::ENTITY) && !prior.has(Roles::CODE) || key.to_ascii_lowercase().ends_with("key");
        let is_telling = roles.has(Roles::CODE | Roles::PROSE | Roles::NAMING) && !is_of_thing;
        // A map of fields to complaints: `"email": ["is invalid"]`.
        let is_complaint =
            self.complains(count + 1 + usize::from(self.shape_ahead(count + 1) == Some(Shape::Mark(b'['))));
        match self.name(key).filter(|_| is_telling || is_complaint) {
            Some(key) => self.put(&key, if is_telling { roles } else { Roles::PROSE }, count),
            None => {
                self.gap(count + 1);
                self.lead.link = Link::Assignment;
            }
        }
    }

    fn is_inner_message(&self, Quotation { inside, .. }: Quotation<'_>) -> bool {
        let lead = self.lead;
        if lead.is(Roles::LITERAL) {
            return false;
        }
        let is_json = inside.starts_with(['{', '[']) && inside.contains(':');
        // `message: "…"` or `Error("…")`, but not `error "…"`.
        let is_labelled = lead.is(Roles::PROSE) && (lead.link != Link::Space || self.out.ends_with('('));
        // Python's drivers print their arguments: `(1040, 'Too many connections')`.
        let before_code = self.out.strip_suffix(',').map(|said| said.trim_end_matches(|it: char| it.is_ascii_digit()));
        let follows_code = before_code == Some("(");
        is_json || inside.contains(' ') && (is_labelled || follows_code || !lead.is(Roles::ENTITY) && self.complains(0))
    }

    /// A quotation opens `ahead` tokens from here, has several words, and finds fault.
    fn complains(&self, ahead: usize) -> bool {
        let Some(Shape::Open(end)) = self.shape_ahead(ahead) else { return false };
        let words = || self.tokens[self.at + ahead + 1..].iter().take_while(|token| token.start < end);
        let finds_fault =
            |word: &Token| word.roles.has(Roles::FAULT) || matches!(self.text(*word), "must" | "already" | "should");
        words().count() > 1 && words().any(finds_fault)
    }

    fn is_quoted_place(&self, Quotation { inside, rest, .. }: Quotation<'_>) -> bool {
        // In JSON, "/items/0/price" points into the payload.
        let is_pointer = self.wants_name() && self.braces > 0;
        matches!(self.shape_ahead(1), Some(Shape::Url | Shape::Compound))
            && !self.lead.is(Roles::LITERAL)
            && !is_pointer
            && (inside.contains(['/', '\\'])
                || !self.wants_name() && !is_said_of_name(rest) && self.is_host_or_file(inside, rest))
    }

    fn is_quoted_name(&self, Quotation { inside, rest, count }: Quotation<'_>) -> bool {
        let lead = self.lead;
        let words = &self.tokens[self.at + 1..self.at + count];
        let roles = lexicon::roles(inside.as_bytes());
        let is_call = inside.ends_with(')') && inside.split('(').next().is_some_and(|name| !name.contains(' '));
        if inside.len() > MAX_NAME_BYTES || words.iter().any(|word| word.shape == Shape::Value) {
            return false;
        }
        if inside.contains(' ') && !is_call {
            // A spreadsheet's column may be called "Unit Price".
            return self.wants_name() && words.len() <= 4 && inside.split(' ').all(is_known);
        }
        if lead.link == Link::Colon && self.out.contains("nvalid input") {
            return false;
        }
        if let Some(was_kept) = self.continued_list() {
            return was_kept;
        }
        // `Order["total"]`
        let is_subscript = self.out.strip_suffix('[').is_some_and(|said| said.ends_with(char::is_alphabetic));
        if self.wants_name() || is_subscript {
            return true;
        }
        if inside.chars().nth(1).is_none() {
            return false;
        }
        if self.wants_code() || lead.is(Roles::PROSE) && lead.link == Link::Assignment {
            let is_state = inside.bytes().all(|byte| byte.is_ascii_alphabetic()) && !roles.has(Roles::FAULT);
            return !(lead.is(Roles::ENTITY) && (is_state || lead.rejected > 1));
        }
        if rest.is_empty() && (self.out.is_empty() || lead.is(Roles::FAULT) && lead.link == Link::Colon) {
            return self.is_missing_key(inside);
        }
        let is_of_thing = lead.is(Roles::ENTITY) && !rest.starts_with(" is not defined") && !is_identifier(inside);
        let next = self.roles_ahead(count);
        if is_said_of_name(rest) && !is_of_thing || next.has(Roles::NAMING) && !next.has(Roles::FAULT | Roles::GRAMMAR)
        {
            return true;
        }
        if lead.is(Roles::LITERAL | Roles::ENTITY) || lead.link == Link::Assignment {
            return is_call && lead.is(Roles::LITERAL)
                || roles.has(Roles::TYPE) && matches!(self.previous(), "got" | "received");
        }
        roles.has(Roles::TYPE) || lead.link != Link::Colon && is_identifier(inside)
    }

    /// Whether the quotation before was kept, if only commas, indexes or "and" stand between the two.
    fn continued_list(&self) -> Option<bool> {
        let (end, was_kept) = self.last_quote?;
        let between = self.tokens.get(end..self.at).filter(|between| (1..=8).contains(&between.len()))?;
        let joins = |token: &Token| {
            matches!(token.shape, Shape::Mark(b',' | b'\n' | b'|' | b'.') | Shape::Number)
                || matches!(self.text(*token), "and" | "or")
        };
        between.iter().all(joins).then_some(was_kept)
    }

    /// Python's `KeyError: 'sku'`. A key that the code spells out is a field; any other is data.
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
    SAID_OF_NAMES.iter().any(|said| rest.starts_with(said))
}

/// Written as programmers write names: `order_id`, `orderId`, `com.shop.Order`, `getTotal()`.
fn is_identifier(text: &str) -> bool {
    if !text.is_ascii() || text.contains(['-', '@']) || text.starts_with(|first: char| first.is_ascii_digit()) {
        return false;
    }
    let has_hump = text.as_bytes().windows(2).any(|pair| pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase());
    let is_joined = text.contains(['_', '.']) && text.split(['_', '.', '[']).any(is_known);
    text.ends_with(')') || is_joined || has_hump && text.len() > 4 && !is_random(text.as_bytes())
}
