"""Scales a prompt's images and videos, and drops video frames, until they leave room for the answer."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from omni_models.qwen_thinker.media import VisualItem
from omni_models.qwen_thinker.options import Options

BUDGET_BITS = 3
"""A budget is rounded down to this many significant bits. Media then keep their size, and so their place in
the caches, while a conversation grows by a few turns."""


@dataclass(frozen=True)
class FreeContext:
    """The tokens that text and audio leave of a stage's context, for images, videos and its output."""

    tokens: int
    max_tokens: int | None
    """The limit on the stage's output."""
    holds: Sequence[bool]
    """For each image and video, whether the stage reads it."""

    def used(self, visuals: Sequence[VisualItem]) -> int:
        return sum(visual.rows for visual, held in zip(visuals, self.holds, strict=True) if held)

    @property
    def output(self) -> tuple[int, int]:
        """The fewest tokens that media must leave to stay as they are, and what they leave once scaled."""
        if self.max_tokens is not None and self.max_tokens <= self.tokens * 3 // 4:
            return self.max_tokens, self.max_tokens
        # No limit, or one near the whole context, says nothing about the length of the answer.
        return max(self.tokens // 16, 1), max(self.tokens // (4 if self.max_tokens is None else 2), 1)

    def budget(self, smallest: int) -> int:
        """The tokens for media, of which they need `smallest`."""
        exact = self.tokens - self.output[1]
        if exact < smallest:
            return smallest + max(self.tokens - smallest, 0) // 4
        shift = max(exact.bit_length() - BUDGET_BITS, 0)
        rounded = exact >> shift << shift
        return rounded if rounded >= smallest else exact


def fit(visuals: Sequence[VisualItem], rooms: Sequence[FreeContext], options: Options) -> list[VisualItem]:
    """Shrink the items under one cap on their tokens, so the largest shrink first. If the options allow
    nothing that fits, the result is the smallest that they allow."""
    if not visuals or all(room.tokens - room.used(visuals) >= room.output[0] for room in rooms):
        return list(visuals)

    def capped(cap: int) -> list[VisualItem]:
        return [_shrunk(visual, cap, options) for visual in visuals]

    budgets = [(room, room.budget(room.used(capped(1)))) for room in rooms]

    def overflows(cap: int) -> bool:
        candidates = capped(cap)
        return any(room.used(candidates) > budget for room, budget in budgets)

    caps = range(1, max(visual.rows for visual in visuals) + 1)
    return capped(bisect_left(caps, True, key=overflows))


def _shrunk(visual: VisualItem, cap: int, options: Options) -> VisualItem:
    """Frames are scaled down to the model's smallest size, then dropped, and the last pair is scaled further.
    An explicit `min_pixels` or `fps` stops that early."""
    if visual.rows <= cap:
        return visual
    steps, *full = visual.grid
    side = visual.size[0] // full[0]

    def grid(tokens: float, rounded: Callable[[float], int] = math.floor) -> tuple[int, int]:
        height, width = visual.full_size
        scale = math.sqrt(tokens / (height * width))
        return min(rounded(height * scale) or 1, full[0]), min(rounded(width * scale) or 1, full[1])

    smallest = grid(visual.min_pixels / side**2, math.ceil if options.min_pixels else math.floor)
    if options.fps is None:
        steps = min(steps, max(cap // math.prod(smallest), 1))
    height, width = grid(cap // steps)
    if steps < visual.grid[0] and steps > 1:
        height, width = smallest
    elif options.min_pixels or steps > 1:
        height, width = max((height, width), smallest)
    if steps < visual.grid[0]:
        frames = steps * visual.frames_per_step
        seconds = visual.seconds_per_grid * len(visual.frames) / frames
        visual = replace(visual, kept_frames=frames, seconds_per_grid=seconds)
    return replace(visual, size=(height * side, width * side), grid=(steps, height, width))
