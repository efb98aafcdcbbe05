//! Keeps each cohort's latest lessons, and says what enters and what leaves.

use std::collections::{BTreeMap, HashMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::lesson::{Lesson, Slot};

type Name = (String, u64);
type Sums = Vec<(Slot, Vec<i64>)>;

/// A sum to add; a retraction is negated.
pub type Change = ((String, Slot), Vec<i64>);

#[derive(Serialize, Deserialize)]
pub struct Window {
    lessons: usize,
    /// By cohort, the oldest first.
    queues: BTreeMap<String, VecDeque<Name>>,
    held: HashMap<Name, (String, Sums)>,
}

impl Window {
    pub fn new(episodes: usize) -> Self {
        // An episode gives one lesson of moves and one of scores.
        Self { lessons: 2 * episodes, queues: BTreeMap::new(), held: HashMap::new() }
    }

    /// A revision takes its original's place, unless that has left or never entered.
    pub fn take(&mut self, cohort: &str, device: &str, lesson: Lesson, changes: &mut Vec<Change>) {
        let name = (device.to_owned(), lesson.number);
        let mut change = |cohort: &str, sums: &Sums, sign: i64| {
            let signed = |values: &Vec<i64>| values.iter().map(|value| sign * value).collect();
            changes.extend(sums.iter().map(|(slot, values)| ((cohort.to_owned(), *slot), signed(values))));
        };
        if let Some((cohort, sums)) = self.held.get_mut(&name) {
            change(cohort, sums, -1);
            change(cohort, &lesson.sums, 1);
            *sums = lesson.sums;
        } else if !lesson.revised {
            change(cohort, &lesson.sums, 1);
            self.held.insert(name.clone(), (cohort.to_owned(), lesson.sums));
            let queue = self.queues.entry(cohort.to_owned()).or_default();
            queue.push_back(name);
            let oldest = (queue.len() > self.lessons).then(|| queue.pop_front()).flatten();
            oldest.and_then(|name| self.held.remove(&name)).inspect(|(cohort, sums)| change(cohort, sums, -1));
        }
    }
}
