//! The native part of `undrift.Model`.

use std::path::PathBuf;

use pyo3::prelude::*;

use crate::errors::raised;

#[pyclass(frozen, module = "undrift._native")]
pub struct Model(pub undrift::Model);

#[pymethods]
impl Model {
    #[staticmethod]
    fn load(path: PathBuf) -> PyResult<Self> {
        undrift::Model::load(path).map(Self).map_err(raised)
    }

    #[new]
    fn new(saved: &[u8]) -> PyResult<Self> {
        undrift::Model::from_bytes(saved).map(Self).map_err(raised)
    }

    fn to_bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    fn save(&self, path: PathBuf) -> PyResult<()> {
        self.0.copy_to(&path).map_err(raised)
    }

    fn names(&self) -> (Vec<&str>, Vec<String>, Vec<String>) {
        (self.0.columns(), self.0.channels().to_vec(), self.0.roles().actions.clone())
    }

    fn hash(&self) -> &str {
        self.0.hash()
    }
}
