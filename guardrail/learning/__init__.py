"""Train, calibrate and evaluate classifiers."""

from guardrail.learning.calibration import calibrate
from guardrail.learning.evaluation import evaluate
from guardrail.learning.judge_evaluation import evaluate_judge
from guardrail.learning.training import train

__all__ = ["calibrate", "evaluate", "evaluate_judge", "train"]
