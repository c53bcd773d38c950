"""Iterative stratification (Sechidis et al., 2011), which spreads each label of multi-label data over the splits."""

import numpy as np
from scipy.sparse import csr_array


def stratify(counts: csr_array, shares: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Give each bundle of rows a part, serving first the label that has the fewest rows left.

    Args:
        counts: ``(bundles, labels)``: the rows of each bundle that have each label. The last column counts all rows.
        shares: Each part's share. A part wants at least one row of a label, if there are enough.
        rng: Shuffles the bundles.
    """
    left, by_label = counts.sum(0).astype(float), counts.tocsc()
    wanted = np.maximum(np.outer(shares, left), left >= len(shares))
    wanted[shares.argmax()] -= wanted.sum(0) - left
    parts = np.full(counts.shape[0], -1)
    while left.any():
        label = int(np.where(left > 0, left, np.inf).argmin())
        own = slice(*by_label.indptr[label : label + 2])
        free = rng.permutation(np.flatnonzero(parts[by_label.indices[own]] < 0))
        members, sizes = by_label.indices[own][free], by_label.data[own][free]
        order = rng.permutation(len(shares))  # or rounding would always favour the same part
        edges = np.cumsum(wanted[order, label].clip(min=1e-9))
        parts[members] = order[np.searchsorted(edges / edges[-1], (np.cumsum(sizes) - sizes / 2) / sizes.sum())]
        for part in range(len(shares)):
            given = counts[members[parts[members] == part]].sum(0)
            wanted[part] -= given
            left -= given
    return parts
