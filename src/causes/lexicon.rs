//! Looks up the roles of a word, which `words.txt` lists.
//!
//! A role says what a word means for its neighbours. For example, "column" has the role `NAMING`, so the word after it
//! is a name in the program. Templating and masking use roles to tell ordinary words from values.

use std::ops::BitOr;
use std::sync::LazyLock;

use foldhash::HashMap;
use serde::Deserialize;

use super::chars::looks_random;
use super::phrases::{self, Phrases};

pub const WORDS: &str = include_str!("words.txt");
/// The length beyond which a word is not looked up. No listed word is longer.
const MAX_WORD_BYTES: usize = 32;

/// A set of roles.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Roles(u32);

macro_rules! roles {
    ($($name:ident = $bit:literal,)*) => {
        impl Roles {
            $(pub const $name: Self = Self(1 << $bit);)*
            const NAMED: &[(&str, Self)] = &[$((stringify!($name), Self::$name)),*];
        }
    };
}

// Each role has a bit, and is explained at its heading in `words.txt`.
roles! {
    KNOWN = 0, GRAMMAR = 1, FAULT = 2, ENTITY = 3, OWNER = 4, LITERAL = 5, NAMING = 6, CODE = 7, REPLY = 8,
    REASON = 9, REJECTING = 10, PROSE = 11, TYPE = 12, UNIT = 13, DATE = 14, GERMAN = 15, PERSON = 16,
    SUFFIX = 17, SOURCE = 18, ROOT = 19, LIBRARY = 20, PARTICLE = 21, ACRONYM = 22,
    PLACE = 23,
}

impl Roles {
    /// Returns whether the set has any of the `wanted` roles.
    pub fn has(self, wanted: Self) -> bool {
        self.0 & wanted.0 != 0
    }

    /// Returns whether the word says nothing about its neighbours.
    pub fn is_plain(self) -> bool {
        self.0 & !(Self::KNOWN | Self::ROOT | Self::SUFFIX | Self::LIBRARY).0 == 0
    }
}

impl BitOr for Roles {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

static AFFIXES: LazyLock<Affixes> = LazyLock::new(|| phrases::load(include_str!("affixes.toml")));

/// The contents of `affixes.toml`.
#[derive(Deserialize)]
struct Affixes {
    prefixes: Phrases,
    endings: Vec<WordEnding>,
}

#[derive(Deserialize)]
struct WordEnding {
    ending: String,
    #[serde(default)]
    restored: String,
}

/// The roles of each word, by its hash. With the hash as the key, a lookup need not copy the word into lower case.
static BY_HASH: LazyLock<HashMap<u64, Roles>> = LazyLock::new(|| {
    let mut words = HashMap::<u64, Roles>::default();
    let mut roles = Roles::default();
    for line in WORDS.lines().filter(|line| !line.starts_with('#')) {
        if let Some(heading) = line.strip_prefix('[') {
            let named = Roles::NAMED.iter().filter(|(name, _)| heading.split([' ', ']']).any(|word| word == *name));
            roles = named.fold(Roles::default(), |all, (_, role)| all | *role);
        } else {
            for word in line.split_whitespace() {
                let entry = words.entry(hash(word.as_bytes())).or_default();
                *entry = *entry | roles;
            }
        }
    }
    words
});

/// Returns the FNV-1a hash of the word, ignoring ASCII case.
fn hash(word: &[u8]) -> u64 {
    word.iter().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte.to_ascii_lowercase())).wrapping_mul(0x100_0000_01b3)
    })
}

/// Returns the roles of exactly this word.
pub fn listed(word: &[u8]) -> Roles {
    if word.len() > MAX_WORD_BYTES { Roles::default() } else { BY_HASH.get(&hash(word)).copied().unwrap_or_default() }
}

/// Returns the roles of the word. It is also `KNOWN` if it is a known word with a prefix or an ending.
pub fn roles(word: &[u8]) -> Roles {
    let roles = listed(word);
    let is_known = |word: &[u8]| listed(word).has(Roles::KNOWN) || is_inflected(word);
    let is_prefixed = || {
        AFFIXES
            .prefixes
            .iter()
            .filter_map(|prefix| word.strip_prefix(prefix.as_bytes()))
            .any(|rest| rest.len() >= 4 && is_known(rest))
    };
    if roles.has(Roles::KNOWN) || word.len() > MAX_WORD_BYTES || !(is_inflected(word) || is_prefixed()) {
        roles
    } else {
        roles | Roles::KNOWN
    }
}

/// Returns whether a name is random letters. `toISOString` and `NoSuchKey` look so, but are made of known words.
pub fn is_random(name: &[u8]) -> bool {
    let words = name.chunk_by(|_, next| next.is_ascii_lowercase());
    let known = words.filter(|word| word.len() >= 2 && roles(word).has(Roles::KNOWN));
    looks_random(name) && known.map(<[u8]>::len).sum::<usize>() * 3 < name.len() * 2
}

/// Returns whether this is a known word with an ending, such as "retried".
fn is_inflected(word: &[u8]) -> bool {
    AFFIXES.endings.iter().any(|WordEnding { ending, restored }| {
        let Some(stem) = word.strip_suffix(ending.as_bytes()).filter(|stem| stem.len() >= 3) else { return false };
        let mut base = [0; MAX_WORD_BYTES];
        base[..stem.len()].copy_from_slice(stem);
        base[stem.len()..stem.len() + restored.len()].copy_from_slice(restored.as_bytes());
        // A last letter may be doubled before an ending, as in "stopped".
        let is_doubled = stem[stem.len() - 1] == stem[stem.len() - 2];
        listed(&base[..stem.len() + restored.len()]).has(Roles::KNOWN)
            || is_doubled && listed(&stem[..stem.len() - 1]).has(Roles::KNOWN)
    })
}
