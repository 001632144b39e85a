"""A layout's schedule as an SVG picture: a row for each pipeline rank, with time across."""

from megazero.pipeline.actions import Pass
from megazero.planning.search import Estimate

_WIDTH, _LEFT, _TOP, _ROW = 1200, 64, 56, 22
_DIGIT = 7  # The width of one, in pixels.
_HUES = {Pass.FORWARD: 212, Pass.BACKWARD: 150, Pass.WEIGHTS: 36}


def draw_schedule(estimate: Estimate, micro_batches: int) -> str:
    """Later chunks of a rank are darker. A pass shows its micro-batch where there is room."""
    layout, timeline = estimate.layout, estimate.timing.timeline
    scale = (_WIDTH - _LEFT - 8) / max(span.end for span in timeline.values())
    height, drawn = _TOP + layout.pipeline * _ROW + 8, 1 + max(a.micro for a in timeline)
    title = (
        f"{layout.schedule} schedule, drawn with {drawn} of the step's {micro_batches} "
        f"micro-batches. Estimated step: {estimate.timing.seconds:.4g} s, "
        f"bubble {estimate.timing.bubble:.1%}"
    )
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(_LEFT, 18, title),
    ]
    for place, kind in enumerate(kind for kind in Pass if any(a.kind is kind for a in timeline)):
        left = _LEFT + 110 * place
        parts.append(f'<circle cx="{left + 6}" cy="38" r="6" fill="{_colour(kind, 0)}"/>')
        parts.append(_text(left + 18, 42, kind.name.lower()))
    parts += [_text(4, _TOP + rank * _ROW + 14, f"rank {rank}") for rank in range(layout.pipeline)]
    for action, span in timeline.items():
        chunk, rank = divmod(action.stage, layout.pipeline)
        x, y = _LEFT + span.start * scale, _TOP + rank * _ROW
        width, label = (span.end - span.start) * scale, str(action.micro)
        parts.append(
            f'<rect x="{x:.2f}" y="{y}" width="{width:.2f}" height="{_ROW - 2}" '
            f'fill="{_colour(action.kind, chunk / layout.chunks)}" stroke="white" '
            f'stroke-width="0.4"><title>{action}</title></rect>'
        )
        if width > _DIGIT * len(label) + 2:
            parts.append(_text(x + (width - _DIGIT * len(label)) / 2, y + 14, label))
    return "\n".join([*parts, "</svg>\n"])


def _colour(kind: Pass, depth: float) -> str:
    return f"hsl({_HUES[kind]}, 60%, {75 - 35 * depth:.0f}%)"


def _text(x: float, y: float, content: str) -> str:
    return f'<text x="{x:.1f}" y="{y}">{content}</text>'
