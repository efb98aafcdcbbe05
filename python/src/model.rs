//! The native part of `undrift.Model`.

use std::path::PathBuf;

use pyo3::prelude::*;
use undrift::embedding;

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
        embedding::model_from(saved).map(Self).map_err(raised)
    }

    fn to_bytes(&self) -> &[u8] {
        embedding::model_bytes(&self.0)
    }

    fn save(&self, path: PathBuf) -> PyResult<()> {
        embedding::save_model(&self.0, &path).map_err(raised)
    }

    fn names(&self) -> (Vec<&str>, Vec<String>, Vec<String>) {
        (self.0.columns(), self.0.channels().to_vec(), embedding::actions(&self.0).to_vec())
    }

    fn hash(&self) -> &str {
        self.0.hash()
    }
}
