"""Bounded thread pools, which overlap the I/O of one item with the computation of another."""

import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

_MAX_CONCURRENT_VOXEL_COUNT = 2**23  # more than twice a brain's bounding box at 1 mm


def choose_thread_count(voxel_count: int) -> int:
    """Return how many volumes of `voxel_count` voxels to process concurrently, so that peak memory stays bounded."""
    return 3 if voxel_count < _MAX_CONCURRENT_VOXEL_COUNT else 1


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Iterator[Result]:
    """Apply `function` to `items` in `thread_count` threads and yield the results in input order.

    At most `2 * thread_count + 1` tasks are pending. Closing the iterator cancels the tasks that have not started.
    """
    with ThreadPoolExecutor(thread_count) as executor:
        if sys.version_info >= (3, 14):
            yield from executor.map(function, items, buffersize=2 * thread_count)
        else:  # training also runs on Python 3.12, and maps at most one item per contrast
            yield from executor.map(function, items)
