use std::sync::Arc;

use serde::Deserialize;

use super::{Source, SourceConfig, SourceError};
use crate::model::Name;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "BullMqConfig")]
pub struct Config {}

pub fn open(_name: &Name, _config: &SourceConfig) -> Result<Arc<dyn Source>, SourceError> {
    Err(SourceError::Config("this build has no BullMq source".into()))
}
