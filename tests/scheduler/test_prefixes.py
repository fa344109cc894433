"""The cache of prefixes, against a search through all of them."""

import itertools
import operator
from array import array
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from hf_exq.engine.pages import Sequence
from hf_exq.scheduler.prefixes import PrefixCache, key_of

texts = st.tuples(st.integers(0, 1), st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=6))


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(texts, max_size=12), texts, st.integers(0, 6))
def test_it_finds_the_longest_usable_prefix_of_the_same_adapter(entries, wanted, window):
    cache, usable, whole = PrefixCache(SimpleNamespace(page_tokens=2, windows=(None,))), {0}, {0}
    for adapter, tokens in entries:
        can_be_cut, shared = len(tokens) <= window, sum(itertools.takewhile(bool, map(operator.eq, tokens, wanted[1])))
        cache.add(key_of(adapter, array("i", tokens)), Sequence(length=len(tokens)), can_be_cut)
        if adapter == wanted[0] and (can_be_cut or shared == len(tokens)):
            usable |= set(range(shared + 1)) if can_be_cut else {shared}
            whole |= {shared} if not can_be_cut or window == 6 else set()
    # An entry that can be cut may be hidden behind one that cannot.
    assert max(whole) <= (found := cache.find(key_of(wanted[0], array("i", wanted[1]))).sequence.length)
    assert found in usable
