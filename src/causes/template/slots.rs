//! Tells from the words on the left of a token whether it is a name, a code or a value.
//!
//! For example, "column" comes before a name, "status" before a code, and "tenant" before a value. The rules for each
//! shape of token ask these questions. `words.txt` explains the roles that they use, such as `ENTITY`.

use super::token::{MessageToken, TokenShape};
use super::{PHRASES, REJECTION_REACH, Separator, TemplateWriter};
use crate::causes::lexicon::{self, Roles};

impl TemplateWriter<'_> {
    /// Returns whether a name in the program comes next, as after "column" or "property".
    pub(super) fn expects_name(&self) -> bool {
        let left = self.left;
        let is_of_thing = left.earlier_roles.has(Roles::ENTITY) && !left.earlier_roles.has(Roles::NAMING);
        // "user named", "unknown event type", "the given key" and "invalid argument" lead to values.
        let leads_to_value = match self.last_word() {
            "named" => is_of_thing,
            "key" => self.template.ends_with("given key"),
            "argument" => left.rejection_left == REJECTION_REACH - 1 && left.separator == Separator::Colon,
            _ => is_of_thing && left.is(Roles::ENTITY) && left.rejection_left > 0,
        };
        left.is(Roles::NAMING) && !leads_to_value
    }

    /// Returns whether an error code or a status comes next. It does after "code", but not after "coupon code".
    pub(super) fn expects_code(&self) -> bool {
        let left = self.left;
        let is_of_thing =
            left.earlier_roles.has(Roles::ENTITY) && !left.earlier_roles.has(Roles::CODE) && !left.is(Roles::ENTITY);
        left.is(Roles::CODE) && !is_of_thing
    }

    /// Returns whether the word on the left is a thing with a name or value, such as "tenant" or "coupon code".
    fn follows_thing(&self) -> bool {
        self.left.is(Roles::ENTITY) || self.left.is(Roles::CODE) && !self.expects_code()
    }

    /// Returns the last word of the template, without the punctuation after it.
    pub(super) fn last_word(&self) -> &str {
        let written = self.template.trim_end_matches([' ', ':', '=', '(', '[', '#']);
        &written[written.trim_end_matches(|last: char| last.is_ascii_alphabetic()).len()..]
    }

    /// Returns whether the phrase ends after `count` tokens, at punctuation or at a word such as "is" or "failed".
    pub(super) fn ends_phrase(&self, count: usize) -> bool {
        match self.shape_ahead(count) {
            None | Some(TokenShape::Close) => true,
            Some(TokenShape::Mark(mark)) => mark != b'=' && mark != b'#',
            _ => self.roles_ahead(count).has(Roles::GRAMMAR | Roles::FAULT),
        }
    }

    /// Returns whether the words on the left make this token a value, even if it is an ordinary word.
    pub(super) fn is_value_slot(&self, token: MessageToken) -> bool {
        let left = self.left;
        // Data says "unknown" as often as errors do.
        let is_last_unknown = self.text(token) == "unknown" && self.ahead(1).is_none();
        if token.roles.has(Roles::FAULT | Roles::GRAMMAR) && !is_last_unknown
            || self.shape_ahead(1) == Some(TokenShape::Mark(b'='))
        {
            return false;
        }
        match left.separator {
            // A value, as in `status=draft`.
            Separator::Assignment
                if left.is(Roles::ENTITY) && !left.is(Roles::NAMING) && token.shape != TokenShape::Compound =>
            {
                true
            }
            // The second half of a name, as in `permission billing:write`.
            Separator::Assignment
                if left.earlier_roles.has(Roles::NAMING) && self.braces == 0 && self.template.ends_with(':') =>
            {
                false
            }
            Separator::Assignment => {
                !(self.expects_name() || self.expects_code() || left.is(Roles::PROSE | Roles::FAULT))
            }
            Separator::Colon => self.ends_phrase(1) && self.follows_refusal(),
            Separator::Space => self.is_refused_word(token) || self.is_state(token) || self.is_converted(token),
            Separator::Start | Separator::Other => false,
        }
    }

    /// Returns whether a refused value comes next, as after "unknown status:" or "user not found:".
    pub(super) fn follows_refusal(&self) -> bool {
        let left = self.left;
        if left.separator != Separator::Colon || self.expects_name() {
            return false;
        }
        if let Some(written) = PHRASES.lookup_results.iter().find_map(|result| self.template.strip_suffix(result)) {
            let subject = written.trim_end().rsplit(' ').next().unwrap_or_default();
            return lexicon::roles(subject.as_bytes()).has(Roles::ENTITY);
        }
        let explains = left.is(Roles::FAULT | Roles::PROSE | Roles::REASON | Roles::REPLY);
        left.is(Roles::TYPE) || left.rejection_left > 1 && !explains && (self.follows_thing() || !self.expects_code())
    }

    /// Returns whether this is a value such as the last word of "unsupported currency gold". In "invalid user id" it
    /// is not.
    fn is_refused_word(&self, token: MessageToken) -> bool {
        self.left.rejection_left > 1
            && self.left.is(Roles::ENTITY)
            && token.roles.is_plain()
            && !self.expects_name()
            && self.ends_phrase(1)
            && PHRASES.refusals.any_in(self.template)
    }

    /// Returns whether this is the value in "convert large to a BigInt". In "convert string to float" there is none.
    fn is_converted(&self, token: MessageToken) -> bool {
        let is_plain = token.shape == TokenShape::Lower && token.roles.is_plain() && self.text(token) != "null";
        is_plain && self.last_word() == "convert" && self.ahead(1).is_some_and(|next| self.text(next) == "to")
    }

    /// Returns the number of tokens left, if they are a refused value of a few words, such as "next Friday".
    pub(super) fn refused_tail(&self) -> Option<usize> {
        let tail = &self.tokens[self.at..];
        let is_word = |token: &MessageToken| {
            matches!(token.shape, TokenShape::Lower | TokenShape::Capital | TokenShape::Camel | TokenShape::Number)
        };
        let is_value = (2..=4).contains(&tail.len())
            && tail.iter().all(|token| is_word(token) && !token.roles.has(Roles::FAULT | Roles::GRAMMAR))
            && tail.iter().any(|token| !token.roles.has(Roles::KNOWN));
        (is_value && self.follows_refusal()).then_some(tail.len())
    }

    /// Returns whether this is a state, as in "from draft to paid" or "in state draft".
    fn is_state(&self, token: MessageToken) -> bool {
        if token.roles.has(Roles::TYPE) || !matches!(token.shape, TokenShape::Lower | TokenShape::Upper) {
            return false;
        }
        match self.last_word() {
            "from" => self.ahead(1).is_some_and(|next| self.text(next) == "to") && self.ends_phrase(3),
            "to" => self.template.ends_with("from … to") && self.ends_phrase(1),
            "state" | "status" => {
                self.left.earlier_roles.has(Roles::GRAMMAR) && token.roles.is_plain() && self.ends_phrase(1)
            }
            _ => false,
        }
    }

    /// Returns whether a word here would be a value unless it is an ordinary word, as after "tenant" or "for".
    pub(super) fn is_instance_slot(&self) -> bool {
        let left = self.left;
        let is_data = self.follows_thing() || left.is(Roles::LITERAL) && !left.is(Roles::GRAMMAR);
        let fits = match left.separator {
            Separator::Space => is_data || left.is(Roles::OWNER),
            Separator::Colon => is_data && self.ends_phrase(1),
            _ => false,
        };
        fits && !self.expects_name()
    }

    /// Returns whether this is a unit, a month or a weekday next to a number.
    pub(super) fn is_part_of_value(&self, token: MessageToken) -> bool {
        let is_numeric = |count: usize| {
            matches!(self.shape_ahead(count), Some(TokenShape::Number | TokenShape::Compound))
                || self.roles_ahead(count).has(Roles::DATE)
        };
        let is_date = token.roles.has(Roles::DATE) && token.shape != TokenShape::Lower;
        token.roles.has(Roles::UNIT) && self.follows_gap()
            || is_date && (self.gap_end.is_some() || is_numeric(1) || is_numeric(2))
    }
}
