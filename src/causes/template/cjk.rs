//! Decides whether a template keeps a Korean, Chinese or Japanese word.
//!
//! These scripts have no capitals, so the name of a person or a place must be found by other signs: an honorific, a
//! common surname, or a word such as "customer" beside it. The name becomes a gap, and the rest of the word is kept.

use super::token::{MessageToken, TokenShape};
use super::{PHRASES, Separator, TemplateWriter};
use crate::causes::lexicon::{self, Roles};

/// The length of a Korean syllable in UTF-8.
const SYLLABLE_BYTES: usize = 3;

impl TemplateWriter<'_> {
    /// Keeps the word, with a gap for any name or unit in it.
    pub(super) fn cjk(&mut self, token: MessageToken) {
        let word = self.text(token);
        let (stem, particle) = without_particle(word);
        if self.follows_gap() && token.roles.has(Roles::UNIT) {
            return self.write_gap(1);
        }
        let is_after_unit = self.follows_gap() && lexicon::listed(stem.as_bytes()).has(Roles::UNIT);
        // The second form of "은(는)" stays as it is.
        if !token.is_spaced && (stem.is_empty() || is_after_unit) && !self.template.ends_with('(') {
            return self.write(particle, Roles::default(), 1);
        }
        let words = self.tokens[self.at..].iter().take_while(|token| token.shape == TokenShape::Cjk).count();
        let is_in_english = self.is_instance_slot()
            && self.last_word().len() > 1
            && token.is_spaced
            && self.roles_ahead(words).has(Roles::GRAMMAR);
        if is_in_english
            || self.left.separator == Separator::Assignment && self.left.is(Roles::KNOWN) && self.is_value_slot(token)
        {
            return self.write_gap(words);
        }
        let is_place = |word: &str| lexicon::listed(word.as_bytes()).has(Roles::PLACE);
        let (before, after) = match around_name(word).or_else(|| around_chinese_name(word)) {
            Some(around) => around,
            None if is_place(word) => ("", ""),
            None if is_place(stem) || stem.len() == 3 * SYLLABLE_BYTES && self.is_korean_name(stem) => ("", particle),
            None if self.is_korean_name(word) => ("", ""),
            None => return self.keep(token),
        };
        if !before.is_empty() {
            self.write(before, Roles::default(), 0);
        }
        self.write_gap(1);
        self.template.push_str(after);
        self.gap_end = None;
    }

    /// Returns whether the word starts with a surname, and stands beside a word for a person or a phone number.
    fn is_korean_name(&self, word: &str) -> bool {
        let is_listed = lexicon::listed(word.as_bytes()) != Roles::default();
        if is_listed
            || !(2..=4).contains(&(word.len() / SYLLABLE_BYTES))
            || !word.starts_with(|first| PHRASES.cjk.korean_surnames.contains(first))
        {
            return false;
        }
        let next = self.ahead(1).map_or("", |next| self.text(next));
        if PHRASES.cjk.korean_titles.any_starts(next) {
            return true;
        }
        let is_before_contact = next == "(" && self.shape_ahead(2) == Some(TokenShape::Value);
        if is_before_contact && self.left.is(Roles::PERSON) {
            return true;
        }
        let is_inflected = PHRASES.cjk.korean_endings.any_ends(word);
        let is_before_person = PHRASES.cjk.korean_persons.has(without_particle(next).0);
        let is_beside_person = is_before_contact || self.left.is(Roles::PERSON | Roles::OWNER);
        !is_inflected && (is_before_person || word.len() == 3 * SYLLABLE_BYTES && is_beside_person)
    }
}

/// Splits a Korean word into its stem and the usual form of its particle, which may be empty.
fn without_particle(word: &str) -> (&str, &str) {
    let mut particles = PHRASES.cjk.particles.iter();
    particles.find_map(|it| Some((word.strip_suffix(&it.form)?, it.usual.as_str()))).unwrap_or((word, ""))
}

/// Returns the text before and after the name in a phrase such as "用户张伟的余额" (user Zhang Wei's balance).
fn around_chinese_name(word: &str) -> Option<(&str, &str)> {
    let start = PHRASES.cjk.chinese_persons.iter().find_map(|person| Some(word.find(person)? + person.len()))?;
    let name = word[start..].split_once('的')?.0;
    let is_name = (2..=3).contains(&name.chars().count())
        && name.starts_with(|first| PHRASES.cjk.chinese_surnames.contains(first));
    is_name.then(|| (&word[..start], &word[start + name.len()..]))
}

/// Returns the text before and after a name that has an honorific, as in "홍길동님은" or "顧客の山田様には".
fn around_name(word: &str) -> Option<(&str, &str)> {
    let end = PHRASES.cjk.honorifics.iter().find_map(|honorific| word.find(honorific))?;
    let is_hiragana = |letter: char| ('\u{3040}'..='\u{309f}').contains(&letter);
    let before = word[..end].trim_end_matches(|letter| !is_hiragana(letter));
    let name = &word[before.len()..end];
    (name.chars().count() >= 2 && !lexicon::listed(name.as_bytes()).has(Roles::PERSON)).then(|| (before, &word[end..]))
}
