"""`make mutants` is too slow for CI. This keeps its list in step with the code."""

import pytest

from mutants import MUTANTS, ROOT


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_changes_one_place(name):
    file, old, new = MUTANTS[name]
    assert (ROOT / file).read_text().count(old) == 1
    assert new != old
