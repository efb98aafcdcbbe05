//! What the user can say about the input and the output.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Where the rows come from, and how they are understood.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct InputSettings {
    /// For `run`: files, folders or globs; `-` is standard input.
    pub paths: Vec<String>,
    /// The column that names the machine. An empty name means that there is none.
    pub device: Option<String>,
    /// The column that names the episode. An empty name means that there is none.
    pub episode: Option<String>,
    /// The column that holds the time.
    pub time: Option<String>,
    /// The column that is false or 0 on rows that must not be learned from; `learn` by default.
    pub learn: Option<String>,
    /// Devices with the same value in this column, such as a site, are evidence for one another.
    /// The model remembers it.
    pub peers: Option<String>,
    /// How old a peer's value may be; by default, three of that peer's usual steps between values.
    pub peers_within: Option<Span>,
    /// How times are spelled, if not as in ISO 8601: `%d.%m.%Y %H:%M:%S`, say.
    pub time_format: Option<String>,
    /// A CSV file's separator, if it is not to be detected.
    pub separator: Option<char>,
    /// A CSV file's decimal mark, `.` or `,`, if it is not to be detected.
    pub decimal: Option<char>,
    /// A CSV file's encoding, if it is not UTF-8 and has no byte-order mark: `windows-1252`, say.
    pub encoding: Option<String>,
    /// Only rows at or after this time are read.
    pub from: Option<Moment>,
    /// Only rows before this time are read.
    pub until: Option<Moment>,
    /// Only these devices are read; all, if there are none.
    pub devices: Vec<String>,
    /// For `run`: skip a row whose device, time and values repeat an earlier one's.
    pub dedupe: bool,
}

/// A time in ISO 8601, or a number where the time column is numeric.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Moment {
    /// A whole number.
    Step(i64),
    /// Any other number.
    Number(f64),
    /// A date, with or without a time of day.
    Text(String),
}

/// A length of time, such as `90s`, `15min`, `12h`, `14d` or `2w`; or a number where the time column is numeric.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Span {
    /// In the units of a numeric time column.
    Number(f64),
    /// A number and its unit.
    Text(String),
}

/// Where the results go, and what they hold.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct OutputSettings {
    /// The folder for the six tables.
    pub dir: Option<PathBuf>,
    /// Replace the results that the folder holds.
    pub overwrite: bool,
    /// Add each channel's reading to `corrected`, as `NAME_raw`.
    pub raw: bool,
    /// Add the standard error of each channel's calibration to `corrected`, as `NAME_se`.
    pub standard_errors: bool,
    /// Fill the columns `covariance`, `forecast_mean` and `forecast_covariance` of `episodes`.
    pub covariance: bool,
}
