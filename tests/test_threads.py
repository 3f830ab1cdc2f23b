import itertools
import time

import pytest

from autotune.threads import mapped


def test_results_keep_their_order_when_later_items_finish_first():
    assert list(mapped(lambda n: time.sleep((9 - n) / 1000) or n, range(10))) == list(range(10))


def test_it_reads_only_a_few_items_ahead():
    numbers = itertools.count()
    assert next(mapped(str, numbers)) == "0"
    assert next(numbers) <= 5


def test_an_error_reaches_the_reader_after_the_results_before_it():
    results = mapped(lambda n: 1 / n, [1, 0, 2])
    assert next(results) == 1
    with pytest.raises(ZeroDivisionError):
        next(results)
