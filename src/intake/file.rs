//! Reads a file of event lines, with a progress bar on long runs.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use super::{Line, LineError, MAX_LINE_BYTES};

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("cannot read {name}: {error}")]
    Io { name: String, error: io::Error },
    #[error("{name} line {number}: {error}")]
    Line { name: String, number: u64, error: LineError },
}

pub struct EventFile {
    name: String,
    reader: BufReader<Box<dyn Read + Send>>,
    progress: ProgressBar,
}

impl EventFile {
    /// `-` is standard input.
    pub fn open(path: &Path) -> Result<Self, FileError> {
        let (name, size, input): (String, _, Box<dyn Read + Send>) = if path == Path::new("-") {
            ("standard input".into(), None, Box::new(io::stdin()))
        } else {
            let name = path.display().to_string();
            let file = File::open(path).map_err(|error| FileError::Io { name: name.clone(), error })?;
            (name, file.metadata().ok().map(|about| about.len()), Box::new(file))
        };
        let template = if size.is_some() { "{wide_bar} {bytes}/{total_bytes} {eta}" } else { "{spinner} {bytes}" };
        let progress = ProgressBar::with_draw_target(size, ProgressDrawTarget::stderr_with_hz(4))
            .with_style(ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()))
            .with_finish(ProgressFinish::AndClear);
        let input: Box<dyn Read + Send> = Box::new(progress.wrap_read(input));
        Ok(Self { name, reader: BufReader::with_capacity(1 << 18, input), progress })
    }

    /// Hide it while printing to the same terminal.
    pub fn progress(&self) -> ProgressBar {
        self.progress.clone()
    }

    /// Stops at the first bad line, and names it.
    pub fn for_each(mut self, mut visit: impl FnMut(&Line<'_>) -> Result<(), LineError>) -> Result<(), FileError> {
        let mut bytes = Vec::new();
        for number in 1.. {
            bytes.clear();
            match (&mut self.reader).take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', &mut bytes) {
                Ok(0) => break,
                Ok(_) => {}
                Err(error) => return Err(FileError::Io { name: self.name, error }),
            }
            if let Err(error) = Line::parse(&bytes).and_then(|line| line.map_or(Ok(()), |line| visit(&line))) {
                return Err(FileError::Line { name: self.name, number, error });
            }
        }
        Ok(())
    }
}
