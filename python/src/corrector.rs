//! The native base class of `Corrector`. The Python subclass does not wrap `step` and `push`, which must be quick.

use numpy::{PyArray1, PyArrayDescrMethods, PyArrayMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use undrift::Anchor;
use undrift::embedding::{ControlLoop, CorrectedObservation};

use crate::errors::{UsageError, raised};
use crate::model::Model;

type Pair<'py> = (Bound<'py, PyArray1<f64>>, Bound<'py, PyArray1<f64>>);

#[pyclass(subclass, module = "undrift._native")]
pub struct Corrector(Option<ControlLoop>);

/// Converts anything that NumPy takes for a number or a flat list of numbers. A pandas Series is read by its labels, if
/// it has one for each of the model's columns of this kind.
fn numbers(what: &str, given: &Bound<'_, PyAny>, model: &undrift::Model) -> PyResult<Vec<f64>> {
    // The quick path is for plain arrays only: a subclass may have a mask, and a view of bytes may be unaligned.
    if let Some(values) = given.cast_exact::<PyArray1<f64>>().ok().and_then(|array| array.to_vec().ok()) {
        return Ok(values);
    }
    let is_action = |name: &str| model.roles().actions.iter().any(|action| action == name);
    let mut names = model.columns();
    names.retain(|name| what == "row" || is_action(name) == (what == "action"));
    let is_labelled = given.hasattr("iloc")? && names.iter().all(|name| given.contains(name).unwrap_or(false));
    let given = if is_labelled { &given.get_item(names)?.call_method0("infer_objects")? } else { given };
    let numpy = given.py().import("numpy")?;
    let array = numpy.call_method1("asanyarray", (given,))?.cast_into::<PyUntypedArray>()?;
    if !b"fiub".contains(&array.dtype().kind()) {
        let message = format!("the {what} holds {}, and must hold numbers. Give NaN for a missing one.", array.dtype());
        return Err(PyTypeError::new_err(message));
    }
    if array.ndim() > 1 {
        let shape = array.shape();
        let message =
            format!("the {what} has the shape {shape:?}, and must be flat. Use one corrector for each device.");
        return Err(UsageError::new_err(message));
    }
    let floats = array.call_method1("astype", ("float64",))?;
    let floats = if floats.hasattr("filled")? { floats.call_method1("filled", (f64::NAN,))? } else { floats };
    floats.call_method0("ravel")?.call_method0("tolist")?.extract()
}

fn action(given: Option<&Bound<'_, PyAny>>, model: &undrift::Model) -> PyResult<Option<Vec<f64>>> {
    given.map(|given| numbers("action", given, model)).transpose()
}

fn pair<'py>(py: Python<'py>, CorrectedObservation { values, errors }: CorrectedObservation<'_>) -> Pair<'py> {
    (PyArray1::from_slice(py, values), PyArray1::from_slice(py, errors))
}

impl Corrector {
    fn inner(&mut self) -> PyResult<&mut ControlLoop> {
        self.0.as_mut().ok_or_else(|| UsageError::new_err("the corrector has no model. Call Corrector.__init__ first."))
    }

    /// Releases the interpreter's lock, for work that may wait for the background thread or refresh the posterior.
    fn detached<T: Send>(
        &mut self,
        py: Python<'_>,
        work: impl FnOnce(&mut ControlLoop) -> Result<T, undrift::Error> + Send,
    ) -> PyResult<T> {
        let inner = self.inner()?;
        py.detach(|| work(inner)).map_err(raised)
    }
}

#[pymethods]
impl Corrector {
    #[new]
    #[pyo3(signature = (*_arguments, **_keywords))]
    fn new(_arguments: &Bound<'_, PyAny>, _keywords: Option<&Bound<'_, PyAny>>) -> Self {
        Self(None)
    }

    /// Corrects an observation, and returns it with the standard error that the calibration leaves in each value.
    ///
    /// `observation` is in the order of `Model.observations`, and `last_action`, which led to it, in that of
    /// `Model.actions`. NaN is a missing value. Without a `time`, steps follow at the reference's pace.
    #[pyo3(signature = (observation, last_action = None, *, time = None))]
    fn step<'py>(
        &mut self,
        observation: &Bound<'py, PyAny>,
        last_action: Option<&Bound<'py, PyAny>>,
        time: Option<f64>,
    ) -> PyResult<Pair<'py>> {
        let model = self.inner()?.model();
        let values = numbers("observation", observation, model)?;
        let last_action = action(last_action, model)?;
        Ok(pair(observation.py(), self.inner()?.step(&values, last_action.as_deref(), time).map_err(raised)?))
    }

    /// As `step`, for a logged row that has its own action, in the order of `Model.columns`.
    #[pyo3(signature = (row, *, time = None))]
    fn push<'py>(&mut self, row: &Bound<'py, PyAny>, time: Option<f64>) -> PyResult<Pair<'py>> {
        let values = numbers("row", row, self.inner()?.model())?;
        Ok(pair(row.py(), self.inner()?.push(&values, time).map_err(raised)?))
    }

    /// Ends the trip, shift or cycle. `last_action` is the one taken after its last observation, if any was.
    #[pyo3(signature = (last_action = None))]
    fn end_episode(&mut self, last_action: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let last_action = action(last_action, self.inner()?.model())?;
        self.inner()?.end_episode(last_action.as_deref()).map_err(raised)
    }

    /// Stops learning, as during maintenance. Observations are still corrected as before.
    fn freeze(&mut self) -> PyResult<()> {
        self.inner()?.set_frozen(true).map_err(raised)
    }

    /// Learns again.
    fn unfreeze(&mut self) -> PyResult<()> {
        self.inner()?.set_frozen(false).map_err(raised)
    }

    /// How many steps the background thread was too far behind to learn from.
    #[getter]
    fn unlearned_steps(&mut self) -> PyResult<u64> {
        Ok(self.inner()?.unlearned())
    }

    fn _start(&mut self, model: &Model, settings: &str, device: &str, cohort: &str, background: bool) -> PyResult<()> {
        self.0 = Some(ControlLoop::new(&model.0, settings, device, cohort, background).map_err(raised)?);
        Ok(())
    }

    fn _copy(&mut self, py: Python<'_>, mut other: PyRefMut<'_, Self>) -> PyResult<()> {
        self.0 = Some(other.detached(py, ControlLoop::duplicate)?);
        Ok(())
    }

    fn _save(&mut self, py: Python<'_>) -> PyResult<Vec<u8>> {
        self.detached(py, ControlLoop::save)
    }

    fn _restore(&mut self, saved: &[u8]) -> PyResult<()> {
        self.0 = Some(ControlLoop::restore(saved).map_err(raised)?);
        Ok(())
    }

    fn _model(&mut self) -> PyResult<Model> {
        Ok(Model(self.inner()?.model().clone()))
    }

    fn _time(&mut self) -> PyResult<Option<f64>> {
        Ok(self.inner()?.time())
    }

    /// Takes the anchor as JSON.
    fn _anchor(&mut self, py: Python<'_>, anchor: &str) -> PyResult<()> {
        let anchor: Anchor = serde_json::from_str(anchor)
            .map_err(|cause| UsageError::new_err(format!("the anchor cannot be used: {cause}.")))?;
        self.detached(py, |inner| inner.anchor(anchor))
    }

    /// Each channel's posterior with its verdict's name, as JSON.
    fn _posterior(&mut self, py: Python<'_>) -> PyResult<String> {
        let posteriors = self.detached(py, ControlLoop::posterior)?;
        Ok(serde_json::json!(Vec::from_iter(posteriors.iter().map(|one| (one, one.verdict.name())))).to_string())
    }

    /// Each new alarm with its kind's name, as JSON; and the reason for each waiting anchor that was refused.
    fn _take_alarms_and_refusals(&mut self) -> PyResult<(Vec<String>, Vec<String>)> {
        let (alarms, refusals) = self.inner()?.take_alarms_and_refusals();
        let alarms = alarms.iter().map(|alarm| serde_json::json!([alarm, alarm.kind.name()]).to_string());
        Ok((alarms.collect(), refusals.iter().map(ToString::to_string).collect()))
    }
}
