//! Hindsight: each row is corrected with all of its device's rows and anchors.
//!
//! A first, causal pass records (`recorder`) what each segment of rows showed, and where its channels stepped
//! (`change_point`). The hypotheses are then smoothed backward, the anchors are interpolated (`visits`), and the two
//! make a `plan`. A second pass [applies](backfill) the plan where the decision blamed the sensors (`causes`).

pub mod backfill;
mod causes;
mod change_point;
mod plan;
pub mod recorder;
mod visits;
