//! Finds the arguments that PHP and Elixir print in the frames of a stack trace.
//!
//! A frame such as `#0 /app/Job.php(5): Auth->login('jane', 'hunter2')` holds a job's data, with no key to say what each
//! value is. So a list of arguments is masked whole if it has any text in it.

use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::{MaskKind, MaskedSpan};
use crate::causes::chars::skip;

/// The first frame of PHP, the header of Elixir, and a file of Elixir.
static SIGNS: LazyLock<[Finder<'static>; 3]> = LazyLock::new(|| ["#0 ", "** (", ".ex:"].map(Finder::new));

/// Adds the arguments in the text's frames to `found`.
pub fn find(text: &[u8], found: &mut Vec<MaskedSpan>) {
    if memchr::memchr(b'\n', text).is_none() || !SIGNS.iter().any(|sign| sign.find(text).is_some()) {
        return;
    }
    let mut start = 0;
    let mut is_in_listed_argument = false;
    for line in text.split(|&byte| byte == b'\n') {
        let content = line.trim_ascii();
        let content_start = start + skip(line, 0, |byte| byte.is_ascii_whitespace());
        let content_end = content_start + content.len();
        if is_in_listed_argument {
            found.extend(MaskKind::Data.at(content_start..content_end));
        } else if let Some(open) = arguments_start(line)
            && line[open..].iter().any(|byte| b"'\"".contains(byte))
        {
            found.extend(MaskKind::Data.at(start + open..content_end - usize::from(content.ends_with(b")"))));
        }
        // Elixir may also list the arguments, each under a heading such as `# 1` and up to an empty line.
        let is_heading = matches!(content, [b'#', b' ', b'1'..=b'9']);
        is_in_listed_argument = is_heading || is_in_listed_argument && !content.is_empty();
        start += line.len() + 1;
    }
}

/// Returns the position after the bracket that opens the arguments, if the line is a frame.
fn arguments_start(line: &[u8]) -> Option<usize> {
    let after = |marker: &str| memchr::memmem::find(line, marker.as_bytes()).map(|at| at + marker.len());
    let function = match line {
        [b'#', b'0'..=b'9', ..] => after("]: ").into_iter().chain(after("): ")).min()?,
        // A frame of Elixir has a file before the function, unless the function is built in or missing.
        [b' ', b' ', b' ', b' ', ..] => match [".ex:", ".exs:", ".erl:"].into_iter().filter_map(after).min() {
            Some(line_number) => skip(line, line_number, |byte| byte.is_ascii_digit() || b": ".contains(&byte)),
            None if line[4..].starts_with(b"(") => skip(line, after(")")?, |byte| byte == b' '),
            None => skip(line, 0, |byte| byte == b' '),
        },
        _ => return None,
    };
    let open = skip(line, function, |byte| byte != b'(');
    let name = &line[function..open];
    let is_function = !name.is_empty() && (!name.contains(&b' ') || name.starts_with(b"anonymous fn"));
    (open < line.len() && is_function).then_some(open + 1)
}
