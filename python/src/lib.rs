//! The native part of the Python package. `undrift/_native.pyi` has its types.

mod corrector;
mod errors;
mod job;
mod model;

use pyo3::prelude::*;

// The estimator makes many small, short-lived matrices, which this allocator is quick at.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<corrector::Corrector>()?;
    module.add_class::<job::Job>()?;
    module.add_class::<model::Model>()
}
