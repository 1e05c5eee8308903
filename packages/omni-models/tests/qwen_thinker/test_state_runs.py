"""The digests by which a talker's prefix cache knows the thinker's states."""

import numpy as np

from omni_core.runners.autoregressive.handler import Encoding, Rows
from omni_models.qwen_thinker.states import state_runs


def runs(ids=(1, -1, -1, 2, -1, -1, -1, 3), pieces=(b"a", b"b", b"c"), shift=0, wanted=(1, 2, 4, 5, 6)):
    """The second and third piece are interleaved, as a video and its audio are."""
    encodings = [
        Encoding(np.array(rows), np.zeros((len(rows), 1)), digest)
        for rows, digest in zip(([1, 2], [4, 6], [5]), pieces, strict=False)
    ]
    positions = np.arange(len(ids), dtype=np.float32).repeat(3).reshape(-1, 3)
    positions[4:] += shift
    return state_runs(Rows(np.array(ids)[:, None], encodings=encodings, positions=positions), wanted)


def test_a_digest_changes_with_all_before_its_run_and_with_nothing_after_it():
    def kept(**changes):
        return [one == other for one, other in zip(runs(), runs(**changes), strict=True)]

    assert [rows for rows, _ in runs()] == [2, 1, 1, 1] and len({digest for _, digest in runs()}) == 4
    assert kept(ids=(9, -1, -1, 2, -1, -1, -1, 3)) == kept(pieces=(b"x", b"b", b"c")) == [False] * 4
    assert kept(ids=(1, -1, -1, 9, -1, -1, -1, 3)) == kept(shift=1) == [True, False, False, False]
    assert kept(pieces=(b"a", b"b", b"x")) == [True, True, False, False]
    assert kept(ids=(1, -1, -1, 2, -1, -1, -1, 9, 9)) == [True] * 4
    assert runs(ids=(1, -1, -1), pieces=[b"a"]) == runs()[:1]
    assert runs(wanted=range(4, 7)) == runs()[1:]


def test_text_is_cut_at_blocks_so_that_a_shared_beginning_keeps_its_digests():
    one, other = (state_runs(Rows(np.array([*range(35), last])[:, None]), range(99)) for last in (1, 2))
    assert [rows for rows, _ in one] == [16, 16, 4] and one[:2] == other[:2] and one[2] != other[2]
