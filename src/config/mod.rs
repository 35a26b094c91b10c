//! The config file.

use crate::{causes, detect};

#[derive(Clone, Debug, Default)]
pub struct Config {
    pub causes: causes::Config,
    pub detect: detect::Config,
}
