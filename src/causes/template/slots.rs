//! What the words on a token's left make of it.

use super::token::{Shape, Token};
use super::{Link, Writer};
use crate::causes::lexicon::{self, Roles};

impl Writer<'_> {
    /// The lead asks for the name of a column, a property or the like.
    pub(super) fn wants_name(&self) -> bool {
        let lead = self.lead;
        let is_of_thing = lead.prior.has(Roles::ENTITY) && !lead.prior.has(Roles::NAMING);
        // "user named", "unknown event type", "the given key" and "invalid argument" lead to values.
        let leads_to_value = match self.lead_word() {
            "named" => is_of_thing,
            "key" => self.out.ends_with("given key"),
            "argument" => lead.rejected == 3 && lead.link == Link::Colon,
            _ => is_of_thing && lead.is(Roles::ENTITY) && lead.rejected > 0,
        };
        lead.is(Roles::NAMING) && !leads_to_value
    }

    /// The lead asks for an error code or a status; "coupon code" does not.
    pub(super) fn wants_code(&self) -> bool {
        let lead = self.lead;
        let is_of_thing = lead.prior.has(Roles::ENTITY) && !lead.prior.has(Roles::CODE) && !lead.is(Roles::ENTITY);
        lead.is(Roles::CODE) && !is_of_thing
    }

    /// The lead is something that has a name or value of its own: "tenant", "coupon code".
    fn leads_with_thing(&self) -> bool {
        self.lead.is(Roles::ENTITY) || self.lead.is(Roles::CODE) && !self.wants_code()
    }

    /// The last word written, without the punctuation after it.
    pub(super) fn lead_word(&self) -> &str {
        let said = self.out.trim_end_matches([' ', ':', '=', '(', '[', '#']);
        &said[said.trim_end_matches(|last: char| last.is_ascii_alphabetic()).len()..]
    }

    /// The phrase ends after `count` tokens.
    pub(super) fn ends_phrase(&self, count: usize) -> bool {
        match self.shape_ahead(count) {
            None | Some(Shape::Close) => true,
            Some(Shape::Mark(mark)) => mark != b'=' && mark != b'#',
            _ => self.roles_ahead(count).has(Roles::GRAMMAR | Roles::FAULT),
        }
    }

    /// The lead alone makes this token a value, whatever word it is.
    pub(super) fn is_value_slot(&self, token: Token) -> bool {
        let lead = self.lead;
        // Data says "unknown" as often as errors do.
        let is_last_unknown = self.text(token) == "unknown" && self.ahead(1).is_none();
        if token.roles.has(Roles::FAULT | Roles::GRAMMAR) && !is_last_unknown
            || self.shape_ahead(1) == Some(Shape::Mark(b'='))
        {
            return false;
        }
        match lead.link {
            // `status=draft`
            Link::Assignment if lead.is(Roles::ENTITY) && !lead.is(Roles::NAMING) && token.shape != Shape::Compound => {
                true
            }
            // `permission billing:write`
            Link::Assignment if lead.prior.has(Roles::NAMING) && self.braces == 0 && self.out.ends_with(':') => false,
            Link::Assignment => !(self.wants_name() || self.wants_code() || lead.is(Roles::PROSE | Roles::FAULT)),
            Link::Colon => self.ends_phrase(1) && self.follows_refusal(),
            Link::Space => self.is_refused_word(token) || self.is_state(token) || self.is_converted(token),
            Link::Start | Link::Loose => false,
        }
    }

    /// As after "unknown status:", "is not a number:" and "user not found:".
    pub(super) fn follows_refusal(&self) -> bool {
        let lead = self.lead;
        if lead.link != Link::Colon || self.wants_name() {
            return false;
        }
        let absences = ["not found:", "already exists:", "does not exist:"];
        if let Some(said) = absences.iter().find_map(|absence| self.out.strip_suffix(absence)) {
            let subject = said.trim_end().rsplit(' ').next().unwrap_or_default();
            return lexicon::roles(subject.as_bytes()).has(Roles::ENTITY);
        }
        let explains = lead.is(Roles::FAULT | Roles::PROSE | Roles::REASON | Roles::REPLY);
        lead.is(Roles::TYPE) || lead.rejected > 1 && !explains && (self.leads_with_thing() || !self.wants_code())
    }

    /// "unsupported currency gold" ends in a value; "invalid user id" does not.
    fn is_refused_word(&self, token: Token) -> bool {
        let refusals = ["nknown ", "nsupported ", "nrecognized ", "nhandled ", "o such "];
        self.lead.rejected > 1
            && self.lead.is(Roles::ENTITY)
            && token.roles.is_plain()
            && !self.wants_name()
            && self.ends_phrase(1)
            && refusals.iter().any(|refusal| self.out.contains(refusal))
    }

    /// "convert large to a BigInt" names a value; "convert string to float" does not.
    fn is_converted(&self, token: Token) -> bool {
        let is_plain = token.shape == Shape::Lower && token.roles.is_plain() && self.text(token) != "null";
        is_plain && self.lead_word() == "convert" && self.ahead(1).is_some_and(|next| self.text(next) == "to")
    }

    /// How many tokens are left, if they are a refused value of a few words, such as "next Friday".
    pub(super) fn refused_tail(&self) -> Option<usize> {
        let tail = &self.tokens[self.at..];
        let is_word =
            |token: &Token| matches!(token.shape, Shape::Lower | Shape::Capital | Shape::Camel | Shape::Number);
        let is_value = (2..=4).contains(&tail.len())
            && tail.iter().all(|token| is_word(token) && !token.roles.has(Roles::FAULT | Roles::GRAMMAR))
            && tail.iter().any(|token| !token.roles.has(Roles::KNOWN));
        (is_value && self.follows_refusal()).then_some(tail.len())
    }

    /// Either word of "from draft to paid", or the last of "in state draft".
    fn is_state(&self, token: Token) -> bool {
        if token.roles.has(Roles::TYPE) || !matches!(token.shape, Shape::Lower | Shape::Upper) {
            return false;
        }
        match self.lead_word() {
            "from" => self.ahead(1).is_some_and(|next| self.text(next) == "to") && self.ends_phrase(3),
            "to" => self.out.ends_with("from … to") && self.ends_phrase(1),
            "state" | "status" => self.lead.prior.has(Roles::GRAMMAR) && token.roles.is_plain() && self.ends_phrase(1),
            _ => false,
        }
    }

    /// The lead makes this token a value if it is no ordinary word.
    pub(super) fn is_instance_slot(&self) -> bool {
        let lead = self.lead;
        let is_data = self.leads_with_thing() || lead.is(Roles::LITERAL) && !lead.is(Roles::GRAMMAR);
        let fits = match lead.link {
            Link::Space => is_data || lead.is(Roles::OWNER),
            Link::Colon => is_data && self.ends_phrase(1),
            _ => false,
        };
        fits && !self.wants_name()
    }

    /// A unit, month or weekday next to a number.
    pub(super) fn is_part_of_value(&self, token: Token) -> bool {
        let is_numeric = |count: usize| {
            matches!(self.shape_ahead(count), Some(Shape::Number | Shape::Compound))
                || self.roles_ahead(count).has(Roles::DATE)
        };
        let is_date = token.roles.has(Roles::DATE) && token.shape != Shape::Lower;
        token.roles.has(Roles::UNIT) && self.follows_gap()
            || is_date && (self.gap_end.is_some() || is_numeric(1) || is_numeric(2))
    }
}
