//! An anchor as it is read from a row or a message.

use undrift_core::calibration::anchor::Anchor;

/// An anchor, whose it is, and when it became known.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct AnchorRecord {
    pub device: String,
    /// On the rows' clock, and never before the anchor's own time.
    pub received: f64,
    pub anchor: Anchor,
}

/// A row that is valid by itself, before its id has been looked up.
pub enum AnchorRow {
    Fact(AnchorRecord),
    Withdrawal(Withdrawal),
}

/// A field that is `None` is taken from the anchor that is withdrawn.
pub struct Withdrawal {
    pub id: String,
    pub device: Option<String>,
    pub seconds: Option<f64>,
    pub received: Option<f64>,
}
