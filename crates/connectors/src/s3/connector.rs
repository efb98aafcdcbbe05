//! S3's entry in the registry.

use super::{SCHEME, search};
use crate::connector::{Connector, InputAccess};

pub const CONNECTOR: Connector =
    Connector { schemes: &[SCHEME], input: Some(InputAccess::Objects(search::find)), output: None, settings: &[] };
