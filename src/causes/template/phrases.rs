//! The phrases that templating looks for. `phrases.toml` holds them, and explains each list.

use std::sync::LazyLock;

use serde::Deserialize;

use crate::causes::phrases::{self, Phrases};

pub static PHRASES: LazyLock<TemplatePhrases> = LazyLock::new(|| phrases::load(include_str!("phrases.toml")));

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TemplatePhrases {
    pub skipped_lines: Phrases,
    pub appendices: Phrases,
    pub inline_appendices: Phrases,
    pub html_starts: Phrases,
    pub code_prefixes: Phrases,
    pub usual_statuses: Vec<u32>,
    pub after_status: Phrases,
    pub data_folders: Phrases,
    pub file_words: Phrases,
    pub said_of_names: Phrases,
    pub complaints: Phrases,
    pub lookup_results: Phrases,
    pub refusals: Phrases,
    pub parser_classes: Phrases,
    pub broken_json: Phrases,
    pub cjk: CjkPhrases,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CjkPhrases {
    pub honorifics: Phrases,
    pub korean_titles: Phrases,
    pub korean_persons: Phrases,
    pub korean_endings: Phrases,
    pub chinese_persons: Phrases,
    pub counters: Phrases,
    pub korean_surnames: String,
    pub chinese_surnames: String,
    pub particles: Vec<Particle>,
}

#[derive(Deserialize)]
pub struct Particle {
    pub form: String,
    pub usual: String,
}
