from . import federated, losses
from .borrowing.borrowing import Borrowing, borrow
from .calibration.calibration import calibrate
from .calibration.result import Calibration
from .certificates.certificate import Certificate, certify
from .diagnostics.equivalence import Equivalence, equivalence
from .diagnostics.log_likelihood import compute_log_likelihood
from .diagnostics.loo import loo
from .divergences.custom import FDivergence
from .divergences.regularization import Regularization, regularize
from .errors import (
    CalibrationWarning,
    ConvergenceError,
    ConvergenceWarning,
    GibbsError,
    ImproperError,
    NoSolutionError,
)
from .measure.description import Description, classify, describe
from .measure.distribution import Gibbs
from .measure.loss import Loss
from .plots import (
    plot_borrowing,
    plot_calibration,
    plot_certificate,
    plot_divergences,
    plot_equivalence,
    plot_fit,
    plot_path,
)
from .regression.fitting import fit
from .regression.result import Fit, load
from .results import Estimate
from .rewrites.operations import combine, nest, renormalize
from .rewrites.reweighting import reweight
from .rewrites.unlearning import unlearn
from .sampling.sample import sample
from .sampling.update import update
from .temperature.budget import constrain
from .temperature.partition import log_partition
from .temperature.path import TemperaturePath, temperature_path

__all__ = [
    "Borrowing",
    "Calibration",
    "CalibrationWarning",
    "Certificate",
    "ConvergenceError",
    "ConvergenceWarning",
    "Description",
    "Equivalence",
    "Estimate",
    "FDivergence",
    "Fit",
    "Gibbs",
    "GibbsError",
    "ImproperError",
    "Loss",
    "NoSolutionError",
    "Regularization",
    "TemperaturePath",
    "borrow",
    "calibrate",
    "certify",
    "classify",
    "combine",
    "compute_log_likelihood",
    "constrain",
    "describe",
    "equivalence",
    "federated",
    "fit",
    "load",
    "log_partition",
    "loo",
    "losses",
    "nest",
    "plot_borrowing",
    "plot_calibration",
    "plot_certificate",
    "plot_divergences",
    "plot_equivalence",
    "plot_fit",
    "plot_path",
    "regularize",
    "renormalize",
    "reweight",
    "sample",
    "temperature_path",
    "unlearn",
    "update",
]
