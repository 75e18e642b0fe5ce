//! The user's configuration and state directories.

use crate::model::{Error, Result};

pub fn find_user_directories() -> Result<impl etcetera::BaseStrategy> {
    etcetera::choose_base_strategy().map_err(|error| Error::config(error, "Set HOME"))
}
