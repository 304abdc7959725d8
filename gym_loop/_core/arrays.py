"""Array routines that the estimators and the exact solves share."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order

from gym_loop._checks import Array


def factorize(keys: Array) -> tuple[Array, Array]:
    """``np.unique(keys, return_inverse=True)`` for integers, with no sort if they are dense."""
    if not len(keys) or int(keys.max()) - int(least := keys.min()) > 4 * len(keys):
        return np.unique(keys, return_inverse=True)
    offsets = keys - least if least else keys
    present = np.zeros(offsets.max() + 1, dtype=bool)
    present[offsets] = True
    distinct = np.flatnonzero(present)
    if len(distinct) < len(present):
        ranks = np.empty(len(present), dtype=np.intp)
        ranks[distinct] = np.arange(len(distinct))
        offsets = ranks.take(offsets)
    return distinct + least, offsets


def can_reach(goals: Array, sources: Array, targets: Array) -> Array:
    """The mask of nodes from which edges ``sources -> targets`` lead into the mask ``goals``."""
    root = len(goals)
    heads = np.concatenate([targets, np.full(np.count_nonzero(goals), root)])
    tails = np.concatenate([sources, np.flatnonzero(goals)])
    backwards = sparse.csr_matrix((np.ones(len(heads)), (heads, tails)), shape=(root + 1,) * 2)
    reached = np.zeros(root + 1, dtype=bool)
    reached[breadth_first_order(backwards, root, return_predecessors=False)] = True
    return reached[:root]
