"""Finds pairs of images of one class that are much closer than unrelated images are.

The distance of a pair is divided by a reference distance around its images: the smaller of
the distance to the nearest image of another class and the median distance within the class. So one
threshold serves any descriptor, and dense data sets do not merge.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

Indices = NDArray[np.intp]
Floats = NDArray[np.float32]

# Up to EXACT_SEARCH_SIZE images, all pairs are compared. Beyond it, only the pairs within a leaf of
# one of TREE_COUNT random-projection trees are, so that time and memory stay linear.
EXACT_SEARCH_SIZE = 2048
LEAF_SIZE = 512
TREE_COUNT = 6
NEIGHBOUR_COUNT = 12
MEDIAN_SAMPLE_SIZE = 64


class Neighbours(NamedTuple):
    """The result of a search among unit vectors."""

    pairs: Indices  # [2, pairs]: close images of one class
    distances: Floats  # [pairs]
    other_class_distances: Floats  # [images]: to the nearest image of another class


def normalize(vectors: Floats) -> Floats:
    """Return each item of `vectors` flattened and scaled to unit length. Zero stays zero."""
    rows = vectors.reshape(len(vectors), -1)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), np.float32(1e-3))


def find_neighbours(vectors: Floats, labels: Indices) -> Neighbours:
    """Find each image's nearest images of its class that are closer than any of another class.

    Args:
        vectors: A unit vector per image.
        labels: Each image's class index.
    """
    other_class = np.full(len(vectors), 2, np.float32)
    pairs, distances = [], []
    for leaf in _generate_leaves(vectors):
        matrix = _compute_distances(vectors[leaf], vectors[leaf])
        np.fill_diagonal(matrix, np.inf)
        nearest = matrix.min(1, where=labels[leaf, None] != labels[leaf], initial=2)
        other_class[leaf] = np.minimum(other_class[leaf], nearest)
        count = min(NEIGHBOUR_COUNT, len(leaf))
        columns = matrix.argpartition(count - 1, 1)[:, :count]
        closest = np.take_along_axis(matrix, columns, 1)
        rows, ranks = np.nonzero(closest < other_class[leaf, None])
        pairs.append(np.stack([leaf[rows], leaf[columns[rows, ranks]]]))
        distances.append(closest[rows, ranks])
    return Neighbours(np.concatenate(pairs, 1), np.concatenate(distances), other_class)


def compute_median_distances(vectors: Floats, labels: Indices) -> Floats:
    """Return each image's median distance to a sample of the other images of its class.

    Args:
        vectors: A unit vector per image.
        labels: Each image's class index.
    """
    medians = np.zeros(len(vectors), np.float32)
    for members in np.split(labels.argsort(stable=True), np.bincount(labels).cumsum()[:-1]):
        if len(members) > 1:
            sample = members[:: -(-len(members) // MEDIAN_SAMPLE_SIZE)]
            ordered = np.sort(_compute_distances(vectors[members], vectors[sample]), axis=1)
            # A sampled image has its distance to itself in the first column.
            medians[members] = ordered[:, (len(sample) + 1) // 2]
    return medians


def _compute_distances(first: Floats, second: Floats) -> Floats:
    return np.sqrt(np.maximum(2 - 2 * first @ second.T, 0))


def _generate_leaves(vectors: Floats) -> Iterator[Indices]:
    if len(vectors) <= EXACT_SEARCH_SIZE:
        yield np.arange(len(vectors))
        return
    generator = np.random.RandomState(0)  # NumPy never changes this generator's stream.
    pending = [np.arange(len(vectors))] * TREE_COUNT
    while pending:
        rows = pending.pop()
        if len(rows) <= LEAF_SIZE:
            yield rows
            continue
        first, second = vectors[generator.choice(rows, 2, replace=False)]
        pending += np.array_split(rows[(vectors[rows] @ (first - second)).argsort(stable=True)], 2)


def find_components(node_count: int, pairs: Indices) -> Indices:
    """Find the connected components of an undirected graph.

    Args:
        node_count: The number of nodes.
        pairs: The edges [2, edges].

    Returns:
        The component of each node.
    """
    graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), (node_count, node_count))
    return connected_components(graph, directed=False)[1]
