//! Hindsight: each row is corrected with all of its device's rows and anchors.
//!
//! A first, causal pass keeps a [record](recorder) of what each stretch of rows showed, and
//! [where](locator) its channels stepped. From that, the hypotheses are smoothed backward, the anchors
//! are joined [between visits](visits), and the two make a [plan]. A second pass [follows](backfill)
//! it as far as the decision put its [causes] down to the sensors.

pub mod backfill;
mod causes;
mod change_point;
mod plan;
pub mod recorder;
mod visits;
