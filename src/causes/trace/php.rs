//! Reads PHP's stack traces, as `(string) $exception` and `getTraceAsString()` print them.
//!
//! ```text
//! PDOException: server has gone away in /app/vendor/db/Connection.php:9
//! Stack trace:
//! #0 /app/Jobs/Charge.php(5): Db\Connection->run()
//! #1 /app/worker.php(7): App\Jobs\Charge->save()
//! #2 {main}
//!
//! Next QueryException: …
//! ```
//!
//! The root exception comes first, and each wrapper follows after "Next". A frame has a function and the place that
//! *called* it. So the file that a function is in stands one line above it.

use super::frame::{FrameCandidate, FrameOwner, Naming};
use super::{FrameRules, MAX_CHAIN, PHRASES, StackFrame, Trace, lines, split};

/// How many frames an error handler may add on top. Laravel's, which turns warnings into exceptions, adds two.
const MAX_HANDLER_FRAMES: usize = 3;

/// A line of a file. The file is empty for code inside PHP itself.
#[derive(Clone, Copy, Default, PartialEq)]
struct CodeLine<'a> {
    file: &'a str,
    number: &'a str,
}

/// One frame.
struct PhpCall<'a> {
    function: &'a str,
    caller: CodeLine<'a>,
}

pub fn is_frame(line: &str) -> bool {
    after_number(line).is_some_and(|rest| rest == "{main}") || call(line).is_some()
}

pub fn read<'a>(stack: &'a str, rules: &FrameRules) -> Trace<'a> {
    let mut trace = Trace::default();
    for section in stack.split("\n\nNext ").take(MAX_CHAIN) {
        let (header, frames) = split(section);
        let (header, thrown_at) = read_header(header);
        trace.headers.push(header);
        trace.frame = trace.frame.or_else(|| innermost(frames, thrown_at, rules));
    }
    trace.headers.reverse();
    trace
}

/// Returns `Charge::handle` for `App\Jobs\Charge->handle`, and `Charge::{closure}` for a closure in that class.
pub fn short_name(function: &str) -> String {
    let without_namespace = |name: &str| name.rsplit('\\').next().unwrap_or_default().to_owned();
    // From PHP 8.4 on, the name of a closure holds its line number.
    let function =
        function.find("{closure").map_or(function.into(), |start| format!("{}{{closure}}", &function[..start]));
    match function.split_once("->").or_else(|| function.split_once("::")) {
        Some((class, method)) => {
            // The name of an anonymous class goes on with `@anonymous` and a path.
            let class = class.split('@').next().unwrap_or_default();
            format!("{}::{}", without_namespace(class), without_namespace(method))
        }
        None => without_namespace(&function),
    }
}

/// Returns the class and message, and the place where the exception was thrown.
fn read_header(header: &str) -> (&str, Option<CodeLine<'_>>) {
    let header = header.trim_end_matches("Stack trace:").trim_ascii();
    let header = match header.split_once("Uncaught ") {
        Some((prefix, rest)) if prefix.contains("Fatal error:") || prefix.is_empty() => rest,
        _ => header,
    };
    if let Some((text, place)) = header.rsplit_once(" in ")
        && let Some((file, number)) = place.rsplit_once(':')
        && number.parse::<u32>().is_ok()
    {
        return (text, Some(CodeLine { file, number }));
    }
    (header, None)
}

fn innermost<'a>(frames: &'a str, thrown_at: Option<CodeLine<'a>>, rules: &FrameRules) -> Option<StackFrame<'a>> {
    let calls = || lines(frames).filter_map(|(_, line)| call(line));
    // A built-in function or an error handler has the same place as its caller, and is not where the fault is.
    let built_in = calls().take(MAX_HANDLER_FRAMES).position(|call| Some(call.caller) == thrown_at);
    let mut inside = thrown_at;
    let candidates = calls().skip(built_in.map_or(0, |last| last + 1)).map(|PhpCall { function, caller }| {
        let guess = match inside {
            Some(place) => FrameOwner::library_if(place.file.is_empty() || PHRASES.php_libraries.any_in(place.file)),
            // With no header, the first function's file is not known. Laravel and Symfony put applications in `App`.
            None if function.starts_with("App\\") => FrameOwner::Application,
            None => FrameOwner::Doubtful,
        };
        let file = inside.unwrap_or_default().file;
        inside = Some(caller);
        FrameCandidate::new(Naming::Php, function, file, guess)
    });
    rules.innermost(candidates)
}

/// Reads `#1 /path/file.php(7): Class->method(arguments)` or `#1 [internal function]: Class->method()`.
fn call(line: &str) -> Option<PhpCall<'_>> {
    let rest = after_number(line)?;
    let (caller, called) = match rest.strip_prefix("[internal function]: ") {
        Some(called) => (CodeLine::default(), called),
        None => {
            let (place, called) = rest.split_once("): ")?;
            let (file, number) = place.rsplit_once('(')?;
            (CodeLine { file, number }, called)
        }
    };
    Some(PhpCall { function: called.split_once('(')?.0, caller })
}

/// Returns the rest of a line that starts like `#12 `.
fn after_number(line: &str) -> Option<&str> {
    let (number, rest) = line.strip_prefix('#')?.split_once(' ')?;
    number.parse::<u32>().ok()?;
    Some(rest)
}
