//! Judges quoted text: a name in the program, a value, a key of JSON, or a message within the message.

use super::compound::{has_fault, is_readable};
use super::token::{Shape, Token};
use super::words::key_roles;
use super::{Lead, Link, Writer};
use crate::causes::chars::looks_random;
use crate::causes::lexicon::{self, Roles};

const MAX_NAME_BYTES: usize = 200;
/// What is said of a field, and never of a value.
const SAID_OF_NAMES: [&str; 17] = [
    " must ",
    " is required",
    " is a required",
    " is not allowed",
    " is not defined",
    " is null",
    " is missing",
    " is undefined",
    " is not set",
    " is not a function",
    " cannot be null",
    " cannot be empty",
    " can't be blank",
    " should ",
    " object",
    " was unexpected",
    " length must",
];

enum Verdict {
    Name,
    Value,
    Prose,
}

impl Writer<'_> {
    pub(super) fn quotation(&mut self, open: Token, end: usize) {
        let inside = &self.text[open.end..end];
        let count = self.tokens[self.at..].iter().take_while(|token| token.start <= end).count();
        let is_key =
            self.braces > 0 && self.lead.link != Link::Assignment && self.shape_ahead(count) == Some(Shape::Mark(b':'));
        if is_key {
            return self.json_key(inside, count);
        }
        let verdict = self.judge(inside, count);
        let is_address = matches!(self.shape_ahead(1), Some(Shape::Url | Shape::Compound))
            && (inside.contains(['/', '\\']) && !inside.starts_with('%') || is_file(inside));
        let name = match verdict {
            Verdict::Prose => {
                self.space();
                (self.at, self.lead) = (self.at + 1, Lead::default());
                return;
            }
            _ if is_address
                && !self.lead.is(Roles::LITERAL)
                && !(self.wants_name() && inside.starts_with('/') && self.braces > 0) =>
            {
                return self.address_of(inside, count);
            }
            Verdict::Name
                if self.wants_code()
                    && (self.is_error_code(inside)
                        || has_fault(inside) && inside.len() < 40 && !inside.contains(' ')) =>
            {
                Some(inside.into())
            }
            Verdict::Name => self.name(inside),
            Verdict::Value => None,
        };
        self.last_quote = Some((self.at + count, name.is_some()));
        match name {
            // A code is no name in the program, and speaks of the error's nature.
            Some(name) if self.lead.link == Link::Assignment && !self.wants_name() => {
                self.put(&name, Roles::default(), count)
            }
            Some(name) => self.put(&format!("'{name}'"), Roles::default(), count),
            None => self.gap(count),
        }
    }

    /// Only the keys that speak of the error are kept, since the others come and go with the payload.
    fn json_key(&mut self, key: &str, count: usize) {
        let (prior, roles) = key_roles(key);
        let is_of_thing = prior.has(Roles::ENTITY) && !prior.has(Roles::CODE);
        let is_telling =
            roles.has(Roles::CODE | Roles::PROSE | Roles::NAMING) && !is_of_thing && !key.eq_ignore_ascii_case("key");
        // A map of fields to complaints: `"email": ["is invalid"]`.
        let value = count + 1 + usize::from(self.shape_ahead(count + 1) == Some(Shape::Mark(b'[')));
        let is_complaint = matches!(self.shape_ahead(value), Some(Shape::Open(_))) && self.is_prose(value);
        if (is_telling || is_complaint)
            && let Some(key) = self.name(key)
        {
            self.put(&key, roles, count);
        } else {
            self.gap(count + 1);
            self.lead.link = Link::Assignment;
        }
    }

    fn judge(&self, inside: &str, count: usize) -> Verdict {
        let (lead, words) = (self.lead, &self.tokens[self.at + 1..self.at + count]);
        let rest = &self.text[words.last().map_or(self.text.len(), |close| close.end)..];
        let is_whole = self.out.len() == self.base && rest.is_empty();
        let is_phrase = inside.contains(' ')
            && !(inside.ends_with(')') && !inside.split('(').next().unwrap_or_default().contains(' '))
            || self.shape_ahead(1) == Some(Shape::Cjk) && words.len() > 2;
        let is_field = lead.link != Link::Space || self.shape_before() != Some(Shape::Lower);
        if inside.starts_with(['{', '[']) && inside.contains(':') && !lead.is(Roles::LITERAL) {
            return Verdict::Prose;
        }
        if is_phrase
            && (lead.is(Roles::PROSE) && is_field || !lead.is(Roles::LITERAL | Roles::ENTITY) && self.is_prose(0))
        {
            return Verdict::Prose;
        }
        let roles = lexicon::roles(inside.as_bytes());
        let is_plain_phrase =
            || words.len() <= 4 && words.iter().all(|word| word.roles.has(Roles::KNOWN) || word.shape == Shape::Close);
        if inside.chars().nth(1).is_none() && !self.wants_name()
            || inside.len() > MAX_NAME_BYTES
            || is_phrase && !(self.wants_name() && is_plain_phrase())
        {
            return Verdict::Value;
        }
        let is_name = if let Some(was_kept) = self.continued_list() {
            was_kept
        } else if self.wants_name() {
            true
        } else if self.wants_code() || lead.is(Roles::PROSE) && lead.link == Link::Assignment {
            let is_state = lead.is(Roles::ENTITY)
                && !lead.is(Roles::NAMING)
                && inside.bytes().all(|byte| byte.is_ascii_alphabetic())
                && !roles.has(Roles::FAULT);
            !is_state && !(lead.is(Roles::ENTITY) && lead.rejected > 1)
        } else if is_whole || rest.is_empty() && lead.is(Roles::FAULT) && lead.link == Link::Colon {
            self.is_missing_key(inside, roles)
        } else if SAID_OF_NAMES.iter().any(|said| rest.starts_with(said))
            && (!lead.is(Roles::ENTITY) || rest.starts_with(" is not defined") || is_identifier(inside))
            || self.roles_ahead(count).has(Roles::NAMING) && !self.roles_ahead(count).has(Roles::FAULT)
        {
            true
        } else if lead.is(Roles::LITERAL | Roles::ENTITY) || lead.link == Link::Assignment {
            roles.has(Roles::TYPE) && matches!(self.previous(), "got" | "received")
                || lead.is(Roles::LITERAL) && inside.ends_with(')')
        } else {
            roles.has(Roles::TYPE) || lead.link != Link::Colon && is_identifier(inside)
        };
        if is_name { Verdict::Name } else { Verdict::Value }
    }

    fn shape_before(&self) -> Option<Shape> {
        self.at.checked_sub(1).map(|at| self.tokens[at].shape)
    }

    /// The quotation that opens `ahead` tokens from here has several words, and complains.
    fn is_prose(&self, ahead: usize) -> bool {
        let Some(Shape::Open(end)) = self.shape_ahead(ahead) else { return false };
        let words = || self.tokens[self.at + ahead + 1..].iter().take_while(|token| token.start < end);
        let complains = |word: &Token| {
            word.roles.has(Roles::FAULT) || matches!(self.text(*word), "must" | "already" | "gone" | "should")
        };
        words().count() > 1 && words().any(complains)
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
    fn is_missing_key(&self, key: &str, roles: Roles) -> bool {
        let is_spelt_in = |source: &str| source.split(['"', '\'']).skip(1).any(|literal| literal == key);
        let is_field = is_identifier(key) || roles.has(Roles::KNOWN) && key.starts_with(char::is_lowercase);
        match self.site.source.filter(|source| source.contains('[')) {
            Some(source) => {
                is_spelt_in(source)
                    || is_field
                        && key.contains('_')
                        && key.split('_').all(|part| lexicon::roles(part.as_bytes()).has(Roles::KNOWN))
            }
            None => is_field || key.bytes().all(|byte| byte.is_ascii_lowercase()),
        }
    }
}

/// Written as programmers write names: `order_id`, `orderId`, `com.shop.Order`, `getTotal()`.
fn is_identifier(text: &str) -> bool {
    let bytes = text.as_bytes();
    let has_hump = bytes.windows(2).any(|pair| pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase());
    let has_word = || text.split(['_', '.', '[']).any(|part| lexicon::roles(part.as_bytes()).has(Roles::KNOWN));
    let is_spelt = text.is_ascii() && !text.contains(['-', '@']) && !bytes.first().is_some_and(u8::is_ascii_digit);
    is_spelt
        && (text.ends_with(')')
            || has_hump && (!looks_random(bytes) || is_readable(text)) && bytes.len() > 4
            || text.contains(['_', '.']) && has_word())
}

fn is_file(text: &str) -> bool {
    text.rsplit_once('.').is_some_and(|(_, last)| matches!(lexicon::listed(last.as_bytes()), roles if roles.has(Roles::SUFFIX | Roles::SOURCE) && (!roles.has(Roles::KNOWN) || matches!(last, "json" | "csv" | "pdf" | "xml" | "html" | "yaml" | "pem" | "internal" | "local" | "invalid" | "test"))))
}
