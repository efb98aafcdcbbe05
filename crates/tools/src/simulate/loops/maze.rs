//! A puck in a maze, sent from one goal to the next. Its position enters the dynamics only where it meets a wall.

use rand::RngExt;

use super::Plant;
use crate::simulate::machine::normal;
use undrift_core::numeric::Random;

const MAP: [&[u8; 9]; 7] =
    [b"#########", b"#...#...#", b"#.#...#.#", b"#.##.##.#", b"#..#....#", b"##...##.#", b"#########"];
/// In cells, as all lengths are.
const RADIUS: f64 = 0.2;
const REACHED: f64 = 0.35;
/// For each row: the speed that a full push adds, the share of the speed that drag leaves, and the noise.
const PUSH: f64 = 0.025;
const DRAG: f64 = 0.85;
const SHAKING: f64 = 0.001;
/// The share of the speed that a bounce gives back.
const BOUNCE: f64 = 0.3;
/// The controller's gains on the way to the next cell, and on the speed.
const PULL: f64 = 2.5;
const BRAKE: f64 = 5.0;

type MazeCell = [usize; 2];

#[derive(Clone)]
pub struct Maze {
    position: [f64; 2],
    speed: [f64; 2],
    goal: MazeCell,
    /// For each cell, the next on the way to the goal. From a wall, that is an open neighbour.
    way: [[MazeCell; 9]; 7],
}

fn is_open([x, y]: MazeCell) -> bool {
    MAP[y][x] == b'.'
}

fn cell_of([x, y]: [f64; 2]) -> MazeCell {
    [x.clamp(0.0, 8.0) as usize, y.clamp(0.0, 6.0) as usize]
}

fn centre(cell: MazeCell) -> [f64; 2] {
    cell.map(|index| index as f64 + 0.5)
}

fn is_free([x, y]: [f64; 2]) -> bool {
    [-RADIUS, RADIUS].iter().all(|dx| [-RADIUS, RADIUS].iter().all(|dy| is_open(cell_of([x + dx, y + dy]))))
}

fn any_open(random: &mut Random) -> MazeCell {
    let open: Vec<MazeCell> = (0..63).map(|at| [at % 9, at / 9]).filter(|&cell| is_open(cell)).collect();
    open[random.random_range(0..open.len())]
}

impl Maze {
    /// A breadth-first search from the goal.
    fn aim(&mut self, goal: MazeCell) {
        let mut queue = std::collections::VecDeque::from([goal]);
        let mut seen = vec![goal];
        (self.goal, self.way) = (goal, [[goal; 9]; 7]);
        while let Some(from @ [x, y]) = queue.pop_front() {
            for next in [[x - 1, y], [x + 1, y], [x, y - 1], [x, y + 1]] {
                if !seen.contains(&next) {
                    seen.push(next);
                    self.way[next[1]][next[0]] = from;
                    queue.extend(is_open(next).then_some(next));
                }
            }
        }
    }

    /// Moves along one axis unless a wall is in the way, and returns whether it moved.
    fn slide(&mut self, axis: usize, by: f64) -> bool {
        let mut moved = self.position;
        moved[axis] += by;
        is_free(moved).then(|| self.position = moved).is_some()
    }
}

impl Plant for Maze {
    const NAME: &'static str = "maze";
    const CHANNELS: &'static [&'static str] = &["x", "y", "speed_x", "speed_y"];
    const ACTIONS: &'static [&'static str] = &["push_x", "push_y"];
    const ROWS: usize = 400;

    fn new(random: &mut Random) -> Self {
        let position = centre(any_open(random)).map(|centre| centre + random.random_range(-0.25..0.25));
        let mut maze = Self { position, speed: [0.0; 2], goal: [1, 1], way: [[[1, 1]; 9]; 7] };
        maze.aim(any_open(random));
        maze
    }

    fn state(&self) -> Vec<f64> {
        [self.position, self.speed].concat()
    }

    fn nudge(&mut self, by: &[f64]) {
        for axis in 0..2 {
            self.slide(axis, by[axis]);
            self.speed[axis] += by[2 + axis];
        }
    }

    fn act(&self, estimate: &[f64]) -> Vec<f64> {
        let [x, y] = cell_of([estimate[0], estimate[1]]);
        let next = centre(self.way[y][x]);
        (0..2)
            .map(|axis| (PULL * (next[axis] - estimate[axis]) - BRAKE * estimate[2 + axis]).clamp(-1.0, 1.0))
            .collect()
    }

    /// One for each goal reached.
    fn step(&mut self, action: &[f64], random: &mut Random) -> f64 {
        for (axis, push) in action.iter().enumerate() {
            self.speed[axis] = DRAG * self.speed[axis] + PUSH * push + SHAKING * normal(random);
            if !self.slide(axis, self.speed[axis]) {
                self.speed[axis] *= -BOUNCE;
            }
        }
        let [x, y] = centre(self.goal);
        let next = any_open(random);
        let has_arrived = (self.position[0] - x).hypot(self.position[1] - y) < REACHED;
        if has_arrived {
            self.aim(next);
        }
        f64::from(has_arrived)
    }
}
