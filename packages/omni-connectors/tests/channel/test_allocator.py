from hypothesis import given, settings
from hypothesis import strategies as st

from omni_connectors.channel.allocator import ALIGNMENT, Allocator

LINES = 40


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.booleans(), st.integers(1, 12 * ALIGNMENT)), min_size=20, max_size=80))
def test_agrees_with_a_map_of_every_line(steps):
    allocator = Allocator(LINES * ALIGNMENT)
    taken, blocks = bytearray(LINES), []
    for frees, number in steps:
        if frees and blocks:
            first, lines = blocks.pop(number % len(blocks))
            allocator.free(first * ALIGNMENT)
            taken[first : first + lines] = bytes(lines)
        else:
            lines = -(-number // ALIGNMENT)
            first = taken.find(bytes(lines))
            assert allocator.allocate(number) == (first * ALIGNMENT if first >= 0 else None)
            if first >= 0:
                taken[first : first + lines] = b"\1" * lines
                blocks.append((first, lines))
        assert allocator.used == sum(taken) * ALIGNMENT
    for first, _ in blocks:
        allocator.free(first * ALIGNMENT)
    assert allocator.allocate(LINES * ALIGNMENT) == 0
