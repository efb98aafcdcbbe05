//! Decides which checkpoint a start goes on from. These functions are pure.

use undrift_connectors::files::folder::FolderContents;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RecoveryRefusal {
    /// The tables are not undrift's, or not this release's.
    Foreign,
    /// A checkpoint that was committed is no longer there.
    Missing,
    /// The topics have been sent the rows of a later checkpoint than the folder's last, as after a backup is restored.
    Behind { latest: u64, sent: u64 },
    /// Nobody can say whether this checkpoint's transaction committed.
    InDoubt(u64),
}

/// The checkpoint to go on from, or `None` to start afresh. Nothing is published or sent in a
/// transaction before the folder says that it holds results, so until then nothing must be kept.
pub fn starting_point(
    contents: FolderContents,
    latest: Option<u64>,
    overwrite: bool,
) -> Result<Option<u64>, RecoveryRefusal> {
    match contents {
        _ if overwrite => Ok(None),
        FolderContents::Nothing => Ok(None),
        FolderContents::Foreign => Err(RecoveryRefusal::Foreign),
        FolderContents::Results => latest.map(Some).ok_or(RecoveryRefusal::Missing),
    }
}

/// The checkpoint that counts. `marker` is the number in the last transaction that the sink committed, asked for after
/// the earlier writer was fenced.
pub fn settle(latest: u64, prepared: Option<u64>, marker: Option<u64>) -> Result<u64, RecoveryRefusal> {
    match (prepared.filter(|&number| number > latest), marker) {
        (Some(prepared), Some(marker)) if marker == prepared => Ok(prepared),
        (_, Some(marker)) if marker > latest => Err(RecoveryRefusal::Behind { latest, sent: marker }),
        (Some(prepared), None) => Err(RecoveryRefusal::InDoubt(prepared)),
        _ => Ok(latest),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone, Copy, Default)]
    struct World {
        recorded: bool,
        latest: Option<u64>,
        prepared: Option<u64>,
        marker: Option<u64>,
        published: Option<u64>,
    }

    /// The world after each step of each of three commits, in the committer's order.
    fn history(transactional: bool) -> Vec<World> {
        let (mut world, mut worlds) = (World::default(), vec![World::default()]);
        for number in 1..=3 {
            let with: [fn(&mut World, u64); 3] = [
                |world, number| world.prepared = Some(number),
                |world, number| world.marker = Some(number),
                |world, _| world.latest = world.prepared.take(),
            ];
            let without: [fn(&mut World, u64); 1] = [|world, number| world.latest = Some(number)];
            let after: [fn(&mut World, u64); 2] =
                [|world, _| world.recorded = true, |world, number| world.published = Some(number)];
            for step in if transactional { &with[..] } else { &without }.iter().chain(&after) {
                step(&mut world, number);
                worlds.push(world);
            }
        }
        worlds
    }

    fn recover(world: World) -> Result<Option<u64>, RecoveryRefusal> {
        let contents = if world.recorded { FolderContents::Results } else { FolderContents::Nothing };
        starting_point(contents, world.latest, false)?
            .map(|latest| settle(latest, world.prepared, world.marker))
            .transpose()
    }

    #[test]
    fn a_crash_after_any_step_goes_on_from_exactly_what_readers_may_have_seen() {
        for world in history(false) {
            let from = recover(world).unwrap();
            assert!(from >= world.published && (from.is_none() || from == world.latest));
        }
        for world in history(true) {
            // The first transaction is committed before any row is sent.
            let seen = world.marker.filter(|_| world.recorded);
            assert_eq!(recover(world), Ok(seen));
            assert!(seen >= world.published);
        }
    }

    #[test]
    fn what_cannot_be_known_is_refused() {
        assert_eq!(settle(4, Some(5), None), Err(RecoveryRefusal::InDoubt(5)));
        assert_eq!(settle(4, None, Some(5)), Err(RecoveryRefusal::Behind { latest: 4, sent: 5 }));
        assert_eq!(settle(4, None, None), Ok(4));
        assert_eq!(starting_point(FolderContents::Results, None, false), Err(RecoveryRefusal::Missing));
        assert_eq!(starting_point(FolderContents::Foreign, Some(1), false), Err(RecoveryRefusal::Foreign));
        assert_eq!(starting_point(FolderContents::Foreign, Some(1), true), Ok(None));
    }
}
