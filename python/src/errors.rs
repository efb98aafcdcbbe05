//! undrift's errors as the package's exceptions.

use pyo3::prelude::*;

pyo3::import_exception!(undrift._errors, Error);
pyo3::import_exception!(undrift._errors, UsageError);

pub fn raised(error: undrift::Error) -> PyErr {
    let message = error.to_string();
    if error.is_usage() { UsageError::new_err(message) } else { Error::new_err(message) }
}
