"""What a user would build: a Kalman filter on a device's biases, over a linear model of the dynamics.

The error of a one-step prediction is `(1 - A) bias + noise`, and the biases take a random walk. The two forms give
the same numbers. Each follows one device, or many side by side along a second axis.
"""

import dataclasses

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
# The variance of a bias at first, and what one row adds to it, in squared sigmas.
# Of 15 pairs tried on a fleet like the benchmark's, these leave the least error.
FIRST_VARIANCE = 1e-3
WALK = 1e-7
NO_EPISODE = -1


@dataclasses.dataclass
class Dynamics:
    """All of it acts on a row's channels and then its actions, in their own units."""

    channels: list[str]
    actions: list[str]
    sigma: Floats
    # The whitened error is `row @ now + row_before @ before + constant`, and `reveals @ bias` on average.
    now: Floats
    before: Floats
    constant: Floats
    reveals: Floats

    @classmethod
    def fit(cls, channels: list[str], actions: list[str], values: Floats, follows: NDArray[np.bool_]) -> "Dynamics":
        count = len(channels)
        sigma = values[:, :count].std(axis=0)
        known = np.c_[np.roll(values, 1, axis=0), values[:, count:], np.ones(len(values))][follows]
        wanted = values[follows, :count]
        weights = np.linalg.lstsq(known, wanted, rcond=None)[0]
        whiten = np.linalg.inv(np.linalg.cholesky(np.cov((wanted - known @ weights).T))).T
        before, acted, constant = np.split(-weights @ whiten, [values.shape[1], -1])
        return cls(
            channels, actions, sigma, np.r_[whiten, acted], before, constant[0], (whiten + before[:count]).T * sigma
        )


class Textbook:
    """With a whole covariance for each device, which any change to the model can use."""

    def __init__(self, dynamics: Dynamics, devices: tuple[int, ...] = ()) -> None:
        self.dynamics, count = dynamics, len(dynamics.channels)
        self.row, self.episode = np.zeros((*devices, len(dynamics.now))), np.full(devices, NO_EPISODE)
        self.mean = np.zeros((*devices, count))
        self.covariance = np.tile(FIRST_VARIANCE * np.eye(count), (*devices, 1, 1))

    def correct(self, values: Floats, episodes: Integers) -> Floats:
        """Takes the next rows, and returns their channels corrected."""
        law = self.dynamics
        follows = (episodes == np.concatenate([self.episode[None], episodes[:-1]])) & (episodes != NO_EPISODE)
        errors = values @ law.now + law.constant
        errors[0] += self.row @ law.before
        errors[1:] += values[:-1] @ law.before
        self.row, self.episode = values[-1].copy(), np.array(episodes[-1])
        return values[..., : len(law.channels)] - self.biases(errors, follows[..., None]) * law.sigma

    def biases(self, errors: Floats, follows: NDArray[np.bool_]) -> Floats:
        reveals, unit, means = self.dynamics.reveals, np.eye(len(self.dynamics.channels)), np.empty_like(errors)
        for step, (error, counts) in enumerate(zip(errors, follows[..., None], strict=True)):
            self.covariance += WALK * unit
            cross = reveals @ self.covariance
            gain = np.linalg.solve(cross @ reveals.T + unit, cross).mT * counts
            self.mean += np.matvec(gain, error - self.mean @ reveals.T)
            self.covariance -= gain @ cross
            means[step] = self.mean
        return means


class Diagonal(Textbook):
    """Along the axes in which this model's covariance stays diagonal, so that a step inverts nothing."""

    def __init__(self, dynamics: Dynamics, devices: tuple[int, ...] = ()) -> None:
        super().__init__(dynamics, devices)
        self.information, self.axes = np.linalg.eigh(dynamics.reveals.T @ dynamics.reveals)
        self.variance = np.full_like(self.mean, FIRST_VARIANCE)

    def biases(self, errors: Floats, follows: NDArray[np.bool_]) -> Floats:
        means = errors @ (self.dynamics.reveals @ self.axes) * follows
        for pull, information in zip(means, self.information * follows, strict=True):
            self.variance = 1 / (1 / (self.variance + WALK) + information)
            pull[...] = self.mean = self.mean + self.variance * (pull - information * self.mean)
        return means @ self.axes.T


FORMS = {"textbook": Textbook, "diagonal": Diagonal}
