"""Draws a sweep as an SVG: latency against throughput."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from tensorgate.cli.measuring.sweep import Point

WIDTH, HEIGHT = 760, 460
LEFT, RIGHT, TOP, BOTTOM = 70, 730, 70, 400
COLOURS = {"p50": "#0b6bcb", "p99": "#d9480f"}
GREY = "#59636e"


class _Axes:
    """Rates are linear from zero. Latencies are logarithmic, since overload multiplies them."""

    def __init__(self, points: Sequence[Point]) -> None:
        peak = max(point.run.rate for point in points)
        step = next(step for step in _round_numbers(peak / 8) if step >= peak / 8)
        self.rates = [step * index for index in range(math.floor(peak / step) + 2)]
        times = [point.run.latency_ms[name] for point in points for name in COLOURS]
        self.times: list[float] = []
        for tick in _round_numbers(min(times)):
            self.times = [*self.times, tick] if tick > min(times) else [tick]
            if tick > max(times):
                break

    def x(self, rate: float) -> float:
        return LEFT + (RIGHT - LEFT) * rate / self.rates[-1]

    def y(self, ms: float) -> float:
        low, high = self.times[0], self.times[-1]
        return BOTTOM - (BOTTOM - TOP) * math.log(ms / low) / math.log(high / low)


def chart(title: str, points: Sequence[Point]) -> str:
    size = f'width="{WIDTH}" height="{HEIGHT}"'
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        f'<rect {size} fill="white"/>',
        _text(LEFT, 26, title, 'font-size="15" font-weight="bold"'),
    ]
    if drawn := [point for point in points if point.run.answered]:
        axes = _Axes(drawn)
        shapes += [*_grid(axes), *_legend()]
        for kind, style in (("concurrency", ""), ("rate", 'stroke-dasharray="5 4"')):
            series = sorted((point for point in drawn if point.level.kind == kind), key=lambda p: p.level)
            shapes += _curves(axes, series, style)
    else:
        shapes.append(_text(LEFT, TOP, "No call was answered."))
    return "\n".join([*shapes, "</svg>\n"])


def _round_numbers(start: float) -> Iterator[float]:
    """1, 2, 5, 10 and so on, from the power of ten at or below `start`."""
    for power in range(math.floor(math.log10(start)), 20):
        yield from (digit * 10.0**power for digit in (1, 2, 5))


def _grid(axes: _Axes) -> Iterator[str]:
    for rate in axes.rates:
        yield f'<path d="M{axes.x(rate):.1f} {TOP}V{BOTTOM}" stroke="#e4e7eb"/>'
        yield _text(axes.x(rate), BOTTOM + 18, f"{rate:,g}", f'text-anchor="middle" fill="{GREY}"')
    for ms in axes.times:
        yield f'<path d="M{LEFT} {axes.y(ms):.1f}H{RIGHT}" stroke="#e4e7eb"/>'
        yield _text(LEFT - 8, axes.y(ms) + 4, f"{ms:,g}", f'text-anchor="end" fill="{GREY}"')
    yield _text((LEFT + RIGHT) / 2, BOTTOM + 42, "Answers a second", 'text-anchor="middle"')
    yield _text(-(TOP + BOTTOM) / 2, 20, "Latency, ms", 'text-anchor="middle" transform="rotate(-90)"')


def _legend() -> Iterator[str]:
    for index, (name, colour) in enumerate(COLOURS.items()):
        yield _text(LEFT + 40 * index, 52, name, f'fill="{colour}" font-weight="bold"')
    words = "Solid: so many calls in flight. Dashed: fixed rates. Hollow: failures, or the client's limit."
    yield _text(LEFT + 90, 52, words, f'fill="{GREY}"')


def _curves(axes: _Axes, series: Sequence[Point], style: str) -> Iterator[str]:
    for name, colour in COLOURS.items():
        places = [(axes.x(point.run.rate), axes.y(point.run.latency_ms[name])) for point in series]
        line = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
        yield f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2" {style}/>'
        for point, (x, y) in zip(series, places, strict=True):
            fill = "white" if point.run.failures or point.client_bound else colour
            yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{fill}" stroke="{colour}"/>'
            if name == "p50" and point.level.kind == "concurrency":
                yield _text(x + 8, y + 14, f"{point.level.value:g}")


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'
