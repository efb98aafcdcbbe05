//! The folder of checkpoints. A manifest's file is [sealed](undrift_core::store::sealed).

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use super::manifest::Manifest;
use super::{SEAL, damaged};
use undrift_connectors::files::folder::in_the_way;
use undrift_core::error::{Error, Result};
use undrift_core::files::{copy, final_name, head, is_token, replace, sync_folder};
use undrift_core::model::Model;
use undrift_core::store::VERSION;
use undrift_core::store::sealed::FrameError;
use undrift_formats::digest;
use undrift_runtime::progress::Progress;

#[derive(Clone, Copy, PartialEq)]
pub enum CommitStage {
    /// The checkpoint counts only if the sink's transaction has committed.
    Prepared,
    Committed,
}

pub struct CheckpointStore {
    pub folder: PathBuf,
    /// The files that each kept checkpoint needs.
    needs: BTreeMap<u64, Vec<String>>,
}

fn file_name(number: u64, stage: CommitStage) -> String {
    format!("{number:08}.{}", ["prepared", "checkpoint"][stage as usize])
}

fn model_name(hash: &str) -> String {
    format!("model-{hash}.state")
}

fn manifest_number(name: &str, stage: CommitStage) -> Option<u64> {
    name.split('.').next()?.parse().ok().filter(|&number| file_name(number, stage) == name)
}

fn is_manifest_name(name: &str) -> bool {
    [CommitStage::Prepared, CommitStage::Committed].into_iter().any(|stage| manifest_number(name, stage).is_some())
}

/// A state's name holds the hash of its model or the random name of the start that wrote it, so it is nobody else's.
fn is_state_name(name: &str) -> bool {
    match name.strip_suffix(".state").map(|stem| Vec::from_iter(stem.split('-'))).as_deref() {
        Some(["model", hash]) => is_token(hash),
        Some(["devices" | "fleet", attempt, _, _]) => is_token(attempt),
        _ => false,
    }
}

fn needs(manifest: &Manifest) -> Vec<String> {
    let models = manifest.models().into_iter().map(|hash| model_name(hash));
    manifest.blobs().map(|blob| blob.name.clone()).chain(models).collect()
}

pub fn verify(path: &Path, checksum: Option<u64>) -> Result<()> {
    match digest::of_file(path) {
        Ok(found) if Some(found) == checksum => Ok(()),
        Ok(_) => Err(damaged(path, "its checksum is wrong")),
        Err(cause) => Err(damaged(path, cause)),
    }
}

impl CheckpointStore {
    /// The store in a run's output folder.
    pub fn of_run(root: &Path) -> Self {
        Self::new(root.join("checkpoints"))
    }

    pub fn new(folder: PathBuf) -> Self {
        Self { folder, needs: BTreeMap::new() }
    }

    pub fn path(&self, number: u64, stage: CommitStage) -> PathBuf {
        self.folder.join(file_name(number, stage))
    }

    fn names(&self) -> impl Iterator<Item = String> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok())
    }

    pub fn numbers(&self, stage: CommitStage) -> impl Iterator<Item = u64> {
        self.names().filter_map(move |name| manifest_number(&name, stage))
    }

    pub fn latest(&self) -> Option<u64> {
        self.numbers(CommitStage::Committed).max()
    }

    pub fn committed(&self, number: u64) -> Result<Manifest> {
        Self::read(&self.path(number, CommitStage::Committed))
    }

    /// Other programs number their checkpoints too, so a manifest must also have the signature, or be cut short within it.
    fn is_manifest(&self, name: &str) -> bool {
        let is_signed = |head: Vec<u8>| head.starts_with(SEAL.signature) || SEAL.signature.starts_with(&head);
        is_manifest_name(name) && head(&self.folder.join(name)).is_ok_and(is_signed)
    }

    /// Fails if another program's file has a name that a manifest may be given.
    pub fn check_names(&self) -> Result<()> {
        match self.names().find(|name| is_manifest_name(name) && !self.is_manifest(name)) {
            Some(name) => Err(in_the_way(&self.folder.join(name))),
            None => Ok(()),
        }
    }

    pub fn read(path: &Path) -> Result<Manifest> {
        let bytes = fs::read(path).map_err(|cause| Error::reading(path, cause))?;
        let newer = |problem: String| {
            let advice = "Unless it is damaged, it is from a newer release: upgrade undrift.";
            Error::failure(format!("the checkpoint {} {problem}. {advice}", path.display()))
        };
        SEAL.open(&bytes).map(|(manifest, _)| manifest).map_err(|error| match error {
            FrameError::Foreign => damaged(path, "it does not begin as a checkpoint does"),
            FrameError::Damaged => damaged(path, "it is cut short, or its checksum is wrong"),
            FrameError::Newer(it) => newer(format!("has format version {it}, and this undrift reads up to {VERSION}")),
            FrameError::Unreadable(cause) => newer(format!("cannot be read: {cause}")),
        })
    }

    pub fn write(&mut self, manifest: &Manifest, stage: CommitStage) -> Result<()> {
        let path = self.path(manifest.number, stage);
        let (bytes, _) = SEAL.close(manifest)?;
        sync_folder(&self.folder)?;
        replace(&path, |file| file.write_all(&bytes))?;
        self.needs.insert(manifest.number, needs(manifest));
        Ok(())
    }

    pub fn promote(&self, number: u64) -> Result<()> {
        let to = self.path(number, CommitStage::Committed);
        fs::rename(self.path(number, CommitStage::Prepared), &to).map_err(|cause| Error::writing(&to, cause))?;
        sync_folder(&self.folder)
    }

    pub fn verify(&self, manifest: &Manifest) -> Result<()> {
        manifest.blobs().try_for_each(|blob| verify(&self.folder.join(&blob.name), blob.checksum))
    }

    /// Notes the files that each existing checkpoint needs, so that pruning keeps them.
    pub fn take_stock(&mut self, progress: &Progress) {
        for number in Vec::from_iter(self.numbers(CommitStage::Committed)) {
            if let Ok(manifest) = self.committed(number) {
                self.needs.insert(number, needs(&manifest));
            } else {
                let path = self.path(number, CommitStage::Committed).display().to_string();
                let message =
                    format!("The earlier checkpoint {path} is damaged, and is removed. The run does not need it.");
                progress.warn("checkpoint", &message);
            }
        }
    }

    pub fn model(folder: &Path, hash: &str) -> Result<Model> {
        let path = folder.join(model_name(hash));
        Model::load(&path)
            .map_err(|_| damaged(&path, "it is not the copy of the model that the checkpoint was made with"))
    }

    pub fn keep_model(&self, model: &Model) -> Result<()> {
        if Self::model(&self.folder, model.hash()).is_ok() {
            Ok(())
        } else {
            model.copy_to(&self.folder.join(model_name(model.hash())))
        }
    }

    /// Copies the files that a manifest needs from another store.
    pub fn fetch(&self, manifest: &Manifest, from: &Self) -> Result<()> {
        needs(manifest).iter().try_for_each(|name| copy(&from.folder.join(name), &self.folder.join(name)))
    }

    /// Keeps the last `keep` checkpoints and `also`, and removes undrift's other files. No worker may be saving
    /// meanwhile.
    pub fn prune(&mut self, keep: usize, also: Option<u64>) {
        let oldest = self.needs.keys().rev().take(keep).next_back().copied().unwrap_or(u64::MAX);
        self.needs.retain(|&number, _| number >= oldest || Some(number) == also);
        let manifests = self.needs.keys().map(|&number| file_name(number, CommitStage::Committed));
        let kept: HashSet<String> = manifests.chain(self.needs.values().flatten().cloned()).collect();
        let spent = Vec::from_iter(self.names().filter(|name| !kept.contains(name)));
        let is_draft = |name: &str| final_name(name) != name && is_manifest_name(final_name(name));
        // Manifests go first, so that none is ever left without its states.
        let manifests = spent.iter().filter(|name| self.is_manifest(name) || is_draft(name));
        let states = spent.iter().filter(|name| is_state_name(final_name(name)));
        manifests.chain(states).for_each(|name| _ = fs::remove_file(self.folder.join(name)));
    }
}
