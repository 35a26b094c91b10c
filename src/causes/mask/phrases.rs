//! The phrases that masking looks for. `phrases.toml` holds them, and explains each list.

use std::sync::LazyLock;

use serde::Deserialize;

use super::MaskKind;
use super::keys::KeyKind;
use crate::causes::phrases::{self, Phrases};

pub static PHRASES: LazyLock<MaskPhrases> = LazyLock::new(|| phrases::load(include_str!("phrases.toml")));

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MaskPhrases {
    pub secret_urls: Phrases,
    pub link_words: Phrases,
    pub secret_prefixes: Phrases,
    pub password_hashes: Phrases,
    pub joined_keys: Phrases,
    pub fillers: Phrases,
    pub absent_values: Phrases,
    pub job_verbs: Phrases,
    pub token_schemes: Phrases,
    pub parameter_schemes: Phrases,
    pub pair_labels: Phrases,
    pub key_value_endings: Phrases,
    pub row_endings: Phrases,
    pub sql_clauses: Phrases,
    pub sql_keywords: Phrases,
    pub number_words: Phrases,
    pub password_flags: Vec<PasswordFlag>,
    pub issued_tokens: Vec<IssuedTokens>,
    pub number_labels: Vec<NumberLabels>,
    pub keys: Vec<KeyGroup>,
}

#[derive(Deserialize)]
pub struct PasswordFlag {
    pub program: String,
    pub flag: String,
}

#[derive(Deserialize)]
pub struct IssuedTokens {
    pub min_length: usize,
    pub prefixes: Phrases,
}

#[derive(Deserialize)]
pub struct NumberLabels {
    pub hides: MaskKind,
    pub min_digits: usize,
    pub max_digits: usize,
    pub labels: Phrases,
}

#[derive(Deserialize)]
pub struct KeyGroup {
    pub kind: KeyKind,
    pub names: Phrases,
}
