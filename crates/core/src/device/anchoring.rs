//! How a device takes anchors: in time, late, in place of an earlier one, or withdrawn.

use super::anchors::{PlacedAnchor, ReceivedAnchor};
use super::applied::Reason;
use super::journal::{EPISODES_KEPT, Journal};
use super::setup::Setup;
use super::{Device, DeviceEvent};
use crate::calibration::anchor::AnchorValue;
use crate::decision::Cause;
use crate::estimate::filter::STALE_EPISODES;

impl Device {
    /// Gives a device that has had no row the anchors that are known so far, in their table's order.
    pub fn expect(&mut self, notices: &[ReceivedAnchor]) {
        let hindsight = self.tracker.journaled.recorder.is_some();
        let (mut times, mut needs) = (std::collections::HashMap::new(), Vec::new());
        for ReceivedAnchor { anchor, received, .. } in notices {
            let replaced = anchor.id.as_ref().and_then(|id| times.insert(id, anchor.seconds));
            needs.extend(
                replaced
                    .into_iter()
                    .chain((*received > anchor.seconds).then_some(anchor.seconds))
                    .map(|from| (from, *received)),
            );
        }
        // One with an id may be replaced by a later run.
        if !needs.is_empty() || !times.is_empty() && !hindsight {
            self.tracker.journaled.journal = Some(Journal::new(&self.tracker.journaled.estimator, needs));
        }
        self.anchors.announced = notices.to_vec();
        let mut by_time = notices.to_vec();
        by_time.sort_by(|a, b| a.anchor.seconds.total_cmp(&b.anchor.seconds));
        by_time.into_iter().for_each(|notice| self.anchors.add(notice));
    }

    /// Readies a device that has had no row for anchors that come unannounced, with readings of up
    /// to so many rows back.
    pub fn listen(&mut self, rows: usize) {
        let journaled = &mut self.tracker.journaled;
        journaled.journal.get_or_insert_with(|| Journal::new(&journaled.estimator, Vec::new()));
        self.anchors.rows_kept = rows;
    }

    /// All that it has been told to expect.
    pub fn announced(&self) -> &[ReceivedAnchor] {
        &self.anchors.announced
    }

    /// Takes an anchor now. One whose time the rows have not reached waits for them.
    pub fn tell(&mut self, setup: &Setup, notice: ReceivedAnchor, events: &mut Vec<DeviceEvent>) {
        let journaled = &mut self.tracker.journaled;
        journaled.journal.get_or_insert_with(|| Journal::new(&journaled.estimator, Vec::new()));
        notice.anchor.id.iter().for_each(|id| self.anchors.cancel(id));
        self.anchors.announced.push(notice.clone());
        self.anchors.add(notice);
        let due = self.anchors_due(setup, self.last_seconds.unwrap_or(f64::MIN), None, events);
        self.use_anchors(setup, due, events);
        events.extend(self.tracker.journaled.lessons.drain(..).map(DeviceEvent::Lesson));
    }

    pub fn anchors_waiting(&self) -> usize {
        self.anchors.waiting()
    }

    pub(super) fn anchors_due(
        &mut self,
        setup: &Setup,
        seconds: f64,
        row: Option<&[f64]>,
        events: &mut Vec<DeviceEvent>,
    ) -> Vec<PlacedAnchor> {
        row.inspect(|row| self.anchors.see(seconds, &row[..setup.places.len()]));
        let refuse = |(number, why)| events.push(DeviceEvent::Refused { number, why });
        let (due, refused): (Vec<_>, Vec<_>) = self.anchors.due(setup, seconds).into_iter().partition(Result::is_ok);
        refused.into_iter().filter_map(Result::err).for_each(refuse);
        due.into_iter().flatten().collect()
    }

    /// Whether an anchor that is due as an episode begins is about the time before it. A reset is
    /// about the rows that follow it.
    pub(super) fn is_of_the_past(&self, setup: &Setup, placed: &PlacedAnchor) -> bool {
        let before = (self.tracker.journaled.now.seconds - placed.seconds) / setup.observation().spacing;
        match placed.resets() {
            true => self.rows == 0 && before > STALE_EPISODES,
            false => before > 0.0,
        }
    }

    pub(super) fn use_anchors(&mut self, setup: &Setup, due: Vec<PlacedAnchor>, events: &mut Vec<DeviceEvent>) {
        if due.is_empty() {
            return;
        }
        let mut channels = Vec::new();
        for placed in due {
            self.unmix_no_more_after(setup, &placed);
            match self.use_anchor(setup, &placed) {
                Ok(()) if placed.notice.anchor.fact == AnchorValue::Confirmed => {
                    channels.extend(placed.confirms(setup))
                }
                Ok(()) if placed.anchor_observations.is_empty() => channels.extend(0..setup.places.len()),
                Ok(()) => channels.extend(placed.anchor_observations.iter().map(|(channel, _)| *channel)),
                Err(why) => events.push(DeviceEvent::Refused { number: placed.notice.number, why }),
            }
        }
        self.tracker.journaled.revise(setup);
        self.tracker.reconsider(setup);
        self.anchor_is_news = true;
        self.judge.review(setup, &mut self.tracker);
        if self.episode.is_some() {
            self.decide(setup, Reason::Anchor, events);
        }
        self.watch.after_refresh(setup, &self.tracker, &self.judge, self.rows, &channels, events);
    }

    fn use_anchor(&mut self, setup: &Setup, placed: &PlacedAnchor) -> Result<(), String> {
        let too_old = |what: &str| {
            Err(format!(
                "{what} is more than {EPISODES_KEPT} episodes old or from before a change of model or release, and the device's state no longer goes back so far"
            ))
        };
        let (journal, id) = (&mut self.tracker.journaled.journal, placed.notice.anchor.id.as_ref());
        let late = journal.as_ref().is_some_and(|journal| journal.has_passed(placed.seconds))
            && !placed.anchor_observations.is_empty();
        if late && journal.as_ref().is_some_and(|journal| !journal.reaches(placed.seconds)) {
            return too_old("the anchor");
        }
        if let Some(id) = id.filter(|id| self.anchors.in_use.contains(*id)) {
            if !journal.as_mut().is_some_and(|journal| journal.remove(id)) {
                return too_old("the anchor that it replaces");
            }
            self.anchors.in_use.remove(id);
        }
        self.anchors.in_use.extend(id.filter(|_| !placed.anchor_observations.is_empty()).cloned());
        // One from just before an episode may be used just after its forecast, and is not late for that.
        let late = late
            && !(self.episode.is_none()
                && self.last_seconds.is_none_or(|last| last < placed.seconds)
                && placed.notice.received <= placed.notice.anchor.seconds);
        if placed.resets() && !late && self.episode.is_some() {
            self.tracker.break_segment(setup);
        }
        if let Some(crossing) =
            self.tracker.crossing.as_mut().filter(|crossing| placed.resets() || placed.seconds >= crossing.seconds)
        {
            crossing.settled.extend(placed.anchor_observations.iter().map(|(channel, _)| *channel));
        }
        self.tracker.journaled.anchor(setup, placed, late);
        self.confirm(setup, placed);
        Ok(())
    }

    /// A confirmation stands until an anchor takes its id, or says what the channel's calibration is.
    fn confirm(&mut self, setup: &Setup, placed: &PlacedAnchor) {
        let id = &placed.notice.anchor.id;
        if let Some(id) = id {
            self.judge.withdraw(id);
        }
        let now = self.tracker.journaled.now;
        for &(channel, _) in &placed.anchor_observations {
            if placed.notice.anchor.fact == AnchorValue::NotDrift {
                self.judge.deny(setup, channel, now.moment.age);
            }
            self.judge.settle(channel);
        }
        let age = now.moment.age + (placed.seconds - now.seconds) / setup.observation().spacing;
        // One that names no channel is about those that depart now, and not about any that may yet.
        let is_named = placed.notice.anchor.channel.is_some();
        for channel in placed.confirms(setup) {
            if is_named || self.judge.cause(channel) != Cause::None {
                self.judge.confirm(channel, id.clone(), age);
            }
        }
    }
}
