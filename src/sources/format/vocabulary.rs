//! Tells from a field's name what it probably holds. The words themselves are data, in `vocabulary.toml`.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::LazyLock;

use foldhash::HashMap;
use serde::Deserialize;

use super::built_in_table;

/// A name with more letters or words than these is data, not the name of a field.
const MAX_LETTERS: usize = 64;
const MAX_WORDS: usize = 10;
/// How many names a thread remembers. A queue's writers use a few dozen, and each takes about 100 bytes.
const MAX_REMEMBERED: usize = 1024;

thread_local! {
    /// The meanings of recent names. Each dead letter of a queue has the same names as the one before.
    static REMEMBERED: RefCell<HashMap<Box<[u8]>, NameMeaning>> = RefCell::default();
}

/// What a field holds, going by the end of its name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FieldRole {
    /// An error's message.
    ErrorText,
    /// An error's message, or an object or a list that describes errors.
    Error,
    /// Why something failed. Business events such as a failed payment have one too.
    FailureReason,
    /// Why something happened, such as a refund.
    Reason,
    Details,
    /// An error's message, the message that failed, or the text of a chat.
    Message,
    ErrorClass,
    ErrorCode,
    Code,
    Stack,
    JobType,
    Type,
    Name,
    Queue,
    Exchange,
    RoutingKey,
    Partition,
    Offset,
    Key,
    Headers,
    Properties,
    Group,
    Payload,
    /// The message that failed, under a name that says nothing else.
    Original,
    FailedAt,
    FirstFailedAt,
    Time,
    Attempts,
    /// The attempts after the first one.
    Retries,
    Id,
    Version,
    /// An object that may hold more of these fields.
    Context,
    /// A sign that the body is a log event, whose error is its content.
    LogLevel,
    Status,
    Encoding,
    /// Something that writers add to a wrapper, and that dlqd does not need.
    Bookkeeping,
    /// Any other name. It must stay the last role, because it gives their number.
    #[default]
    Unknown,
}

/// What a field's name says about it.
#[derive(Clone, Copy, Default)]
pub struct NameMeaning {
    pub role: FieldRole,
    /// It has a word such as `dlq`.
    pub says_dead_letter: bool,
    /// Its prefix has a word such as `original`.
    pub says_original: bool,
    /// Its prefix has a word that dlqd does not know, as `refundReason` has.
    pub has_unknown_prefix: bool,
    pub says_base64: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum WordKind {
    DeadLetter,
    Original,
    Filler,
    Base64,
    Format,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct VocabularyFile {
    dead_letter_words: String,
    original_words: String,
    filler_words: String,
    base64_words: String,
    format_words: String,
    endings: BTreeMap<FieldRole, String>,
}

struct Vocabulary {
    words: HashMap<Vec<u8>, WordKind>,
    endings: HashMap<Vec<u8>, FieldRole>,
}

static VOCABULARY: LazyLock<Vocabulary> = LazyLock::new(|| {
    fn entries<T: Copy>((meaning, list): (T, &String)) -> impl Iterator<Item = (Vec<u8>, T)> {
        list.split_whitespace().map(move |word| (word.into(), meaning))
    }
    let file: VocabularyFile = built_in_table(include_str!("vocabulary.toml"));
    let lists = [
        (WordKind::DeadLetter, &file.dead_letter_words),
        (WordKind::Original, &file.original_words),
        (WordKind::Filler, &file.filler_words),
        (WordKind::Base64, &file.base64_words),
        (WordKind::Format, &file.format_words),
    ];
    Vocabulary {
        words: lists.into_iter().flat_map(entries).collect(),
        endings: file.endings.iter().flat_map(|(&role, list)| entries((role, list))).collect(),
    }
});

/// A name in lower case and without separators, with where each of its words starts. It needs no allocation.
struct SplitName {
    letters: [u8; MAX_LETTERS],
    /// One more entry than there are words: the last is where the name ends.
    starts: [usize; MAX_WORDS + 1],
    words: usize,
}

impl SplitName {
    fn new(name: &[u8]) -> Option<Self> {
        let mut split = Self { letters: [0; MAX_LETTERS], starts: [0; MAX_WORDS + 1], words: 0 };
        let mut length = 0;
        for index in 0..name.len() {
            if !name[index].is_ascii_alphanumeric() {
                continue;
            }
            if starts_word(name, index) {
                split.words += 1;
            }
            *split.letters.get_mut(length)? = name[index].to_ascii_lowercase();
            length += 1;
            *split.starts.get_mut(split.words)? = length;
        }
        Some(split)
    }

    /// The words from `first` up to `end`, joined.
    fn joined(&self, first: usize, end: usize) -> &[u8] {
        &self.letters[self.starts[first]..self.starts[end]]
    }
}

/// Whether a word starts at this letter: after a separator, or at a capital as in `errorMessage` and `DLQReason`.
pub fn starts_word(name: &[u8], index: usize) -> bool {
    let Some(previous) = index.checked_sub(1).map(|previous| name[previous]) else { return true };
    let ends_capitals = || name.get(index + 1).is_some_and(u8::is_ascii_lowercase);
    !previous.is_ascii_alphanumeric()
        || (name[index].is_ascii_uppercase() && (!previous.is_ascii_uppercase() || ends_capitals()))
}

impl NameMeaning {
    pub fn of(name: &[u8]) -> Self {
        if name.len() > MAX_LETTERS {
            return Self::from_words(name);
        }
        REMEMBERED.with_borrow_mut(|remembered| {
            if let Some(&meaning) = remembered.get(name) {
                return meaning;
            }
            if remembered.len() == MAX_REMEMBERED {
                remembered.clear();
            }
            *remembered.entry(name.into()).or_insert(Self::from_words(name))
        })
    }

    fn from_words(name: &[u8]) -> Self {
        let mut meaning = Self::default();
        let Some(name) = SplitName::new(name) else { return meaning };
        let Vocabulary { words, endings } = &*VOCABULARY;
        let kind = |word: usize| words.get(name.joined(word, word + 1)).copied();

        let mut end = name.words;
        if end > 1 && matches!(kind(end - 1), Some(WordKind::Base64 | WordKind::Format)) {
            end -= 1;
            meaning.says_base64 = kind(end) == Some(WordKind::Base64);
        }
        let ending = (0..end).find_map(|first| Some((first, *endings.get(name.joined(first, end))?)));
        let (prefix_words, role) = ending.unwrap_or((end, FieldRole::Unknown));
        meaning.role = role;
        for word in 0..end {
            match kind(word) {
                Some(WordKind::DeadLetter) => meaning.says_dead_letter = true,
                _ if word >= prefix_words => {}
                Some(WordKind::Original) => meaning.says_original = true,
                Some(WordKind::Base64) => meaning.says_base64 = true,
                Some(WordKind::Filler | WordKind::Format) => {}
                None => meaning.has_unknown_prefix = true,
            }
        }
        meaning.says_original |= role == FieldRole::Original;
        meaning
    }
}
