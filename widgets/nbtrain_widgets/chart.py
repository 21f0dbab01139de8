"""The loss curve, as an SVG picture that needs no script and so survives in a saved notebook."""

from __future__ import annotations

import base64
from collections.abc import Sequence

from nbtrain_widgets.parts import AMBER, BLUE, GREY

Points = Sequence[tuple[int, float]]
_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 640, 170, 46, 22, 18
_MOST_POINTS = 200


def smoothed(points: Points, weight: float = 0.95) -> list[tuple[int, float]]:
    total = share = 0.0
    result = []
    for step, loss in points:
        total, share = weight * total + (1 - weight) * loss, weight * share + (1 - weight)
        result.append((step, total / share))
    return result


def loss_chart(training: Points, validation: Points, steps: int) -> str:
    if not training:
        return ""
    curve = smoothed(training)[:: -max(1, len(training) // _MOST_POINTS)]
    losses = [loss for _, loss in (*curve, *validation)]
    low, high = min(losses), max(losses) + 1e-9

    def places(points: Points) -> list[tuple[str, str]]:
        across, down = _WIDTH - _LEFT - 6, _HEIGHT - _TOP - _BOTTOM
        return [
            (f"{_LEFT + across * step / steps:.1f}", f"{_TOP + down * (high - loss) / (high - low):.1f}")
            for step, loss in points
        ]

    def line(points: Points, colour: str) -> str:
        return (
            f'<polyline fill="none" stroke="{colour}" stroke-width="2"'
            f' points="{" ".join(map(",".join, places(points)))}"/>'
        )

    labels = [
        (_LEFT - 4, _TOP + 4, "end", GREY, f"{high:.3f}"),
        (_LEFT - 4, _HEIGHT - _BOTTOM, "end", GREY, f"{low:.3f}"),
        (_WIDTH - 4, _HEIGHT - 3, "end", GREY, f"step {steps}"),
        (_LEFT, 12, "start", BLUE, "training loss, smoothed"),
        (_LEFT + 170, 12, "start", AMBER, "validation loss" * bool(validation)),
    ]
    drawing = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
        f' font-family="sans-serif" font-size="12"><path d="M{_LEFT} {_TOP}V{_HEIGHT - _BOTTOM}H{_WIDTH}" fill="none"'
        f' stroke="{GREY}"/>'
        + line(curve, BLUE)
        + line(validation, AMBER)
        + "".join(f'<circle cx="{x}" cy="{y}" r="3" fill="{AMBER}"/>' for x, y in places(validation))
        + "".join(
            f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{label}</text>'
            for x, y, anchor, colour, label in labels
        )
        + "</svg>"
    )
    return (
        '<img alt="loss curve" style="max-width:100%"'
        f' src="data:image/svg+xml;base64,{base64.b64encode(drawing.encode()).decode()}">'
    )
