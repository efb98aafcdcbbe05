//! What the registry knows about a connector.

use crate::s3::search::Match;
use crate::sink::SinkFactory;
use crate::source::SourceFactory;
use undrift_core::error::Result;

pub struct Connector {
    /// Such as `kafka://`. The address `-` is its own scheme.
    pub schemes: &'static [&'static str],
    pub input: Option<InputAccess>,
    pub output: Option<OutputAccess>,
    pub settings: &'static [SettingsSection],
}

/// A section of the pipeline file that belongs to a connector, which finds it in `IoContext::connector_settings`.
pub struct SettingsSection {
    pub name: &'static str,
    /// Whether it holds a client library's properties, whose keys have dots and whose values are all text.
    pub holds_properties: bool,
    /// Whether `check` may show this key's value. Every other value is taken for a secret.
    pub is_public: fn(&str) -> bool,
}

#[derive(Clone, Copy)]
pub enum InputAccess {
    /// Files, folders and globs on a disk.
    Paths,
    /// Files in an object store, which this function finds.
    Objects(fn(&str) -> Result<Vec<Match>>),
    /// Messages from a broker. They go on for ever, unless the source is opened as bounded.
    Topics(&'static dyn SourceFactory),
    /// Input that ends by itself. It is a stream if `holds_messages` says so, and otherwise a file.
    Pipe { factory: &'static dyn SourceFactory, holds_messages: fn() -> bool },
}

#[derive(Clone, Copy)]
pub enum OutputAccess {
    /// Takes any tables, from several workers at once. Only each device's rows are in order.
    Topics(&'static dyn SinkFactory),
    /// Takes one table, in the order of the input.
    Pipe(&'static dyn SinkFactory),
    /// Takes the alarms, at the address that `output.webhook` gives.
    Alarms(&'static dyn SinkFactory),
}

impl Connector {
    pub fn takes(&self, address: &str) -> bool {
        self.schemes.contains(&scheme(address))
    }
}

impl OutputAccess {
    pub fn factory(self) -> &'static dyn SinkFactory {
        let (Self::Topics(factory) | Self::Pipe(factory) | Self::Alarms(factory)) = self;
        factory
    }
}

/// Empty for a path.
pub fn scheme(address: &str) -> &str {
    if address == "-" { address } else { address.find("://").map_or("", |end| &address[..end + 3]) }
}
