"""The loss curve, as an SVG picture that needs no script and so survives in a saved notebook.

It is drawn here, and not with matplotlib, since the dashboard redraws it twice a second beside the training.
"""

from __future__ import annotations

import base64
from collections.abc import Sequence

from nbtrain_widgets.parts import AMBER, BLUE, GREY

Points = Sequence[tuple[int, float]]
_WIDTH = 640
_HEIGHT = 170
# The margins around the curves, in pixels.
_SIDE = 46
_TOP = 22
_BOTTOM = 18
_MOST_POINTS = 200


def smoothed(points: Points, weight: float = 0.95) -> list[tuple[int, float]]:
    """Return the moving average of the losses, corrected for its start at zero."""
    total = share = 0.0
    result = []
    for step, loss in points:
        total = weight * total + (1 - weight) * loss
        share = weight * share + (1 - weight)
        result.append((step, total / share))
    return result


def loss_chart(training: Points, validation: Points, steps: int) -> str:
    """Return the chart as HTML. Each curve has its own scale, since the validation loss moves far less."""
    if not training:
        return ""
    stride = max(1, len(training) // _MOST_POINTS)
    curve = smoothed(training)[::-stride]  # from the end, so that the latest step is always shown
    right = _WIDTH - _SIDE
    bottom = _HEIGHT - _BOTTOM
    shapes = [
        f'<path d="M{_SIDE} {_TOP}V{bottom}H{right}V{_TOP}" fill="none" stroke="{GREY}"/>',
        _label(right, _HEIGHT - 3, "end", GREY, f"step {steps}"),
        _label(_SIDE, 12, "start", BLUE, "training loss, smoothed"),
        _curve(curve, steps, BLUE, on_left=True),
    ]
    if validation:
        shapes += [_label(right, 12, "end", AMBER, "validation loss"), _curve(validation, steps, AMBER, on_left=False)]
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
    drawing = f'<svg {frame} font-family="sans-serif" font-size="12">{"".join(shapes)}</svg>'
    source = "data:image/svg+xml;base64," + base64.b64encode(drawing.encode()).decode()
    return f'<img alt="loss curve" style="max-width:100%" src="{source}">'


def _curve(points: Points, steps: int, colour: str, on_left: bool) -> str:
    low = min(loss for _, loss in points)
    high = max(loss for _, loss in points) + 1e-9  # a flat curve still has a range
    across = _WIDTH - 2 * _SIDE
    down = _HEIGHT - _TOP - _BOTTOM
    places = [(_SIDE + across * step / steps, _TOP + down * (high - loss) / (high - low)) for step, loss in points]
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
    shapes = [f'<polyline fill="none" stroke="{colour}" stroke-width="2" points="{path}"/>']
    if on_left:
        scale_x = _SIDE - 5
        anchor = "end"
    else:
        scale_x = _WIDTH - _SIDE + 5
        anchor = "start"
        shapes += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>' for x, y in places]
    shapes.append(_label(scale_x, _TOP + 8, anchor, colour, f"{high:.3f}"))
    shapes.append(_label(scale_x, _TOP + down, anchor, colour, f"{low:.3f}"))
    return "".join(shapes)


def _label(x: int, y: int, anchor: str, colour: str, words: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'
