"""A frozen controller in Gymnasium's PointMaze: on exact sensors, with drift, and with drift and undrift.

    pip install './python[gym]' gymnasium-robotics
    python examples/pointmaze.py

No offset is ever revealed to undrift. The position enters the ball's dynamics only at the walls, so undrift finds its
offset from where the ball is blocked. A last run shows what undrift does to healthy sensors.
"""

import argparse
import collections
import json
import pathlib
from typing import Any

import gymnasium
import gymnasium_robotics
import numpy as np
from numpy.typing import NDArray

import undrift
from undrift.gym import CorrectDrift, InjectDrift, record

Env = gymnasium.Env[Any, Any]
Cell = tuple[int, int]

# The standard deviation of the position's offset in each axis, in cells, and the share that an episode keeps.
OFFSET = 0.5
PERSISTENCE = 0.9
# The noise on the actions.
JITTER = 0.3


def maze() -> Env:
    """The return is the number of goals reached in 600 steps."""
    gymnasium.register_envs(gymnasium_robotics)
    return gymnasium.make("PointMaze_Medium-v3", continuing_task=True, reset_target=True)


class Controller:
    """Steers from cell to cell along the shortest way. It believes whatever it is shown."""

    def __init__(self, env: Any, noise: float, seed: int) -> None:
        self.maze, self.noise, self.random = env.unwrapped.maze, noise, np.random.default_rng(seed)
        self.ways: dict[Cell, dict[Cell, Cell]] = {}

    def cell(self, position: NDArray[np.float64]) -> Cell:
        row, column = self.maze.cell_xy_to_rowcol(position)
        return int(np.clip(row, 0, self.maze.map_length - 1)), int(np.clip(column, 0, self.maze.map_width - 1))

    def way_to(self, goal: Cell) -> dict[Cell, Cell]:
        """For each cell the next one, by a breadth-first search. From a wall, that is an open neighbour."""
        if goal not in self.ways:
            way, queue = {goal: goal}, collections.deque([goal])
            while queue:
                row, column = here = queue.popleft()
                for near in (row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1):
                    if near not in way:
                        way[near] = here
                        if self.maze.maze_map[near[0]][near[1]] != 1:
                            queue.append(near)
            self.ways[goal] = way
        return self.ways[goal]

    def __call__(self, seen: dict[str, NDArray[np.float64]]) -> NDArray[np.float32]:
        position, speed, goal = seen["observation"][:2], seen["observation"][2:], self.cell(seen["desired_goal"])
        then = self.way_to(goal).get(self.cell(position), goal)
        target = seen["desired_goal"] if then == goal else self.maze.cell_rowcol_to_xy(np.array(then))
        push = np.clip(10 * (target - position) - speed, -1, 1) + self.noise * self.random.standard_normal(2)
        return np.asarray(np.clip(push, -1, 1), dtype=np.float32)


def figures(env: Any, episodes: int, seed: int) -> dict[str, float]:
    """The mean return, the share of values that undrift changed, and how often its 90% intervals held the offsets."""
    controller, total, changed, covered = Controller(env, JITTER, seed), 0.0, [], []
    for episode in range(episodes):
        seen, _ = env.reset(seed=1000 * seed + episode)
        has_ended = False
        while not has_ended:
            seen, reward, terminated, truncated, info = env.step(controller(seen))
            total, has_ended = total + float(reward), terminated or truncated
            changed.append(seen["observation"] != info.get("raw_observation", seen["observation"]))
        if isinstance(env, CorrectDrift):
            biases = [env.corrector.posterior()[f"observation_{axis}"].bias for axis in (0, 1)]
            covered += [bias.low <= offset <= bias.high for bias, offset in zip(biases, info.get("offset", [0, 0]))]
    return {"returns": total / episodes, "changed": float(np.mean(changed)), "covered": float(np.mean(covered or 0))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--reference-episodes", type=int, default=200)
    parser.add_argument("--method", default="auto")
    parser.add_argument("--offset", type=float, default=OFFSET)
    parser.add_argument("--persistence", type=float, default=PERSISTENCE)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--model", type=pathlib.Path, help="keep the model in this file, and use it if it is there")
    given = parser.parse_args()

    if given.model and given.model.exists():
        model = undrift.Model.load(given.model)
    else:
        healthy = maze()
        logs = record(healthy, Controller(healthy, JITTER, 0), given.reference_episodes, key="observation", seed=0)
        model = undrift.train(logs, actions=["action_0", "action_1"], method=given.method)
        if given.model:
            model.save(given.model)

    def drifting() -> Env:
        offset = [given.offset, given.offset, 0, 0]
        return InjectDrift(maze(), key="observation", offset=offset, persistence=given.persistence, seed=given.seed)

    envs = {
        "exact": maze(),
        "drifted": drifting(),
        "alone": CorrectDrift(drifting(), model, key="observation"),
        "healthy": CorrectDrift(maze(), model, key="observation"),
    }
    found = {name: figures(env, given.episodes, given.seed) for name, env in envs.items()}
    returns = {name: own["returns"] for name, own in found.items()}
    lost = returns["exact"] - returns["drifted"]
    summary = {
        "returns": returns,
        "recovered": {"alone": (returns["alone"] - returns["drifted"]) / lost} if lost else {},
        "covered": {"alone": found["alone"]["covered"]},
        "changed": {"healthy": found["healthy"]["changed"]},
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
