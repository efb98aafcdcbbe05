//! What every step of setting up a run reads.

use crate::cluster::Cluster;
use crate::pipeline::Pipeline;
use undrift_core::model::Model;
use undrift_formats::context::IoContext;

pub struct RunContext<'a> {
    pub pipeline: &'a Pipeline,
    pub model: Model,
    pub io: IoContext,
    pub cluster: Option<Cluster>,
}
