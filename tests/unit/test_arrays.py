"""Who else has an array. This needs only NumPy, and `make test-dist` runs it on each Python."""

import gc

import numpy as np
import pytest

import memlease as ml

COUNT = 1 << 17
SIZE = 8 * COUNT


@pytest.fixture(autouse=True)
def _no_daemon(monkeypatch, tmp_path):
    monkeypatch.setenv("MEMLEASE_ADDRESS", str(tmp_path))


@pytest.mark.parametrize("room", [3, 20])
@pytest.mark.parametrize("whole", [True, False])
def test_a_function_may_use_the_same_array_for_every_result(room, whole):
    scratch = np.empty(COUNT)

    def full(value):
        scratch[:] = value
        return scratch if whole else scratch[:]

    with ml.dtr.budget(room * SIZE) as step:
        arrays = [ml.dtr.array(full, value) for value in range(8)]
        assert [each.get().mean() for each in arrays] == [*range(8)]
    assert bool(step.report().recomputations) == (room == 3)


@pytest.mark.parametrize("view", [np.asarray, np.transpose, memoryview, lambda x: x[1:][::2]])
def test_an_array_stays_for_as_long_as_a_view_of_it(view):
    def others():
        return [ml.dtr.array(np.zeros, COUNT).get() for _ in range(2)]

    with ml.dtr.budget(3 * SIZE):
        array = ml.dtr.array(np.ones, COUNT)
        held = view(array.get())
        gc.collect()
        rest = others()
        with pytest.raises(ml.OutOfMemoryError):
            others()
        assert array.resident and held[0] == 1
        del held
        rest.append(ml.dtr.array(np.zeros, COUNT).get())
        assert not array.resident


def test_an_input_that_a_function_has_kept_is_not_taken_for_gone():
    kept = []

    def total(x):
        kept.append(x)
        return x.sum()

    with ml.dtr.budget(3 * SIZE) as step:
        array = ml.dtr.array(np.ones, COUNT)
        ml.dtr.array(total, array)
        rest = [ml.dtr.array(np.zeros, COUNT).get() for _ in range(2)]
        assert array.resident and not step.report().evictions
        kept.clear()
        rest.append(ml.dtr.array(np.zeros, COUNT).get())
        assert not array.resident
