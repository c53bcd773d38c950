"""The SABI paper's formulas in plain Python, as they are printed, to check the tensor code against."""

import math
import statistics
from collections import Counter


def normalised(weights):
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def gini(counts):
    counts = [count for count in counts if count]
    return sum(abs(a - b) for a in counts for b in counts) / (2 * len(counts) * sum(counts))


def uncertainty(predictions, label, num_classes):
    shares = [count / len(predictions) for predicted, count in Counter(predictions).items() if predicted != label]
    return -sum(share * math.log(share) for share in shares) / math.log(num_classes) if num_classes > 1 else 0.0


def sab(uncertainties, pressure):
    size = len(uncertainties)
    return normalised(
        [1 / math.exp(math.log(pressure) / size) ** math.ceil(round((1 - u) * size, 9)) for u in uncertainties]
    )


def class_prior(labels, power=1.0):
    counts = Counter(labels)
    return normalised([(len(labels) / counts[label]) ** power for label in labels])


def sabi(uncertainties, labels, pressure):
    share = gini(Counter(labels).values())
    return [(1 - share) * a + share * b for a, b in zip(sab(uncertainties, pressure), class_prior(labels), strict=True)]


def pressure(initial, first_entropy, entropy, size):
    raw = initial * math.exp(math.log(1 / initial) / (first_entropy * size)) ** ((first_entropy - entropy) * size)
    return min(max(raw, 1.0), initial)


def warmup_epochs(losses):
    settled = (n for n in range(2, len(losses)) if abs(losses[n] - losses[n - 1]) < abs(losses[n - 1] - losses[n - 2]))
    return next(settled, math.inf) + 1


def active_bias(confidences):
    variances = [statistics.pvariance(values) if len(values) > 1 else 0.0 for values in confidences]
    roots = [
        math.sqrt(v + v * v / (len(values) - 1)) if v else 0.0 for v, values in zip(variances, confidences, strict=True)
    ]
    return normalised([root + statistics.fmean(roots) for root in roots] if any(roots) else [1.0] * len(roots))
