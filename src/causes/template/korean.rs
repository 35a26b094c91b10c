//! Judges Korean, Chinese and Japanese words, which have no capitals to mark a name.

use super::token::{Shape, Token};
use super::{Link, Writer};
use crate::causes::lexicon::{self, Roles};

/// In bytes.
const SYLLABLE: usize = 3;
const HONORIFICS: [&str; 7] = ["님", "씨", "様", "さん", "さま", "先生", "女士"];
const SURNAMES: &str = "김이박최정강조윤장임한오서신권황안송류전홍고문양손배백허유남심노하곽성차우구민진나";
const CHINESE_SURNAMES: &str = "王李张刘陈杨黄赵吴周徐孙马朱胡郭何林高罗郑梁谢宋唐许韩冯邓曹";
/// A particle's form depends on the sound before it, and so on the value. Each is written one way.
#[rustfmt::skip]
const PARTICLES: [(&str, &str); 16] = [
    ("는", "은"), ("은", "은"), ("가", "이"), ("이", "이"), ("를", "을"), ("을", "을"), ("으로", "으로"),
    ("로", "으로"), ("와", "과"), ("과", "과"), ("의", "의"), ("에게", "에게"), ("에서", "에서"), ("에", "에"),
    ("께", "께"), ("입니다", "입니다"),
];

impl Writer<'_> {
    pub(super) fn cjk(&mut self, token: Token) {
        let word = self.text(token);
        let (stem, particle) = without_particle(word);
        if self.follows_gap() && token.roles.has(Roles::UNIT) {
            return self.gap(1);
        }
        let is_after_unit = self.follows_gap() && lexicon::listed(stem.as_bytes()).has(Roles::UNIT);
        // The second form of "은(는)" stays as it is.
        if !token.is_spaced && (stem.is_empty() || is_after_unit) && !self.out.ends_with('(') {
            return self.put(particle, Roles::default(), 1);
        }
        let words = self.tokens[self.at..].iter().take_while(|token| token.shape == Shape::Cjk).count();
        let is_in_english = self.is_instance_slot()
            && self.lead_word().len() > 1
            && token.is_spaced
            && self.roles_ahead(words).has(Roles::GRAMMAR);
        if is_in_english
            || self.lead.link == Link::Assignment && self.lead.is(Roles::KNOWN) && self.is_value_slot(token)
        {
            return self.gap(words);
        }
        let is_place = |word: &str| lexicon::listed(word.as_bytes()).has(Roles::PLACE);
        let around = around_name(word)
            .or_else(|| around_chinese_name(word))
            .or_else(|| is_place(word).then_some(("", "")))
            .or_else(|| is_place(stem).then_some(("", particle)))
            .or_else(|| self.is_korean_name(stem).then_some(("", particle)).filter(|_| stem.len() == 3 * SYLLABLE))
            .or_else(|| self.is_korean_name(word).then_some(("", "")));
        let Some((before, after)) = around else { return self.keep(token) };
        if !before.is_empty() {
            self.put(before, Roles::default(), 0);
        }
        self.gap(1);
        self.out.push_str(after);
        self.gap_end = None;
    }

    /// It starts with a surname, and stands beside a word for a person or before a phone number.
    fn is_korean_name(&self, word: &str) -> bool {
        let is_listed = lexicon::listed(word.as_bytes()) != Roles::default();
        if is_listed
            || !(2..=4).contains(&(word.len() / SYLLABLE))
            || !word.starts_with(|first| SURNAMES.contains(first))
        {
            return false;
        }
        let next = self.ahead(1).map_or("", |next| self.text(next));
        if ["고객님", "회원님", "님", "씨"].iter().any(|title| next.starts_with(title)) {
            return true;
        }
        let is_before_contact = next == "(" && self.shape_ahead(2) == Some(Shape::Value);
        if is_before_contact && self.lead.is(Roles::PERSON) {
            return true;
        }
        let is_inflected = word.ends_with(['이', '가', '을', '를', '는', '에', '의', '된', '할']);
        let is_before_person = ["고객", "회원", "사용자"].contains(&without_particle(next).0);
        let is_beside_person = is_before_contact || self.lead.is(Roles::PERSON | Roles::OWNER);
        !is_inflected && (is_before_person || word.len() == 3 * SYLLABLE && is_beside_person)
    }
}

fn without_particle(word: &str) -> (&str, &str) {
    PARTICLES.iter().find_map(|(form, usual)| Some((word.strip_suffix(form)?, *usual))).unwrap_or((word, ""))
}

/// As in "用户张伟的余额".
fn around_chinese_name(word: &str) -> Option<(&str, &str)> {
    let start = ["用户", "客户", "会员"].iter().find_map(|person| Some(word.find(person)? + person.len()))?;
    let name = word[start..].split_once('的')?.0;
    let is_name = (2..=3).contains(&name.chars().count()) && name.starts_with(|first| CHINESE_SURNAMES.contains(first));
    is_name.then(|| (&word[..start], &word[start + name.len()..]))
}

/// What comes before and after the name in "홍길동님은" or "顧客の山田様には".
fn around_name(word: &str) -> Option<(&str, &str)> {
    let end = HONORIFICS.iter().find_map(|honorific| word.find(honorific))?;
    let is_hiragana = |letter: char| ('\u{3040}'..='\u{309f}').contains(&letter);
    let before = word[..end].trim_end_matches(|letter| !is_hiragana(letter));
    let name = &word[before.len()..end];
    (name.chars().count() >= 2 && !lexicon::listed(name.as_bytes()).has(Roles::PERSON)).then(|| (before, &word[end..]))
}
