//! The phrases that the readers of stack traces look for. `phrases.toml` holds them, and explains each list.

use std::sync::LazyLock;

use serde::Deserialize;

use crate::causes::phrases::{self, Phrases};

pub static PHRASES: LazyLock<TracePhrases> = LazyLock::new(|| phrases::load(include_str!("phrases.toml")));

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TracePhrases {
    pub frame_starts: Phrases,
    pub class_endings: Phrases,
    pub go_libraries: Phrases,
    pub python_libraries: Phrases,
    pub php_libraries: Phrases,
    pub rust_standard_library: Phrases,
    pub rust_libraries: Phrases,
    pub rust_crates: Phrases,
    pub elixir_libraries: Phrases,
}
