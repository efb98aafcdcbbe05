//! What may differ between one start and the next in the same folder.

use std::collections::BTreeSet;

use super::RunContext;
use crate::checkpoint::committer::Committer;
use crate::checkpoint::store::CheckpointStore;
use undrift_core::error::{Error, Result};
use undrift_core::model::Model;
use undrift_core::text::listed;

/// These only decide what is done from now on, so a stream can take them up.
const POLICIES: [&str; 5] = ["correction.", "channels.", "alarms.", "stream.fields.", "stream.path"];

/// How much a start may change.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum AllowedChange {
    Nothing,
    Model,
    Policies,
}

pub fn refusal(keeper: &Committer, why: &str) -> Error {
    Error::failure(format!(
        "{} holds results {why}. Choose another --out, or replace them with --overwrite.",
        keeper.folder.root.display()
    ))
}

/// Puts the run's model and settings in the ledger, if it can go on with them.
pub fn take_up(
    RunContext { pipeline, model, connector, .. }: &RunContext<'_>,
    keeper: &mut Committer,
    leeway: AllowedChange,
) -> Result<()> {
    let (ledger, settings) = (&keeper.ledger, pipeline.deciding_settings());
    let keys: BTreeSet<&String> = settings
        .keys()
        .chain(ledger.settings.keys())
        .filter(|key| settings.get(*key) != ledger.settings.get(*key))
        .collect();
    let is_changed = ledger.understanding.is_some() && (!keys.is_empty() || ledger.model != model.hash());
    if is_changed {
        let is_policy =
            |key: &str| POLICIES.iter().any(|section| key.starts_with(section)) && key != "correction.hindsight";
        let fixed = keys.iter().filter(|key| leeway < AllowedChange::Policies || !is_policy(key));
        let was =
            |key: &&String| format!("`{key}` was {}", ledger.settings.get(*key).map_or("not set", String::as_str));
        let fixed = Vec::from_iter(fixed.map(was));
        if !fixed.is_empty() {
            return Err(refusal(
                keeper,
                &format!("that were made with other settings, which cannot change in mid-run: {}", listed(&fixed)),
            ));
        }
        if ledger.model != model.hash() {
            if leeway < AllowedChange::Model || !ledger.is_resumable {
                return Err(refusal(
                    keeper,
                    "of another model. A new one is taken up only for rows that are new, on a stream or in files added since, and not with hindsight",
                ));
            }
            let (old, new) = (CheckpointStore::model(&keeper.store.folder, &ledger.model)?, model.roles());
            if [&old.roles().channels, &old.roles().actions, &old.roles().trusted]
                != [&new.channels, &new.actions, &new.trusted]
            {
                let had = format!("the channels {}, and the values {}", listed(old.channels()), listed(&old.columns()));
                return Err(refusal(
                    keeper,
                    &format!(
                        "of a model with other columns, so the devices' history cannot go over to this one. It had {had}, in that order"
                    ),
                ));
            }
            connector.progress.inform(
                "model",
                &format!(
                    "Taking up the model {} in place of {}. The devices keep their history.",
                    model.hash(),
                    ledger.model
                ),
            );
        }
        if !keys.is_empty() {
            connector
                .progress
                .inform("settings", &format!("Taking up the changes to {}.", listed(&Vec::from_iter(&keys))));
        }
    }
    let (ledger, is_resumable) = (&mut keeper.ledger, pipeline.checkpoint.enabled && pipeline.output.dir.is_some());
    ledger.before_change = if is_changed && keeper.is_recorded { Some(ledger.number) } else { ledger.before_change };
    ledger.is_resumable = if ledger.understanding.is_some() { ledger.is_resumable } else { is_resumable };
    (ledger.model, ledger.settings) = (model.hash().to_owned(), settings);
    Ok(())
}

/// The hash of the model that the states were made with, unless this one has the same training.
pub fn earlier_model(keeper: &Committer, model: &Model) -> Result<Option<String>> {
    let Some(hash) = keeper.ledger.states_model.as_ref().filter(|hash| *hash != model.hash()) else { return Ok(None) };
    Ok((!CheckpointStore::model(&keeper.store.folder, hash)?.has_training_of(model)).then(|| hash.clone()))
}

/// The checkpoints get a copy of the model, which a later one is compared with.
pub fn begin(keeper: &mut Committer, model: &Model) -> Result<()> {
    keeper.begin()?;
    if keeper.ledger.is_resumable { keeper.store.keep_model(model) } else { Ok(()) }
}
