//! The words of error messages, and what each says of its neighbours. `words.txt` holds them by role.

use std::ops::BitOr;
use std::sync::LazyLock;

use foldhash::HashMap;

use super::chars::looks_random;

pub const WORDS: &str = include_str!("words.txt");
const MAX_WORD_BYTES: usize = 32;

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

// Each is explained at its heading in words.txt.
roles! {
    KNOWN = 0, GRAMMAR = 1, FAULT = 2, ENTITY = 3, OWNER = 4, LITERAL = 5, NAMING = 6, CODE = 7, REPLY = 8,
    REASON = 9, REJECTING = 10, PROSE = 11, TYPE = 12, UNIT = 13, DATE = 14, GERMAN = 15, PERSON = 16,
    SUFFIX = 17, SOURCE = 18, ROOT = 19, LIBRARY = 20, PARTICLE = 21, ACRONYM = 22,
    PLACE = 23,
}

impl Roles {
    /// Whether it has any of `wanted`.
    pub fn has(self, wanted: Self) -> bool {
        self.0 & wanted.0 != 0
    }

    /// It says nothing of its neighbours.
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

static BY_HASH: LazyLock<HashMap<u64, Roles>> = LazyLock::new(|| {
    let (mut words, mut roles) = (HashMap::<u64, Roles>::default(), Roles::default());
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

/// FNV-1a, ignoring ASCII case.
fn hash(word: &[u8]) -> u64 {
    word.iter().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte.to_ascii_lowercase())).wrapping_mul(0x100_0000_01b3)
    })
}

/// The roles of exactly this word.
pub fn listed(word: &[u8]) -> Roles {
    if word.len() > MAX_WORD_BYTES { Roles::default() } else { BY_HASH.get(&hash(word)).copied().unwrap_or_default() }
}

/// As `listed`, but an inflected form of a known word is known too.
pub fn roles(word: &[u8]) -> Roles {
    let roles = listed(word);
    let is_known = |word: &[u8]| listed(word).has(Roles::KNOWN) || is_inflected(word);
    let is_prefixed = || {
        ["un", "re", "de", "pre", "non", "sub", "mis"]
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

/// Short words make `toISOString` and `NoSuchKey` look random, but they are words.
pub fn is_random(name: &[u8]) -> bool {
    let words = name.chunk_by(|_, next| next.is_ascii_lowercase());
    let known = words.filter(|word| word.len() >= 2 && roles(word).has(Roles::KNOWN));
    looks_random(name) && known.map(<[u8]>::len).sum::<usize>() * 3 < name.len() * 2
}

fn is_inflected(word: &[u8]) -> bool {
    const ENDINGS: [(&str, &str); 15] = [
        ("s", ""),
        ("es", ""),
        ("ies", "y"),
        ("ed", ""),
        ("ed", "e"),
        ("ied", "y"),
        ("ing", ""),
        ("ing", "e"),
        ("ly", ""),
        ("able", ""),
        ("able", "e"),
        ("ion", ""),
        ("ion", "e"),
        ("ation", "e"),
        ("ment", ""),
    ];
    ENDINGS.iter().any(|(ending, restored)| {
        let Some(stem) = word.strip_suffix(ending.as_bytes()).filter(|stem| stem.len() >= 3) else { return false };
        let mut base = [0; MAX_WORD_BYTES];
        base[..stem.len()].copy_from_slice(stem);
        base[stem.len()..stem.len() + restored.len()].copy_from_slice(restored.as_bytes());
        let is_doubled = stem[stem.len() - 1] == stem[stem.len() - 2];
        listed(&base[..stem.len() + restored.len()]).has(Roles::KNOWN)
            || is_doubled && listed(&stem[..stem.len() - 1]).has(Roles::KNOWN)
    })
}
