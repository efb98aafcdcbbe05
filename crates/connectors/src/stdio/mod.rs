//! Standard input and standard output, whose address is `-`.

mod lines;
mod stdout;

use crate::connector::{Connector, InputAccess, OutputAccess};

pub const CONNECTOR: Connector = Connector {
    schemes: &["-"],
    input: Some(InputAccess::Pipe { factory: &lines::StdinFactory, holds_messages: lines::is_json }),
    output: Some(OutputAccess::Pipe(&stdout::StdoutFactory)),
    settings: &[],
};
