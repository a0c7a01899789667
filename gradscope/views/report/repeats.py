"""Results on the same rows often have charts in common, and a page draws each once."""

import re
from collections.abc import Iterable
from dataclasses import replace

from gradscope.views.drawing.blocks import Block, Chart, Folded, Group, Section
from gradscope.views.render.figures import svg


def without_repeats(blocks: Iterable[Block], drawn: set[str]) -> list[Block]:
    """Adds to `drawn`. A section goes too, if that leaves it no chart."""
    kept: list[Block] = []
    for block in blocks:
        if isinstance(block, Chart):
            # Two commands may round the same number differently.
            looks = block.title + re.sub(r"(?<=\d\.\d)\d+|\b[mp][0-9a-f]{10}\b", "", svg(block))
            kept += [] if looks in drawn else [block]
            drawn.add(looks)
        elif isinstance(block, Group | Section | Folded):
            inner = replace(block, blocks=without_repeats(block.blocks, drawn))
            is_spent = isinstance(block, Section) and _is_charts(block) and not _is_charts(inner)
            kept += [] if is_spent else [inner]
        else:
            kept.append(block)
    return kept


def _is_charts(section: Group | Section | Folded) -> bool:
    groups = (block for block in section.blocks if isinstance(block, Group))
    return any(isinstance(b, Chart) for g in groups if not g.title for b in g.blocks)
