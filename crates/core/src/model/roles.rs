//! What each column of the logs means.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Roles {
    /// Without one, the input is one device.
    pub device: Option<String>,
    /// Without one, episodes are cut by [`EpisodeLimits`].
    pub episode: Option<String>,
    /// One column, several with commas between, or none where the rows' order is the time.
    pub time: String,
    pub channels: Vec<String>,
    pub actions: Vec<String>,
    /// With peers, it ends in a column for each channel, which holds the peers' centre.
    pub trusted: Vec<String>,
}

/// A peer column's name is the channel's name, this text, and the name of the column that groups the peers.
const OF_PEERS: &str = " of peers by ";

impl Roles {
    /// The numeric columns, in the order of a row.
    pub fn values(&self) -> impl Iterator<Item = &String> {
        self.channels.iter().chain(&self.actions).chain(&self.trusted)
    }

    /// The places in a row of the channels and the trusted channels.
    pub fn sensors(&self) -> impl Iterator<Item = usize> {
        let trusted_from = self.channels.len() + self.actions.len();
        (0..self.channels.len()).chain(trusted_from..trusted_from + self.trusted.len() - self.peer_columns().len())
    }

    /// The column whose value devices share with their peers, if peers are evidence.
    pub fn peers(&self) -> Option<&str> {
        let first = self.trusted.get(self.trusted.len().checked_sub(self.channels.len())?)?;
        first.strip_prefix(self.channels.first()?.as_str())?.strip_prefix(OF_PEERS)
    }

    /// The columns that hold the peers' centres. They are the last of a row.
    pub fn peer_columns(&self) -> &[String] {
        self.peers().map_or(&[], |_| &self.trusted[self.trusted.len() - self.channels.len()..])
    }

    pub fn with_peers(mut self, column: &str) -> Self {
        self.trusted.truncate(self.trusted.len() - self.peer_columns().len());
        self.trusted.extend(self.channels.iter().map(|channel| format!("{channel}{OF_PEERS}{column}")));
        self
    }
}

/// What the reference's times were. A stream's numbers are read accordingly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum TimeKind {
    #[default]
    Dated,
    Whole,
    Real,
}

/// Where episodes end, if no column says so.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct EpisodeLimits {
    /// In seconds, or in the units of a numeric time column.
    pub gap: f64,
    pub max_rows: u64,
}

impl EpisodeLimits {
    /// Whether an episode of `rows` rows ends before a row that comes `elapsed` after its last.
    pub fn ends_episode(self, elapsed: f64, rows: u64) -> bool {
        elapsed > self.gap || rows >= self.max_rows
    }
}
