//! Waits for a stream's first row, and takes the layout from it and from what else is there by then.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::RunContext;
use undrift_core::error::Result;
use undrift_formats::message::layout::{LayoutHints, LayoutInference, SAMPLE, StreamLayout};
use undrift_formats::message::{Messages, Stream};

/// So many of a backlog's messages are looked through. If none is a row, a setting must be wrong.
const MOST_SEARCHED: usize = 1_000_000;
const SILENT_WAIT: Duration = Duration::from_secs(2);

/// Returns the messages that it has read too, unless they were too many to keep and must be read again.
pub fn await_layout(
    RunContext { model, connector, .. }: &RunContext<'_>,
    name: &str,
    stream: &mut dyn Stream,
) -> Result<(StreamLayout, Option<Messages>)> {
    let (mut sampler, mut messages) =
        (LayoutInference::new(LayoutHints::new(&connector.input, Some(model)), connector)?, Messages::default());
    let (mut began, mut dropped) = (Some(Instant::now()), 0);
    connector.monitor.started.store(true, Ordering::Relaxed);
    while !sampler.has_rows() {
        let useless = messages.iter().filter(|message| !message.is_blank()).count();
        if stream.has_ended() || dropped + useless >= SAMPLE && (stream.lag() == 0 || dropped >= MOST_SEARCHED) {
            return Err(sampler.failure(name));
        }
        if useless >= SAMPLE {
            (dropped, messages) = (dropped + useless, Messages::default());
            sampler.start_over();
        }
        let before = messages.len();
        stream.poll(&mut messages, before + SAMPLE)?;
        sampler.look_at(&messages)?;
        if messages.len() == before {
            connector.halt.wait_for(name, Duration::from_millis(2))?;
        }
        if began.take_if(|began| began.elapsed() > SILENT_WAIT && !sampler.has_rows()).is_some() {
            let why = sampler.complaint().map_or(String::new(), |why| format!(" In its first message, {why}"));
            connector.progress.inform("waiting", &format!("Waiting for the first row of {name}.{why}"));
        }
    }
    let (layout, notes) = sampler.layout();
    notes.iter().for_each(|note| connector.progress.note(note));
    Ok((layout, (dropped == 0).then_some(messages)))
}
