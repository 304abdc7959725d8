"""Array routines that the estimators and the exact solves share."""

from itertools import pairwise, starmap

import numpy as np
import scipy

from gym_loop._base.checks import Array

_FIT_IN_THE_CACHE = 8192
_SAMPLED_EDGES_PER_NODE = 8


def pieces(length: int) -> list[slice]:
    """Slices that split a long array into parts that fit the processor's cache.

    Several passes over each part in turn wait far less for memory than passes over the whole do.
    """
    return [slice(i, i + _FIT_IN_THE_CACHE) for i in range(0, length, _FIT_IN_THE_CACHE)]


def blocks_at(firsts: Array, length: int, least: int = 0) -> list[slice]:
    """Slices like those of `pieces`, each of which begins at one of the sorted ``firsts``.

    A slice has about ``least`` entries or more.
    """
    size = max(4 * _FIT_IN_THE_CACHE, least)
    later = np.append(firsts, length)[np.searchsorted(firsts, np.arange(size, length, size))]
    return list(starmap(slice, pairwise(sorted({0, *later.tolist(), length}))))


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


def strong_components(n_nodes: int, sources: Array, targets: Array) -> Array:
    """The strongly connected component of each node, for the edges ``sources -> targets``."""
    merged = np.arange(n_nodes)
    if (stride := len(sources) // (_SAMPLED_EDGES_PER_NODE * n_nodes)) > 1:
        # A sample of the edges joins most nodes, and then few of the others matter.
        merged = strong_components(n_nodes, sources[::stride], targets[::stride])
        sources, targets = merged.take(sources), merged.take(targets)
        between = sources != targets
        n_nodes, sources, targets = merged.max() + 1, sources[between], targets[between]
    edges = (np.ones(len(sources), dtype=bool), (sources, targets))
    graph = scipy.sparse.csr_matrix(edges, shape=(n_nodes, n_nodes))
    return np.asarray(
        scipy.sparse.csgraph.connected_components(graph, connection="strong")[1][merged]
    )


def can_reach(goals: Array, sources: Array, targets: Array) -> Array:
    """The mask of nodes from which edges ``sources -> targets`` lead into the mask ``goals``."""
    root = len(goals)
    heads = np.concatenate([targets, np.full(np.count_nonzero(goals), root)])
    tails = np.concatenate([sources, np.flatnonzero(goals)])
    backwards = scipy.sparse.csr_matrix(
        (np.ones(len(heads)), (heads, tails)), shape=(root + 1,) * 2
    )
    reached = np.zeros(root + 1, dtype=bool)
    reached[
        scipy.sparse.csgraph.breadth_first_order(backwards, root, return_predecessors=False)
    ] = True
    return reached[:root]
