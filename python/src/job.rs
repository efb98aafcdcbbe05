//! Runs long work on its own thread, while the caller's thread checks for Ctrl-C.

use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use arrow_array::ffi_stream::RecordBatchStreamReader;
use arrow_pyarrow::PyArrowType;
use pyo3::prelude::*;
use undrift::embedding;

use crate::errors::raised;

const SIGNAL_CHECKS: Duration = Duration::from_millis(50);
/// The size of a main thread's stack.
const STACK_BYTES: usize = 8 << 20;

#[pyclass(frozen, module = "undrift._native")]
pub struct Job(embedding::Job);

impl Job {
    fn attend<T: Send>(&self, py: Python<'_>, work: impl FnOnce() -> Result<T, undrift::Error> + Send) -> PyResult<T> {
        py.detach(|| {
            std::thread::scope(|scope| {
                let (working, ended) = mpsc::channel::<()>();
                let builder = std::thread::Builder::new().stack_size(STACK_BYTES);
                let worker = builder.spawn_scoped(scope, move || {
                    let _until_it_ends = working;
                    work()
                })?;
                while ended.recv_timeout(SIGNAL_CHECKS) == Err(RecvTimeoutError::Timeout) {
                    Python::attach(|py| py.check_signals()).inspect_err(|_| self.0.interrupt())?;
                }
                worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(raised)
            })
        })
    }
}

#[pymethods]
impl Job {
    #[new]
    fn new() -> Self {
        Self(embedding::Job::default())
    }

    fn spool(&self, py: Python<'_>, table: PyArrowType<RecordBatchStreamReader>, path: PathBuf) -> PyResult<()> {
        self.attend(py, || self.0.spool(table.0, &path))
    }

    fn train(&self, py: Python<'_>, file: Option<PathBuf>, settings: Vec<String>) -> PyResult<String> {
        self.attend(py, || self.0.train(file.as_deref(), &settings))
    }

    fn run(&self, py: Python<'_>, file: Option<PathBuf>, settings: Vec<String>) -> PyResult<String> {
        self.attend(py, || self.0.run(file.as_deref(), &settings))
    }

    fn report(&self, py: Python<'_>, folder: PathBuf, file: Option<PathBuf>, devices: Vec<String>) -> PyResult<String> {
        self.attend(py, || self.0.report(&folder, file.as_deref(), &devices))
    }

    fn take_log(&self) -> Vec<String> {
        self.0.take_log()
    }
}
