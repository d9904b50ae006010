"""Train, calibrate and evaluate classifiers."""

from guardrail.learning.calibration import calibrate
from guardrail.learning.evaluation import evaluate, out_of_fold
from guardrail.learning.training import train

__all__ = ["calibrate", "evaluate", "out_of_fold", "train"]
