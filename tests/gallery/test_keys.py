import hashlib

import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from distlbp.gallery.shards import entry_order, keys_of

NAMES = st.text("aB é\uffff\U0001f600", max_size=2)


@given(st.lists(st.tuples(NAMES, NAMES, st.text("09af", min_size=32, max_size=32))))
def test_keys_and_order_follow_their_definitions(rows):
    whole = pd.DataFrame([("", "", "0" * 32), *rows], columns=["subject", "path", "digest"])
    table = whole.iloc[1:]
    assert entry_order(table).tolist() == sorted(range(len(rows)), key=rows.__getitem__)
    assert keys_of(table).tobytes() == b"".join(
        bytes.fromhex(digest)[:8] + hashlib.sha256(subject.encode()).digest()[:8] + b"\0"
        for subject, _, digest in rows
    )
