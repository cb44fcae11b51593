"""Ordering and bounded prefetching of the thread pool."""

from recontrast.utils.parallel import map_in_threads


def test_map_in_threads_preserves_order():
    assert list(map_in_threads(str, range(50), 3)) == [str(number) for number in range(50)]


def test_map_in_threads_bounds_pending_tasks():
    items = iter(range(100))
    results = map_in_threads(str, items, thread_count=2)
    assert next(results) == "0"
    results.close()
    assert next(items) == 5
