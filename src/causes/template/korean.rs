//! Judges Korean, Chinese and Japanese words, which have no capitals to mark a name.

use super::token::{Shape, Token};
use super::{Link, Writer};
use crate::causes::lexicon::{self, Roles};

const HONORIFICS: [&str; 7] = ["님", "씨", "様", "さん", "さま", "先生", "女士"];
const SURNAMES: &str = "김이박최정강조윤장임한오서신권황안송류전홍고문양손배백허유남심노하곽성차주우구민진나지엄채원천방공현함변염여추도소석선설마길연위표명기반왕금옥육인맹제모탁국어은편용";
/// A particle's form depends on the sound before it, and so on the value. Each is written one way.
const PARTICLES: [(&str, &str); 16] = [
    ("는", "은"),
    ("은", "은"),
    ("가", "이"),
    ("이", "이"),
    ("를", "을"),
    ("을", "을"),
    ("으로", "으로"),
    ("로", "으로"),
    ("와", "과"),
    ("과", "과"),
    ("의", "의"),
    ("에게", "에게"),
    ("에서", "에서"),
    ("에", "에"),
    ("께", "께"),
    ("입니다", "입니다"),
];

impl Writer<'_> {
    pub(super) fn cjk(&mut self, token: Token) {
        let word = self.text(token);
        let (stem, particle) = without_particle(word);
        let is_attached = self.follows_gap() && !token.is_spaced;
        let is_unit = |word: &str| lexicon::listed(word.as_bytes()).has(Roles::UNIT);
        if self.follows_gap() && token.roles.has(Roles::UNIT) {
            return self.gap(1);
        }
        if !token.is_spaced && stem.is_empty() || is_attached && is_unit(stem) {
            return self.put(particle, Roles::default(), 1);
        }
        if let Some((before, after)) = around_name(word) {
            if !before.is_empty() {
                self.put(before, Roles::default(), 0);
            }
            self.gap(1);
            self.out.push_str(after);
            self.gap_end = None;
        } else if self.is_korean_name(word) {
            self.gap(1);
        } else if self.is_korean_name(stem) {
            self.gap(1);
            self.out.push_str(particle);
            self.gap_end = None;
        } else if self.is_value_slot(token) && self.lead.link == Link::Assignment && self.lead.is(Roles::KNOWN)
            || self.lead.is(Roles::OWNER | Roles::ENTITY)
                && self.lead.link == Link::Space
                && token.is_spaced
                && self.roles_ahead(1).has(Roles::GRAMMAR)
        {
            self.gap(1);
        } else {
            self.keep(token);
        }
    }

    /// Three syllables that start with a surname, beside a word for a person or before a phone number.
    fn is_korean_name(&self, word: &str) -> bool {
        if word.len() != 9
            || !word.starts_with(|first| SURNAMES.contains(first))
            || lexicon::listed(word.as_bytes()) != Roles::default()
        {
            return false;
        }
        let next = self.ahead(1).map_or("", |next| self.text(next));
        let is_before_person = lexicon::listed(without_particle(next).0.as_bytes()).has(Roles::PERSON)
            && (next.contains('님') || next.starts_with("고객") || next.starts_with('씨'));
        let is_before_contact = next == "(" && self.shape_ahead(2) == Some(Shape::Value);
        let is_in_english = self.lead.is(Roles::OWNER | Roles::ENTITY);
        let is_common_noun = word.ends_with(['이', '가', '을', '를', '는', '에', '된', '할'])
            && self.text(self.tokens[self.at]).len() == 9;
        is_before_person || is_before_contact || is_in_english || self.lead.is(Roles::PERSON) && !is_common_noun
    }
}

fn without_particle(word: &str) -> (&str, &str) {
    PARTICLES.iter().find_map(|(form, usual)| Some((word.strip_suffix(form)?, *usual))).unwrap_or((word, ""))
}

/// What comes before and after the name in "홍길동님은" or "顧客の山田様には".
fn around_name(word: &str) -> Option<(&str, &str)> {
    let end = HONORIFICS.iter().find_map(|honorific| word.find(honorific))?;
    let is_hiragana = |letter: char| ('\u{3040}'..='\u{309f}').contains(&letter);
    let before = word[..end].trim_end_matches(|letter| !is_hiragana(letter));
    let name = &word[before.len()..end];
    (name.chars().count() >= 2 && !lexicon::listed(name.as_bytes()).has(Roles::PERSON)).then(|| (before, &word[end..]))
}
