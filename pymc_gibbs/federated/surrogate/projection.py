"""Least squares onto a basis. It is linear in the loss, so the sites' fits add up to the sum's."""

from dataclasses import replace

import numpy as np
from scipy import linalg

from pymc_gibbs.federated.surrogate.surrogate import Surrogate, pack_triangle

# The ridge penalty on the nearly collinear random features, as a fraction of their mean square.
PENALTY = 1e-13


class Projection:
    """The weighted fit to a loss's values at the constrained points `x`.

    Only the first `features` random features are used, and the log terms marked in `logs`.
    """

    def __init__(
        self,
        basis: Surrogate,
        x: np.ndarray,
        weights: np.ndarray,
        features: int | None = None,
        logs: np.ndarray | None = None,
    ) -> None:
        z, (rows, columns) = basis.whiten(x), np.tril_indices(basis.rank)
        squares = z[:, rows] * z[:, columns] * np.where(rows == columns, 0.5, 1.0)
        plain = np.column_stack(
            [np.ones(len(z)), z, squares, basis.reparameterization.compute_log_terms(x)]
        )
        self.basis, self.weights = basis, weights
        self.used = np.ones(plain.shape[1], bool)
        if logs is not None:
            self.used[len(self.used) - len(logs) :] = logs
        self.axes, triangle = linalg.qr(plain[:, self.used] * weights[:, None], mode="economic")
        norms = np.linalg.norm(triangle, axis=0) + 1e-300
        self.inverse = np.linalg.pinv(triangle / norms, rcond=1e-13) / norms[:, None]
        self.rest = basis.features(z)[:, :features] * weights[:, None]
        self.overlap = self.axes.T @ self.rest
        self.rest -= self.axes @ self.overlap
        gram = self.rest.T @ self.rest
        gram[np.diag_indices_from(gram)] += PENALTY * np.trace(gram) / max(len(gram), 1) + 1e-300
        self.gram = linalg.lu_factor(gram)

    def __call__(self, loss: np.ndarray) -> tuple[Surrogate, float]:
        """Return the fit, and its weighted mean squared error."""
        level = np.average(loss, weights=self.weights**2)
        y = (loss - level) * self.weights
        along = self.axes.T @ y
        residual = y - self.axes @ along
        features = linalg.lu_solve(self.gram, self.rest.T @ residual)
        residual -= self.rest @ features
        coefficients = np.zeros(len(self.basis.coefficients))
        coefficients[np.flatnonzero(self.used)] = self.inverse @ (along - self.overlap @ features)
        coefficients[len(self.used) :][: len(features)] = features
        coefficients[0] += level
        error = float(residual @ residual / (self.weights @ self.weights))
        return self.basis.with_coefficients(coefficients), error


def compute_fit_weights(z: np.ndarray, excess_losses: np.ndarray | float = 0.0) -> np.ndarray:
    """Weigh points for less as they lie further out, or as the loss there is higher."""
    return (1.0 + np.maximum(np.abs(excess_losses), (z * z).sum(axis=1) / 2) / z.shape[1]) ** -1.5


def compute_excess_losses(z: np.ndarray, loss: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """How far the loss lies above the plane through its values near the origin."""
    excess_losses = loss - z @ gradient
    return excess_losses - np.median(excess_losses[np.argsort((z * z).sum(axis=1))[:10]])


def fit_gradients(basis: Surrogate, x: np.ndarray, loss_gradients: np.ndarray) -> Surrogate:
    """Fit the quadratic alone, without its constant, by regressing gradients on the points."""
    z, gradients = basis.whiten(x), to_whitened_gradients(basis, x, loss_gradients)
    solution = linalg.lstsq(np.column_stack([np.ones(len(z)), z]), gradients)[0]
    quadratic = (solution[1:] + solution[1:].T) / 2
    linear = (gradients - z @ quadratic).mean(axis=0)
    rest = np.zeros(basis.log_weights.size + basis.features.count)
    return basis.with_coefficients(np.concatenate([[0.0], linear, pack_triangle(quadratic), rest]))


def with_fitted_trend(surrogate: Surrogate, x: np.ndarray) -> Surrogate:
    """Set a surrogate's extrapolation beyond its trust radius to its trend over the points `x`.

    The default is its trend over a ball. For a skewed posterior, the ball includes regions where
    the random features are unconstrained, which can put a spurious barrier in the heavy tail.
    """
    x = x[np.linalg.norm(surrogate.whiten(x), axis=1) < surrogate.trust_radius]
    if not surrogate.features.count or len(x) < 2 * surrogate.rank:
        return surrogate
    smooth = replace(surrogate, log_weights=0 * surrogate.log_weights)
    fit = fit_gradients(surrogate, x, smooth.compute_gradient(x))
    return replace(surrogate, trend=(fit.linear, fit.quadratic))


def to_whitened_gradients(surrogate: Surrogate, x: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """Turn gradients in the constrained values into gradients in the surrogate's z."""
    t = surrogate.reparameterization(x)
    z = t @ surrogate.whitening
    lengths = 1 + np.linalg.norm(z, axis=1, keepdims=True)
    kept = np.isfinite(lengths[:, 0])
    # Regress the reparameterized points on z, which also works where a constraint couples the
    # elements.
    moves = np.linalg.lstsq((z / lengths)[kept], (t / lengths)[kept])[0]
    return surrogate.reparameterization.push_gradient(x, gradients) @ moves.T
