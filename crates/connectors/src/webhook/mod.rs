//! The webhook: each alarm is posted as a JSON object.

mod poster;

use crate::connector::{Connector, OutputAccess};
use crate::sink::{Route, Sink, SinkFactory, WriteOptions};
use poster::Webhook;
use undrift_core::error::Result;
use undrift_formats::context::IoContext;
use undrift_formats::endpoint::Endpoint;

pub const CONNECTOR: Connector = Connector {
    schemes: &["http://", "https://"],
    input: None,
    output: Some(OutputAccess::Alarms(&WebhookFactory)),
    settings: &[],
};

struct WebhookFactory;

impl SinkFactory for WebhookFactory {
    fn open(&self, routes: &[Route], options: WriteOptions<'_>, io: &IoContext) -> Result<Box<dyn Sink>> {
        let endpoint = Endpoint::new(&routes[0].address, "output.webhook")?;
        let has_folder = options.output.dir.is_some();
        Ok(Box::new(Webhook::start(endpoint.host.clone(), move |alarm| endpoint.post(alarm), has_folder, io)))
    }
}
