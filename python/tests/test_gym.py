"""The wrappers, on a small linear plant."""

import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import undrift
from undrift.gym import CorrectDrift, InjectDrift, record


class Heater(gymnasium.Env):
    """Three temperatures that follow one command."""

    observation_space = gymnasium.spaces.Box(-50, 50, (3,), np.float32)
    action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.heat = self.np_random.normal(size=3)
        return self.heat.astype("f4"), {}

    def step(self, action):
        self.heat = 0.7 * self.heat + np.array([1, 0.5, -0.8]) * action + 0.1 * self.np_random.normal(size=3)
        return self.heat.astype("f4"), 0.0, False, False, {}


gymnasium.register("Heater-v0", Heater, max_episode_steps=100)


def heater(as_dict=False):
    env = gymnasium.make("Heater-v0")
    space = gymnasium.spaces.Dict({"heat": env.observation_space})
    return gymnasium.wrappers.TransformObservation(env, lambda heat: {"heat": heat}, space) if as_dict else env


def commands(seed):
    random = np.random.default_rng(seed)
    return lambda _: random.uniform(-1, 1, 1).astype("f4")


@pytest.fixture(scope="module")
def model():
    # The trusted value comes first in the environment, and last in the model.
    return undrift.train(
        record(heater(), commands(0), 80, seed=0), actions="action_0", trusted="observation_0", method="linear"
    )


def errors(env, episodes):
    policy, raw, left = commands(1), [], []
    for episode in range(episodes):
        env.reset(seed=episode)
        for _ in range(100):
            seen, _, _, _, info = env.step(policy(None))
            raw.append(info["raw_observation"] - info["true_observation"])
            left.append(seen - info["true_observation"])
    return np.sqrt(np.mean(np.square(raw))), np.sqrt(np.mean(np.square(left)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("key", [None, "heat"])
def test_both_pass_check_env(model, key):
    drifting = InjectDrift(heater(key), offset=[0, 1, 1], log_gain=[0, 0.1, 0], key=key)
    check_env(drifting, skip_render_check=True)
    corrected = CorrectDrift(drifting, model, key=key)
    errors(corrected, 5) if key is None else None
    check_env(corrected, skip_render_check=True)


def test_drift_is_removed_though_every_episode_has_its_own_seed_and_healthy_values_stay(model):
    env = CorrectDrift(InjectDrift(heater(), offset=[0, 1, 1], seed=3), model)
    before, after = errors(env, 20)
    assert after < 0.25 * before
    assert env.corrector.posterior()["observation_1"].verdict == "drifted"
    assert errors(CorrectDrift(InjectDrift(heater()), model), 20) == (0, 0)


def test_injected_drift_has_the_law_that_was_asked_for():
    env, infos = InjectDrift(heater(), offset=[0, 2, 0], log_gain=[0, 0, 0.1], persistence=0.6, seed=0), []
    for _ in range(4000):
        seen, info = env.reset()
        np.testing.assert_array_equal(seen, (info["gain"] * info["true_observation"] + info["offset"]).astype("f4"))
        infos.append(info)
    offsets, gains = (np.array([info[name] for info in infos]) for name in ("offset", "gain"))
    np.testing.assert_allclose([offsets.std(axis=0), np.log(gains).std(axis=0)], [[0, 2, 0], [0, 0, 0.1]], rtol=0.07)
    assert np.corrcoef(offsets[1:, 1], offsets[:-1, 1])[0, 1] == pytest.approx(0.6, abs=0.05)


def test_what_does_not_fit_is_refused(model):
    for make, words in [
        (lambda: CorrectDrift(heater(True), model), "Give as `key`"),
        (lambda: CorrectDrift(gymnasium.make("FrozenLake-v1"), model), "flat Box"),
        (lambda: CorrectDrift(gymnasium.make("MountainCar-v0"), model), "has 2 values"),
        (lambda: CorrectDrift(heater(), model, observations=["a", "b", "c"]), "needs observation_1"),
        (lambda: InjectDrift(heater(), offset=[1, 2]), "one deviation or 3"),
        (lambda: record(heater(), commands(0), 1, observations=["time", "b", "c"]), "name of its own"),
    ]:
        with pytest.raises(undrift.UsageError, match=words):
            make()


class SwingUp:
    """Pumps energy into Gymnasium's pendulum, and then balances it."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def __call__(self, seen):
        angle, rate = seen if len(seen) == 2 else (np.arctan2(seen[1], seen[0]), seen[2])
        lack = 15 * (1 - np.cos(angle)) - rate**2 / 2
        push = -6 * np.sin(angle) - 1.2 * rate if np.cos(angle) > 0.85 else 0.5 * lack * rate
        return 2 * np.clip(np.clip(push, -1, 1) + 0.3 * self.random.standard_normal(1), -1, 1).astype("f4")


def swung(env):
    """The return of 25 episodes, and the share of the values that the wrapper changed."""
    policy, total, changed = SwingUp(1), 0.0, []
    for episode in range(25):
        seen, _ = env.reset(seed=episode)
        for _ in range(200):
            seen, reward, _, _, info = env.step(policy(seen))
            total += reward
            changed.append(seen != info.get("raw_observation", seen))
    return total, np.mean(changed)


@pytest.mark.parametrize("offset", [[0.2, 0.2, 0.5], [0.3, 0.5]], ids=["cosine and sine", "an angle that wraps"])
def test_the_defaults_win_back_a_pendulums_return_and_leave_a_weaker_motor_alone(offset):
    def pendulum(strength=1.0):
        env = gymnasium.make("Pendulum-v1")
        if len(offset) == 2:
            space = gymnasium.spaces.Box(-8, 8, (2,), np.float64)
            env = gymnasium.wrappers.TransformObservation(env, lambda x: np.r_[np.arctan2(x[1], x[0]), x[2]], space)
        return gymnasium.wrappers.TransformAction(env, lambda torque: strength * torque, env.action_space)

    def drifting():
        return InjectDrift(pendulum(), offset=offset, log_gain=0.1, seed=0)

    model = undrift.train(record(pendulum(), SwingUp(0), 100, seed=0), actions="action_0")
    assert model.training["beliefs"][0]["method"] == "dynamics"
    exact, drifted, corrected = (swung(env)[0] for env in (pendulum(), drifting(), CorrectDrift(drifting(), model)))
    assert drifted < 1.5 * exact
    assert corrected - drifted > 0.95 * (exact - drifted)
    assert swung(CorrectDrift(pendulum(), model))[1] == 0
    assert swung(CorrectDrift(pendulum(0.7), model))[1] < 0.001

    # A copy that is made between episodes is still in closed loop.
    env = CorrectDrift(drifting(), model)
    swung(env)
    env.corrector.end_episode()
    copy = CorrectDrift(drifting(), model)
    swung(copy)
    copy.corrector = pickle.loads(pickle.dumps(env.corrector))
    assert swung(copy) == swung(env)
