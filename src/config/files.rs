//! The files that a config is made of: the config file, its secret files, and its certificates.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use config::{Value, ValueKind};

use super::Config;

/// What the files of a config held at one moment. It has secrets, so it cannot be printed.
///
/// Contents are compared, and not times or inodes. So it does not matter whether a file is written in place, renamed,
/// or swapped behind a symbolic link as Kubernetes does it.
#[derive(Clone, Default, PartialEq)]
pub struct ConfigFiles(BTreeMap<PathBuf, FileContents>);

#[derive(Clone, PartialEq)]
enum FileContents {
    Bytes(Vec<u8>),
    /// The file is missing, or dlqd may not read it.
    Unreadable,
    /// The file is a pipe or a device. It is not read here, because that would use it up.
    Stream,
}

impl ConfigFiles {
    /// What the same files hold now.
    pub fn read_again(&self) -> Self {
        Self(self.0.keys().map(|path| (path.clone(), FileContents::read(path))).collect())
    }

    /// A file that can be read only once, such as `/dev/stdin`.
    pub fn stream(&self) -> Option<&Path> {
        self.0.iter().find(|(_, contents)| **contents == FileContents::Stream).map(|(path, _)| path.as_path())
    }

    /// The files that are new, or whose contents differ.
    pub fn changed_since(&self, before: &Self) -> BTreeSet<PathBuf> {
        let changed = self.0.iter().filter(|(path, contents)| before.0.get(*path) != Some(*contents));
        changed.map(|(path, _)| path.clone()).collect()
    }

    /// A file that holds nothing but white space, and did not do so before.
    pub fn emptied_since(&self, before: &Self) -> Option<&Path> {
        let is_empty = |files: &Self, path: &Path| files.bytes(path).is_some_and(|bytes| bytes.trim_ascii().is_empty());
        self.0.keys().map(PathBuf::as_path).find(|path| is_empty(self, path) && !is_empty(before, path))
    }

    /// Whether any file has become shorter.
    pub fn has_shrunk_since(&self, before: &Self) -> bool {
        self.0.keys().any(|path| match (self.bytes(path), before.bytes(path)) {
            (Some(new), Some(old)) => new.len() < old.len(),
            _ => false,
        })
    }

    pub(super) fn add(&mut self, path: &Path) {
        self.0.entry(path.to_owned()).or_insert_with(|| FileContents::read(path));
    }

    /// Adds each `{ file = "path" }` in the settings. This works on the untyped settings, because a config whose secret
    /// file is missing cannot be built, and that file must be watched too.
    pub(super) fn add_secrets(&mut self, settings: &Value) {
        match &settings.kind {
            ValueKind::Table(table) => match table.get("file").map(|value| &value.kind) {
                Some(ValueKind::String(path)) if table.len() == 1 => self.add(Path::new(path)),
                _ => table.values().for_each(|value| self.add_secrets(value)),
            },
            ValueKind::Array(values) => values.iter().for_each(|value| self.add_secrets(value)),
            _ => {}
        }
    }

    /// Adds the certificates and keys of the sources and the receivers.
    pub(super) fn add_certificates(&mut self, config: &Config) {
        let of_sources = config.sources.values().flat_map(|source| source.tls_files());
        let of_receivers = config.receivers.values().filter_map(|receiver| receiver.ca.clone());
        for path in of_sources.chain(of_receivers) {
            self.add(&path);
        }
    }

    fn bytes(&self, path: &Path) -> Option<&[u8]> {
        match self.0.get(path)? {
            FileContents::Bytes(bytes) => Some(bytes),
            FileContents::Unreadable | FileContents::Stream => None,
        }
    }
}

impl FileContents {
    fn read(path: &Path) -> Self {
        if fs::metadata(path).is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir()) {
            return Self::Stream;
        }
        fs::read(path).map_or(Self::Unreadable, Self::Bytes)
    }
}
