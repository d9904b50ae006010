"""What 100 of an agent's own runs add: AUROC at the end, out of fold, for each agent with 200 runs or more.

python benchmarks/own_agent.py CLASSIFIER RUNS...
"""

import random
import sys

import numpy as np
from sklearn.metrics import roc_auc_score

from guardrail.learning.examples import Tally, labelled_examples
from guardrail.learning.figures import measured_agents
from guardrail.learning.fit import fit
from guardrail.monitor.classifier import load_classifier
from guardrail.trajectory.readers import read_runs

OWN, DRAWS = 100, 3


def auroc(examples, models):
    risks = [example.risks(models[example.fold])[-1] for example in examples]
    return roc_auc_score([not example.success for example in examples], risks)


def main(classifier, *paths):
    shipped = [fold.model for fold in load_classifier(classifier).folds]
    examples = labelled_examples(read_runs(paths), Tally())
    print("shipped  from it  from scratch")
    for agent, places in measured_agents(examples).items():
        if len(own := [examples[place] for place in places]) < 2 * OWN:
            continue
        draws = []
        for draw in map(random.Random, range(DRAWS)):
            samples = [draw.sample([e for e in own if e.fold != k], OWN) for k in range(len(shipped))]
            models = shipped, list(map(fit, samples, shipped)), list(map(fit, samples))
            draws.append([auroc(own, each) for each in models])
        print("{:7.3f}  {:7.3f}  {:12.3f} ".format(*np.mean(draws, axis=0)), agent, flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
