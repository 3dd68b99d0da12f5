from hypothesis import given
from hypothesis import strategies as st

import fuzz

_WORDS = [*"0123456789.:- \0\n", "²", "٣", "K", "iB", "gb", "cpu", "gpu", "GPU-", "cuda", "x"]


@given(st.binary() | st.lists(st.sampled_from(_WORDS)).map(lambda words: "".join(words).encode()))
def test_any_input_is_read_or_refused_with_our_own_error(data):
    fuzz.feed(data)
