"""The README's chart. It is written as SVG text, so that it changes only when a result does."""

import math
import statistics
from html import escape

from foveal.bench import FAMILIES, report
from foveal.bench.result import Result, Row
from generators.results import best_peers, contested, rows_by_line

_WIDTH, _LEFT, _RIGHT, _TOP, _STEP = 880, 345, 690, 56, 14  # pixels
_TICKS = 0.25, 0.35, 0.5, 0.7, 1, 1.4, 2, 2.8, 4
_TIE = 1.03
_WIN, _EVEN, _LOSS, _RULE = "#1f6fb5", "#777777", "#d9531e", "#dddddd"


def _colour(ratio: float) -> str:
    return _WIN if ratio > _TIE else _LOSS if ratio < 1 / _TIE else _EVEN


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{escape(text.replace("`", ""))}</text>'


class _Axis:
    """Logarithmic, and wide enough for every ratio."""

    def __init__(self, ratios: list[float]) -> None:
        self._low, self._high = min(*ratios, 1) / 1.05, max(*ratios, 1) * 1.05

    def x(self, ratio: float) -> float:
        share = math.log(ratio / self._low) / math.log(self._high / self._low)
        return round(_LEFT + share * (_RIGHT - _LEFT), 1)

    def grid(self, bottom: int) -> list[str]:
        found = []
        for tick in _TICKS:
            if self._low <= tick <= self._high:
                x, colour = self.x(tick), "#333333" if tick == 1 else _RULE
                found.append(f'<path d="M{x} {_TOP}V{bottom}" stroke="{colour}"/>')
                for y in _TOP - 4, bottom + 12:
                    found.append(_text(x, y, f"{tick}x", ' text-anchor="middle"'))
        return found


def _line(axis: _Axis, y: int, name: str, rows: list[Row]) -> list[str]:
    ratios = list(map(report.best_ratio, rows))
    mean = statistics.geometric_mean(ratios)
    return [
        f'<path d="M{_LEFT} {y - 4}H{_RIGHT}" stroke="{_RULE}" stroke-dasharray="1 2"/>',
        _text(_LEFT - 8, y, name, ' text-anchor="end"'),
        *(
            f'<circle cx="{axis.x(x)}" cy="{y - 4}" r="3.5" fill="{_colour(x)}" opacity="0.7"/>'
            for x in ratios
        ),
        _text(_RIGHT + 10, y, f"{mean:.2f}x", f' font-weight="bold" fill="{_colour(mean)}"'),
        _text(_RIGHT + 50, y, best_peers(rows)),
    ]


def svg(results: list[Result]) -> str:
    """A dot for each published case that has a peer, at its ratio to the best."""
    ratios = [report.best_ratio(row) for x in results for row in contested(x, x["rows"])]
    axis, y, shapes = _Axis(ratios), _TOP - _STEP // 2, []
    for found in results:
        y += _STEP * 3 // 2
        title = f"{FAMILIES[found['benchmark']].title}, on an {found['device']}"
        shapes.append(_text(10, y, title, ' font-weight="bold" font-size="12"'))
        for name, rows in rows_by_line(found).items():
            if some := contested(found, rows):
                y += _STEP
                shapes += _line(axis, y, name, some)
    height = y + 30
    title = "Foveal's speed against the best peer that was timed on each shape"
    key = "A dot is a shape: blue is faster, orange slower, and grey within 3%."
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}"'
            f' viewBox="0 0 {_WIDTH} {height}" font-family="Helvetica, Arial, sans-serif"'
            ' font-size="11" fill="#222222">',
            f'<rect width="{_WIDTH}" height="{height}" fill="white"/>',
            _text(10, 20, title, ' font-weight="bold" font-size="15"'),
            _text(10, 36, key),
            _text(_RIGHT + 10, _TOP - 4, "geomean, and best peers"),
            *axis.grid(y + 6),
            *shapes,
            "</svg>\n",
        ]
    )
