"""Draws results as an SVG: a row of bar panels for each case."""

from collections.abc import Iterator, Sequence
from html import escape

from benchmarks.cases import Sample
from benchmarks.rounds import Result
from tensorgate.cli.measuring import sweep

PANELS = 4
LABEL_WIDTH = 140
PANEL_WIDTH = 190
BAR_WIDTH = 130
LINE = 20
MARGIN = 16
OURS, THEIRS = "#0b6bcb", "#a9b2bd"


def figure(value: float | str) -> str:
    return value if isinstance(value, str) else sweep.figure(value)


def chart(results: Sequence[Result]) -> str:
    shapes: list[str] = []
    top = MARGIN
    for result in results:
        if medians := result.medians:
            shapes += [
                _text(MARGIN, top, result.case.title, 'font-weight="bold"'),
                *_case(medians, top + LINE),
            ]
            top += (len(medians) + 3) * LINE
    size = f'width="{MARGIN + LABEL_WIDTH + PANELS * PANEL_WIDTH}" height="{top}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def _case(medians: dict[str, Sample], top: int) -> Iterator[str]:
    rows = {name: top + LINE * number for number, name in enumerate(medians, 1)}
    panels: dict[str, dict[str, float]] = {}
    for name, sample in medians.items():
        yield _text(MARGIN, rows[name], name)
        for metric, value in sample.items():
            if not isinstance(value, str):
                panels.setdefault(metric, {})[name] = value
    for column, (metric, values) in enumerate(list(panels.items())[:PANELS]):
        left = MARGIN + LABEL_WIDTH + column * PANEL_WIDTH
        yield _text(left, top, metric, 'fill="#59636e"')
        for name, value in values.items():
            width = BAR_WIDTH * value / (max(values.values()) or 1)
            colour = OURS if name.startswith("tensorgate") else THEIRS
            yield f'<rect x="{left}" y="{rows[name] + 2}" width="{width:.1f}" height="14" fill="{colour}"/>'
            yield _text(left + width + 5, rows[name], figure(value))


def _text(left: float, top: int, words: str, style: str = "") -> str:
    return f'<text x="{left:.1f}" y="{top + 14}" {style}>{escape(words)}</text>'
