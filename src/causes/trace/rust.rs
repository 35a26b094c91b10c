//! Reads Rust's panics, and the backtraces of panics and of errors.
//!
//! ```text
//! thread 'worker' (7) panicked at src/billing.rs:40:9:
//! called `Option::unwrap()` on a `None` value
//! stack backtrace:
//!    0: core::option::unwrap_failed
//!              at /rustc/5980761/library/core/src/option.rs:2236:5
//!    1: <shop::billing::Job as shop::Run>::run::{{closure}}
//!              at ./src/billing.rs:40:9
//! ```
//!
//! Backtraces are off by default. Then the file in the panic's first line takes the place of a frame.

use super::frame::{FrameCandidate, FrameOwner, Naming, without_line_number};
use super::{FrameRules, PHRASES, Trace, lines};

const PANICKED: &str = "panicked at ";

/// Returns whether the text starts with the first line of a panic.
pub fn is_panic(text: &str) -> bool {
    let text = text.trim_ascii_start();
    text.starts_with(PANICKED) || text.starts_with("thread '") && text.contains(PANICKED)
}

pub fn is_frame(line: &str) -> bool {
    symbol(line).is_some()
}

/// Reads a panic or an error. `header` is the text before the first frame.
///
/// The "Caused by" list of an error stays in its message, because its last item alone seldom says what was being done.
pub fn read<'a>(header: &'a str, frames: &'a str, rules: &FrameRules) -> Trace<'a> {
    let is_after_message = |line: &str| line.eq_ignore_ascii_case("stack backtrace:") || line.starts_with("note: ");
    let end = lines(header).find(|(_, line)| is_after_message(line)).map_or(header.len(), |(start, _)| start);
    let header = header[..end].trim_ascii();
    let (message, place) = read_panic(header).unwrap_or((header, ""));
    let file = without_line_number(place);
    let guess = if file.is_empty() || PHRASES.rust_standard_library.any_in(file) {
        FrameOwner::Library
    } else {
        FrameOwner::Doubtful
    };
    let next_lines = lines(frames).skip(1).map(|(_, line)| line).chain([""]);
    let backtrace = lines(frames).zip(next_lines).filter_map(|((_, line), next_line)| frame(line, next_line));
    let frame = rules.innermost(backtrace.chain([FrameCandidate::new(Naming::WithFile, "", file, guess)]));
    Trace { headers: vec![message], frame, source: None }
}

/// Returns `Job::run` for `<shop::Job<T> as shop::Run>::run::{{closure}}::h0123456789abcdef`.
pub fn short_name(function: &str) -> String {
    let (path, method) = match function.strip_prefix('<').and_then(|rest| rest.rsplit_once(">::")) {
        Some((inside, method)) => (inside.split([' ', '<']).next().unwrap_or_default(), method),
        None => (function, ""),
    };
    let is_hash =
        |part: &str| part.len() == 17 && part.starts_with('h') && part[1..].bytes().all(|it| it.is_ascii_hexdigit());
    let parts: Vec<_> = (path.split("::").chain(method.split("::")))
        .filter_map(|part| part.split(['<', '[', '{']).next())
        .filter(|part| !part.is_empty() && !part.ends_with('>') && !is_hash(part))
        .collect();
    parts[parts.len().saturating_sub(2)..].join("::")
}

/// Returns the message and the place of a panic.
fn read_panic(header: &str) -> Option<(&str, &str)> {
    if !is_panic(header) {
        return None;
    }
    let (_, rest) = header.split_once(PANICKED)?;
    // Before Rust 1.73, the message came first, in quotes.
    if let Some(quoted) = rest.strip_prefix('\'') {
        return quoted.rsplit_once("', ");
    }
    let (place, message) = rest.split_once(char::is_whitespace)?;
    Some((message.trim_ascii(), place))
}

/// Reads one frame. Its file is on the next line, if the program has debug information.
fn frame<'a>(line: &'a str, next_line: &'a str) -> Option<FrameCandidate<'a>> {
    let function = symbol(line)?;
    let file = without_line_number(next_line.trim_ascii_start().strip_prefix("at ").unwrap_or_default());
    let crate_name = function.trim_start_matches(['<', '&']).split([':', '[', ' ']).next()?;
    let is_library = !function.contains("::")
        || PHRASES.rust_crates.has(crate_name)
        // A library's code for any type, as in `<F as Future>::poll`.
        || !crate_name.starts_with(|first: char| first.is_ascii_lowercase())
        || PHRASES.rust_standard_library.any_in(file)
        || PHRASES.rust_libraries.any_in(file);
    Some(FrameCandidate::new(Naming::Rust, function, file, FrameOwner::library_if(is_library)))
}

/// Returns the function in `  12: shop::run` or `  12:     0x55611bd358b6 - shop::run`.
fn symbol(line: &str) -> Option<&str> {
    let line = line.trim_ascii_start();
    if !line.starts_with(|first: char| first.is_ascii_digit()) {
        return None;
    }
    let rest = line.trim_start_matches(|first: char| first.is_ascii_digit()).strip_prefix(": ")?.trim_ascii_start();
    if rest.starts_with("0x") {
        return Some(rest.split_once(" - ")?.1);
    }
    // The items of "Caused by" are numbered too, but they are sentences.
    let first_word = rest.split([' ', '<']).next()?;
    let is_one_path = first_word.contains("::") && !rest[first_word.len()..].starts_with(' ');
    let is_method = rest.starts_with('<') && rest.contains(">::");
    (is_one_path || is_method || matches!(rest, "<unknown>" | "rust_begin_unwind")).then_some(rest)
}
