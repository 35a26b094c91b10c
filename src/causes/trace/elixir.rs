//! Reads Elixir's stack traces, as `Exception.format` prints them.
//!
//! ```text
//! ** (ArithmeticError) bad argument in arithmetic expression
//!     :erlang.div(1, 0)
//!     (shop 0.1.0) lib/shop/charge.ex:4: anonymous fn/1 in Shop.Charge.lines/1
//!     (elixir 1.14.0) lib/enum.ex:1658: Enum.map/2
//! ```
//!
//! A frame names its application, its file and its function. A built-in or missing function has no file.

use super::frame::{FrameCandidate, FrameOwner, Naming, without_line_number};
use super::{FrameRules, PHRASES, Trace, lines};

pub fn is_frame(line: &str) -> bool {
    frame(line).is_some()
}

/// Reads a trace. `header` is the text before the first frame that has a file.
pub fn read<'a>(header: &'a str, frames: &'a str, rules: &FrameRules) -> Trace<'a> {
    let header = match header.rsplit_once('\n') {
        Some((message, last_line)) if is_call_without_file(last_line) => message.trim_ascii_end(),
        _ => header,
    };
    // A logger may put a line before the exception. A process that exits repeats the exception that stopped it.
    let mut headers: Vec<_> = lines(header)
        .filter(|(_, line)| line.trim_ascii_start().starts_with("** (") && !line.contains("** (EXIT"))
        .map(|(start, _)| header[start..].trim_ascii_start())
        .take(2)
        .collect();
    if headers.is_empty() {
        headers.push(header);
    }
    Trace { headers, frame: rules.innermost(lines(frames).filter_map(|(_, line)| frame(line))), source: None }
}

/// Returns whether this is a frame such as `:erlang.div(1, 0)` or `Shop.Tax.rate(1)`.
fn is_call_without_file(line: &str) -> bool {
    let Some((function, _)) = after_application(line).1.split_once('(') else { return false };
    line.starts_with("    ") && line.ends_with(')') && function.contains('.') && !function.contains(' ')
}

/// Reads `(application 1.0.0) lib/file.ex:9: Module.function/1`. The arguments may stand in place of `/1`.
fn frame(line: &str) -> Option<FrameCandidate<'_>> {
    let (application, rest) = after_application(line);
    let (place, called) = rest.split_at(memchr::memchr(b' ', rest.as_bytes())?);
    let file = without_line_number(place.strip_suffix(':')?);
    let is_erlang = file.ends_with(".erl");
    if !(is_erlang || file.ends_with(".ex") || file.ends_with(".exs")) {
        return None;
    }
    let called = called.split('(').next()?;
    // A closure is printed as "anonymous fn/1 in Module.function/1".
    let function = called.rsplit(' ').next()?.split('/').next()?;
    let is_library = is_erlang
        || !function.starts_with(|first: char| first.is_ascii_uppercase())
        || file.starts_with("deps/")
        || file.contains("/deps/")
        || PHRASES.elixir_libraries.has(application);
    Some(FrameCandidate::new(Naming::Dotted, function, file, FrameOwner::library_if(is_library)))
}

/// Returns the name of the frame's application, which may be empty, and the rest of the line.
fn after_application(line: &str) -> (&str, &str) {
    let line = line.trim_ascii_start();
    match line.strip_prefix('(').and_then(|rest| rest.split_once(") ")) {
        Some((name_and_version, rest)) => (name_and_version.split(' ').next().unwrap_or_default(), rest),
        None => ("", line),
    }
}
