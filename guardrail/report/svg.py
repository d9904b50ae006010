"""Plots as inline SVG. Labels are escaped, and no meaning rests on colour alone."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from markupsafe import Markup

from guardrail.util.text import shorten

Tone = Literal["good", "bad", "plain"]
Format = Callable[[float], str]

WIDTH, ROW, LETTER = 860, 26, 7.2
_DASHES = ("", "7 4", "2 4", "10 4 2 4")


class Row(NamedTuple):
    """A labelled value, with its interval if it has one."""

    label: str
    value: float
    low: float | None = None
    high: float | None = None
    tone: Tone = "plain"


class Point(NamedTuple):
    """A policy's cost and success. `tip` is shown when the pointer is on it."""

    label: str
    x: float
    y: float
    tip: str


def percent(share: float | None) -> str:
    return "–" if share is None else f"{share:.1%}".replace(".0%", "%")


def points(difference: float | None) -> str:
    """A difference of two shares, in percentage points."""
    return "–" if difference is None else f"{round(difference * 100, 1) + 0.0:+.1f}"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def interval_plot(
    rows: Sequence[Row], title: str, show: Format = points, reference: float | None = 0.0
) -> Markup:
    """A mark and a whisker for each row, beside a line at `reference`. Good marks point up, bad down."""
    values = [v for row in rows for v in (row.value, row.low, row.high, reference) if v is not None]
    x, bottom = _Scale.over(values, _margin(rows), WIDTH - 190), ROW * len(rows) + 6
    parts = [_x_axis(x, bottom, show, title)]
    if reference is not None:
        parts.append(_tag("line", "zero", x1=x(reference), x2=x(reference), y1=0, y2=bottom))
    for y, row in _lines(rows):
        figure = show(row.value)
        if row.low is not None and row.high is not None:
            parts.append(_tag("line", f"whisker {row.tone}", x1=x(row.low), x2=x(row.high), y1=y, y2=y))
            figure += f" ({show(row.low)} to {show(row.high)})"
        parts += [_mark(x(row.value), y, row.tone), _label(row, x, y), _text(figure, x.end + 14, y)]
    return _figure(parts, bottom + 46, title)


def bar_plot(rows: Sequence[Row], title: str, show: Format = percent) -> Markup:
    """A bar from zero for each row."""
    x = _Scale.over([0, *(row.value for row in rows)], _margin(rows), WIDTH - 190)
    bottom = ROW * len(rows) + 6
    parts = [_x_axis(x, bottom, show, title)]
    for y, row in _lines(rows):
        left, right = sorted((x(0), x(row.value)))
        parts.append(_tag("rect", f"mark {row.tone}", x=left, y=y - 8, width=right - left, height=16))
        parts += [_label(row, x, y), _text(show(row.value), right + 8, y)]
    return _figure(parts, bottom + 46, title)


def line_plot(series: Mapping[str, Mapping[int, float]], title: str, show: Format = percent) -> Markup:
    """Named curves over whole numbers, such as k or the step. `title` says what runs along the bottom."""
    bottom = max(190, 20 * len(series))
    x = _Scale.over([k for curve in series.values() for k in curve], 70, WIDTH - 230, least=1)
    y = _Scale.over([0, *(value for curve in series.values() for value in curve.values())], bottom, 12)
    parts = [_x_axis(x, bottom, number, title)]
    for tick in y.ticks:
        parts.append(_tag("line", "grid", x1=x.start, x2=x.end, y1=y(tick), y2=y(tick)))
        parts.append(_text(show(tick), x.start - 8, y(tick), "end muted"))
    for i, (name, curve) in enumerate(series.items()):
        style, dashes, key = f"curve series-{i % 6}", _DASHES[i % len(_DASHES)], 16 + 20 * i
        corners = [(x(k), y(value)) for k, value in sorted(curve.items())]
        path = " ".join(f"{left:.1f},{top:.1f}" for left, top in corners)
        parts.append(_tag("polyline", style, points=path, stroke_dasharray=dashes))
        parts += [_tag("circle", style, cx=left, cy=top, r=2) for left, top in corners if len(corners) < 40]
        parts.append(
            _tag("line", style, x1=x.end + 16, x2=x.end + 46, y1=key, y2=key, stroke_dasharray=dashes)
        )
        parts.append(_text(shorten(name, 25), x.end + 52, key))
    return _figure(parts, bottom + 46, f"{', '.join(series)} by {title}")


def frontier_plot(
    *,
    chosen: Point,
    ranges: tuple[tuple[float, float], tuple[float, float]],
    frontier: Sequence[Point],
    models: Sequence[Point],
    baselines: Sequence[Point],
    title: str,
    show: Format,
) -> Markup:
    """Success against cost, on a logarithmic scale. `ranges` are the intervals of `chosen` on both axes."""
    bottom, everything = 400, [chosen, *baselines, *models, *frontier]
    costs = [cost for cost in (*ranges[0], *(point.x for point in everything)) if cost > 0] or [1]
    x = _LogScale.around(costs, 70, WIDTH - 60)
    y = _Scale.over([*ranges[1], *(point.y for point in everything)], bottom, 40)
    parts = [_x_axis(x, bottom, show, title), _text("solved", x.start - 8, 12, "end muted")]
    for tick in y.ticks:
        parts.append(_tag("line", "grid", x1=x.start, x2=x.end, y1=y(tick), y2=y(tick)))
        parts.append(_text(percent(tick), x.start - 8, y(tick), "end muted"))
    key = "▲ recommended, with its intervals    ━ the best at each budget    ● one model    ■ other baselines"
    parts.append(_text(key.replace("    ", "\u2003\u2003"), x.start + 16, 12, "muted"))
    parts.append(
        _tag("polyline", "curve good", points=" ".join(f"{x(p.x):.1f},{y(p.y):.1f}" for p in frontier))
    )

    def mark(name: str, style: str, point: Point, **place: float | str) -> Markup:
        return _tag(
            name, style, _tag("title", "", f"{point.tip}: {percent(point.y)} at {show(point.x)}"), **place
        )

    parts += [mark("circle", "mark good", p, cx=x(p.x), cy=y(p.y), r=3) for p in frontier]
    parts += [mark("circle", "mark plain", p, cx=x(p.x), cy=y(p.y), r=4) for p in models]
    parts += [
        mark("rect", "mark series-2", p, x=x(p.x) - 4, y=y(p.y) - 4, width=8, height=8) for p in baselines
    ]
    left, top = x(chosen.x), y(chosen.y)
    parts.append(_tag("line", "whisker bad", x1=x(ranges[0][0]), x2=x(ranges[0][1]), y1=top, y2=top))
    parts.append(_tag("line", "whisker bad", x1=left, x2=left, y1=y(ranges[1][0]), y2=y(ranges[1][1])))
    parts.append(mark("path", "mark bad", chosen, d=f"M{left:.1f} {top - 9:.1f}l9 15h-18z"))
    labelled = [(chosen.label, left, y(ranges[1][1]))]
    labelled += [(shorten(p.label, 28), x(p.x), y(p.y)) for p in (*baselines, *models)]
    return _figure([*parts, *_labels_that_fit(labelled)], bottom + 46, f"success against {title}")


def _labels_that_fit(points: Sequence[tuple[str, float, float]]) -> Iterable[Markup]:
    """Each label beside its point, unless it would cover another point or an earlier label."""
    taken = [(x - 4, x + 4, y) for _, x, y in points]
    for label, x, y in points:
        width = LETTER * len(label)
        for left, top in [(left, y + down) for down in (0, -13, 13) for left in (x + 11, x - 11 - width)]:
            covers = any(
                left < end and start < left + width and abs(top - at) < 13 for start, end, at in taken
            )
            if not covers and 70 < left < WIDTH - width:
                taken.append((left, left + width, top))
                yield _text(label, left, top) if left > x else _text(label, left + width, top, "end")
                break


@dataclass(frozen=True)
class _Scale:
    ticks: list[float]
    start: float
    end: float

    @classmethod
    def over(cls, values: Sequence[float], start: float, end: float, least: float = 0) -> "_Scale":
        """About five round ticks, at least `least` apart, that take in all the values."""
        low, high = min(values, default=0), max(values, default=1)
        rough = max((high - low or abs(high) or 1) / 6, least)
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        return cls([i * step for i in range(first, max(last, first + 1) + 1)], start, end)

    def __call__(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return self.start + share * (self.end - self.start)


class _LogScale(_Scale):
    @classmethod
    def around(cls, values: Sequence[float], start: float, end: float) -> "_LogScale":
        """Round ticks that take in all the `values`, which are above zero."""
        low, high = min(values) * 0.99, max(values) * 1.01
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        ticks = [
            factor * 10.0**power for power in powers for factor in ((1, 2, 5) if len(powers) < 6 else (1,))
        ]
        first, last = max(tick for tick in ticks if tick <= low), min(tick for tick in ticks if tick >= high)
        return cls([tick for tick in ticks if first <= tick <= last], start, end)

    def __call__(self, value: float) -> float:
        share = math.log(max(value / self.ticks[0], 1)) / math.log(self.ticks[-1] / self.ticks[0])
        return self.start + share * (self.end - self.start)


def _lines(rows: Sequence[Row]) -> Iterable[tuple[float, Row]]:
    return ((ROW * (i + 0.6), row) for i, row in enumerate(rows))


def _margin(rows: Sequence[Row]) -> float:
    return 24 + LETTER * min(max((len(row.label) for row in rows), default=0), 40)


def _label(row: Row, x: _Scale, y: float) -> Markup:
    return _text(shorten(row.label, 40), x.start - 14, y, "end")


def _mark(x: float, y: float, tone: Tone) -> Markup:
    if tone == "plain":
        return _tag("circle", "mark plain", cx=x, cy=y, r=4)
    tip = -7 if tone == "good" else 7
    return _tag("path", f"mark {tone}", d=f"M{x:.1f} {y + tip:.1f}l7 {-1.7 * tip:.1f}h-14z")


def _x_axis(x: _Scale, bottom: float, show: Format, title: str) -> Markup:
    parts = [_text(title, (x.start + x.end) / 2, bottom + 34, "middle muted")]
    for tick in x.ticks:
        parts.append(_tag("line", "grid", x1=x(tick), x2=x(tick), y1=0, y2=bottom))
        parts.append(_text(show(tick), x(tick), bottom + 13, "middle muted"))
    return Markup().join(parts)


def _text(words: str, x: float, y: float, style: str = "") -> Markup:
    return _tag("text", style, words, x=x, y=y)


def _figure(parts: Iterable[Markup], height: float, title: str) -> Markup:
    box = f"0 0 {WIDTH} {height}"
    return _tag("svg", "plot", Markup().join(parts), viewBox=box, role="group", aria_label=title)


def _tag(name: str, style: str, content: str = "", **attributes: float | str) -> Markup:
    written = Markup().join(
        Markup(' {}="{}"').format(key.replace("_", "-"), value if isinstance(value, str) else round(value, 1))
        for key, value in attributes.items()
    )
    return Markup('<{0} class="{1}"{2}>{3}</{0}>').format(name, style, written, content)
