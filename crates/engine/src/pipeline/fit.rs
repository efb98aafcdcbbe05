//! Settings that shape a model do nothing in a run, so a run refuses those that its model was trained without.

use super::Pipeline;
use undrift_core::error::{Error, Result};
use undrift_core::model::Model;
use undrift_core::observation::coupling::MixingTerm;
use undrift_core::observation::network::Method;

impl Pipeline {
    pub fn check_fit(&self, model: &Model) -> Result<()> {
        let observation = model.observation();
        let gains = &self.gains;
        let parts = || observation.coupling.iter().flat_map(|law| law.parts.iter().map(move |part| (law, part)));
        let has_block = |names: &Vec<String>| {
            parts().any(|(law, part)| {
                let is_named = |&place: &usize| names.contains(&model.channels()[law.columns[place]]);
                matches!(part, MixingTerm::Block(places) if places.len() == names.len() && places.iter().all(is_named))
            })
        };
        let cross_talk = MixingTerm::CrossTalk { rank: gains.cross_talk };
        // A model is linear if its network or its dynamics could not be trained, whichever method was asked for.
        let networks = observation.groups.iter().filter_map(|group| Some(group.nonlinear.as_ref()?.method));
        let mut methods = networks.chain(observation.dynamics().map(|_| Method::Dynamics));
        let rules = [
            (gains.blocks.iter().all(has_block), "gains.blocks"),
            (gains.cross_talk == 0 || parts().any(|(_, part)| *part == cross_talk), "gains.cross_talk"),
            (!gains.shared || observation.groups.iter().all(|group| group.shares_gain), "gains.shared"),
            (self.belief.method == Method::Auto || methods.all(|method| method == self.belief.method), "belief.method"),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, key)| {
            Err(Error::usage(format!(
                "the model was not trained with this `{key}`. Give the same setting to `undrift train`, or leave it out."
            )))
        })
    }
}
