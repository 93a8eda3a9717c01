"""Gaussian approximations: from draws, or by Newton's method from a density alone."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri

from pymc_gibbs.numerics.target import LogDensity

type StencilDensity = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

# The Hessian is a finite difference of gradients this many standard deviations from the mean.
STENCIL = 1.5
# A step multiplies the scale by at most MAX_GROWTH. A scale over MAX_SCALE means a flat density.
MAX_GROWTH = 4.0
MAX_SCALE = 1e12


@dataclass(frozen=True, eq=False)
class Gaussian:
    """The distribution of ``mean + unwhiten(z)`` for standard normal ``z``.

    Attributes
    ----------
    root : ndarray
        A square root of the covariance, or a vector of standard deviations.
    excess_scale : float
        The largest ratio of the draws' scale to this Gaussian's, corrected for sampling noise.
    """

    mean: np.ndarray
    root: np.ndarray
    excess_scale: float = 1.0

    @classmethod
    def from_draws(cls, points: np.ndarray, gradients: np.ndarray | None = None) -> Gaussian:
        """Match the covariance or, with `gradients` of the log density, the Fisher divergence.

        With gradients the fit to a Gaussian is exact, however noisy the draws are.
        """
        count, size = points.shape
        mean = points.mean(axis=0)
        scale = np.maximum(points.std(axis=0), np.maximum(1e-15 * np.abs(mean), 1e-150))
        if gradients is not None and not (np.abs(gradients) < 1e100 / scale).all():
            gradients = None
        if not size or count < 3 * size:
            if gradients is None:
                return cls(mean, scale)
            shrink = np.clip((gradients * scale).std(axis=0), 0.5, 1e8) ** -0.5
            return cls(mean, scale * shrink, float(1 / shrink.min(initial=1)))
        standard = (points - mean) / scale
        values, vectors = np.linalg.eigh(standard.T @ standard / count)
        root = scale[:, None] * vectors * np.sqrt(np.maximum(values, 1e-14))
        if gradients is None:
            return cls(mean, root)
        # Sampling noise changes the draws' scale by up to this fraction in some direction.
        sampling_error = min(np.sqrt(size / len(np.unique(standard.sum(axis=1)))), 0.85)
        # Near a support boundary the gradient does not determine the scale, hence the lower bound.
        gradient_covariance = np.atleast_2d(np.cov(gradients @ root, rowvar=False, bias=True))
        values, vectors = np.linalg.eigh(gradient_covariance)
        values = np.clip(values, 0.2 * (1 - sampling_error) ** 4, 1e12)
        root = root @ (vectors * values**-0.25)
        shift = gradients.mean(axis=0) @ root
        if shift @ shift < (4 * size + 12) / count:
            mean = mean + root @ shift
        return cls(mean, root, float(max(values[-1] ** 0.25 / (1 + sampling_error), 1)))

    @classmethod
    def from_point(cls, point: np.ndarray) -> Gaussian:
        """Return a narrow Gaussian at `point`, as the initial value for `from_density`."""
        return cls(point, 0.01 * np.eye(len(point)))

    @classmethod
    def from_density(
        cls, density: LogDensity, start: Gaussian, *, capped: bool = False, steps: int = 150
    ) -> tuple[Gaussian, bool]:
        """Fit one density with `fit_gaussians`. Also return whether the iteration converged."""

        def evaluate_stencil(points: np.ndarray, _: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            logp, gradient = density(points[0])
            return logp[None], gradient[None]

        root = np.diag(start.root) if start.root.ndim == 1 else start.root
        mean, scale, converged = fit_gaussians(
            evaluate_stencil, start.mean[None], root[None], capped, steps
        )
        return cls(mean[0], scale[0]), bool(converged[0])

    def with_mean(self, mean: np.ndarray, factor: float = 1.0) -> Gaussian:
        """Return the Gaussian with another `mean`, and its scale multiplied by `factor`."""
        return Gaussian(mean, factor * self.root)

    def with_principal_axes(self) -> Gaussian:
        """Write the same Gaussian with its principal axes as the columns of `root`."""
        axes, lengths, _ = np.linalg.svd(np.diag(self.root) if self.root.ndim == 1 else self.root)
        return Gaussian(self.mean, axes * lengths)

    @property
    def log_volume(self) -> float:
        """Minus the log density at the mean."""
        root = self.root
        volume = np.log(root).sum() if root.ndim == 1 else np.linalg.slogdet(root)[1]
        return float(volume + len(root) * np.log(2 * np.pi) / 2)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw `count` samples, as an array of shape (count, dimension)."""
        return self.mean + self.unwhiten(rng.standard_normal((count, len(self.mean))))

    def unwhiten(self, white: np.ndarray) -> np.ndarray:
        """Turn standard normal vectors into displacements."""
        return white * self.root if self.root.ndim == 1 else white @ self.root.T

    def whiten_gradients(self, gradients: np.ndarray) -> np.ndarray:
        """Express gradients in the standard normal coordinates."""
        return gradients * self.root if self.root.ndim == 1 else gradients @ self.root

    def whiten(self, points: np.ndarray) -> np.ndarray:
        """Return the standard normal coordinates of points."""
        centred = points - self.mean
        return (
            centred / self.root if self.root.ndim == 1 else np.linalg.solve(self.root, centred.T).T
        )

    def is_in_bulk(self, points: np.ndarray) -> np.ndarray:
        """Mark the points within the ellipsoid that has 99% of the mass."""
        return np.square(self.whiten(points)).sum(axis=1) < chdtri(len(self.mean), 0.01)

    def logpdf(self, points: np.ndarray) -> np.ndarray:
        """Return the log density at each point."""
        return -np.square(self.whiten(points)).sum(axis=1) / 2 - self.log_volume


def fit_gaussians(
    density: StencilDensity,
    mean: np.ndarray,
    scale: np.ndarray,
    capped: bool = False,
    steps: int = 150,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Approximate a batch of densities by Gaussians, with damped Newton steps.

    The Hessian is a finite difference over about a standard deviation, which smooths kinks.

    Parameters
    ----------
    density : callable
        From points of shape (problems, count, d), and the numbers of their problems.
    mean, scale : ndarray
        Starting values, of shapes (batch, d) and (batch, d, d). Covariances are scale @ scale.T.
    capped : bool
        Keep the scale finite along directions in which the density is flat.
    steps : int
        The maximum number of steps.

    Returns
    -------
    mean, scale, converged : ndarray
    """
    mean, scale = mean.copy(), scale.copy()
    size = mean.shape[1]
    converged = np.zeros(len(mean), bool)
    active = np.arange(len(mean))
    for step in range(steps):
        perturbations = STENCIL * scale[active].swapaxes(1, 2)
        stencil = np.concatenate(
            [np.zeros_like(perturbations[:, :1]), perturbations, -perturbations], axis=1
        )
        logp, gradient = density(mean[active, None] + stencil, active)
        with np.errstate(all="ignore"):
            gradient = gradient @ scale[active]
            usable = np.isfinite(logp).all(axis=1) & (np.abs(gradient) < 1e100).all(axis=(1, 2))
        gradient[~usable] = 0.0
        hessian = (gradient[:, size + 1 :] - gradient[:, 1 : size + 1]) / (2 * STENCIL)
        hessian[~usable] = np.eye(size) * MAX_GROWTH
        if capped:
            relative = scale[active] / (10.0 * np.maximum(1.0, np.abs(mean[active, :, None])))
            hessian += relative.swapaxes(1, 2) @ relative
        values, vectors = np.linalg.eigh((hessian + hessian.swapaxes(1, 2)) / 2)
        usable &= values.min(axis=1, initial=1) > 0  # A saddle point is not convergence.
        values = np.maximum(np.abs(values), MAX_GROWTH**-2)
        newton = np.einsum("bi,bij->bj", gradient.mean(axis=1), vectors) / values
        axes = scale[active] @ vectors
        # Later steps are damped, which prevents cycles at kinks and support boundaries.
        distance = np.abs(newton * np.sqrt(values)).max(axis=1)
        damping = np.where((step < 6) | (distance > 5), 1.0, 0.5)[:, None]
        move = damping * np.einsum("bij,bj->bi", axes, newton)
        mean[active] += _backtrack(density, mean[active], move, logp[:, 0], active)
        scale[active] = axes * np.maximum(values ** (-damping / 2), 1e-3)[:, None]
        tolerance = min(0.15 * (1 + step / 8), 0.8)
        converged[active] = (
            usable & (distance < tolerance) & (np.abs(np.log(values)).max(axis=1) < 1.5 * tolerance)
        )
        active = active[~converged[active] & (np.abs(scale[active]).max(axis=(1, 2)) < MAX_SCALE)]
        if not active.size:
            break
    return mean, scale, converged


def _backtrack(
    density: StencilDensity,
    mean: np.ndarray,
    move: np.ndarray,
    logp: np.ndarray,
    problem_indices: np.ndarray,
) -> np.ndarray:
    """Shorten each move until it lowers the log density by less than 0.5."""
    pending = np.arange(len(mean))
    for _ in range(20):
        reached = density((mean + move)[pending, None], problem_indices[pending])[0][:, 0]
        pending = pending[~(reached > logp[pending] - 0.5)]
        if not pending.size:
            break
        move[pending] /= 3
    move[pending] = 0.0
    return move
