//! Masks the log lines of sources. They work with the real names of queues, which must not reach the log.

use std::io::{self, Write};
use std::sync::{PoisonError, RwLock};

use tracing::Metadata;
use tracing_subscriber::fmt::MakeWriter;

use super::QueueMask;

/// The log belongs to the whole process, and so does its mask. Only the daemon sets one.
static MASK: RwLock<Option<QueueMask>> = RwLock::new(None);

/// Where the log goes: to standard error, after the lines of sources have been masked.
pub struct MaskedStderr;

impl MaskedStderr {
    pub fn set_mask(mask: QueueMask) {
        *MASK.write().unwrap_or_else(PoisonError::into_inner) = Some(mask);
    }
}

impl MakeWriter<'_> for MaskedStderr {
    type Writer = LogLineWriter;

    fn make_writer(&self) -> LogLineWriter {
        LogLineWriter { is_from_source: false }
    }

    fn make_writer_for(&self, line: &Metadata<'_>) -> LogLineWriter {
        LogLineWriter { is_from_source: line.target().starts_with("dlqd::sources") }
    }
}

/// Writes one line of the log, which arrives whole.
pub struct LogLineWriter {
    is_from_source: bool,
}

impl Write for LogLineWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        match &*MASK.read().unwrap_or_else(PoisonError::into_inner) {
            Some(mask) if self.is_from_source => {
                let masked = mask.message(String::from_utf8_lossy(line).trim_end()) + "\n";
                io::stderr().write_all(masked.as_bytes())?;
            }
            _ => io::stderr().write_all(line)?,
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}
