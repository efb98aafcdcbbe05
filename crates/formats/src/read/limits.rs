//! The limit on the width of an input.

use undrift_core::error::{Error, Result};

pub const MOST_COLUMNS: usize = 4096;

pub fn check_width(name: &str, columns: usize) -> Result<()> {
    if columns > MOST_COLUMNS {
        return Err(Error::failure(format!(
            "{name} has too many columns: the limit is {MOST_COLUMNS}. Leave out those that are not needed."
        )));
    }
    Ok(())
}
