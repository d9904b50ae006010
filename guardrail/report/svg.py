"""Plots for a page. Labels are escaped, and no meaning rests on colour alone.

Places are percentages of the plot's size, so a plot fits any width and its text is never shrunk.
Names are HTML, which the browser wraps and never cuts.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from markupsafe import Markup

from guardrail.report import Interval, Tone, number, percent, points, with_interval

Format = Callable[[float], str]

# In pixels, to tell which labels fit.
_WIDTHS = {"on-desktop": 690, "on-phone": 270}
_FRONTIER_HEIGHT = 320
_LETTER = 8
_LINE = 13
_CLEAR = 18  # between a label and any point but its own

_DASHES = ("", "7 4", "2 4", "10 4 2 4")
_UP = "M0 -7l7 12h-14z"
_DOWN = "M0 7l7 -12h-14z"
_DOT = "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0 -8 0"
_SQUARE = "M-4 -4h8v8h-8z"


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


def interval_plot(rows: Sequence[Row], title: str, show: Format = points) -> Markup:
    """A mark and a whisker for each row, beside a line at zero. Good marks point up, bad down."""
    x = _Scale.over([v for row in rows for v in (row.value, row.low, row.high, 0.0) if v is not None])
    drawn = []
    for row in rows:
        marks = [_upright("zero", x(0))]
        figure = show(row.value)
        if row.low is not None and row.high is not None:
            marks.append(_tag("line", f"whisker {row.tone}", x1=x(row.low), x2=x(row.high), y1=50, y2=50))
            figure = with_interval(Interval(row.value, row.low, row.high), show)
        shape = {"good": _UP, "bad": _DOWN, "plain": _DOT}[row.tone]
        drawn.append(_row(row.label, [_grid(x), *marks, _mark(shape, row.tone, x(row.value), 50)], figure))
    return _figure([*drawn, _row("", [_x_labels(x, 50, show)], "")], title)


def bar_plot(rows: Sequence[Row], title: str, show: Format = percent) -> Markup:
    """A bar from zero for each row."""
    x = _Scale.over([0, *(row.value for row in rows)])
    drawn = []
    for row in rows:
        left, right = sorted((x(0), x(row.value)))
        bar = _tag("rect", f"mark {row.tone}", x=left, y=20, width=right - left, height=60)
        drawn.append(_row(row.label, [_grid(x), bar], show(row.value)))
    return _figure([*drawn, _row("", [_x_labels(x, 50, show)], "")], title)


def line_plot(series: Mapping[str, Mapping[int, float]], title: str) -> Markup:
    """Named curves of shares over whole numbers, such as k or the step. `title` names that axis."""
    x = _Scale.over([k for curve in series.values() for k in curve], least=1)
    y = _Scale.over([0, *(value for curve in series.values() for value in curve.values())])
    marks = []
    keys = []
    for index, (name, curve) in enumerate(series.items()):
        style = f"curve series-{index % 6}"
        dashes = _DASHES[index % len(_DASHES)]
        corners = [(x(k), 100 - y(value)) for k, value in sorted(curve.items())]
        marks.append(_curve(corners, style, dashes))
        if len(corners) < 40:
            marks += [_tag("circle", style, cx=across, cy=down, r="2") for across, down in corners]
        keys.append(_tag("span", "", _tag("svg", "", _curve([(0, 50), (100, 50)], style, dashes)), name))
    return _figure([_tag("p", "key", *keys), _chart(x, y, number, 180, marks)], title)


def frontier_plot(
    *,
    chosen: Point,
    cost: Interval,
    success: Interval,
    frontier: Sequence[Point],
    models: Sequence[Point],
    baselines: Sequence[Point],
    budget: float | None,
    title: str,
    show: Format,
) -> Markup:
    """Success against cost, on a logarithmic scale. `cost` and `success` are those of `chosen`."""
    everything = [chosen, *baselines, *models, *frontier]
    x = _LogScale.around([v for v in (cost.low, cost.high, *(p.x for p in everything)) if v > 0] or [1])
    rates = _Scale.over([success.low, success.high, *(point.y for point in everything)])

    def y(rate: float) -> float:
        return 100 - rates(rate)

    marks = [_curve([(x(p.x), y(p.y)) for p in frontier], "curve good")]
    if budget and x.ticks[0] <= budget <= x.ticks[-1]:
        marks.append(_upright("zero dashed", x(budget)))
        marks.append(_tag("text", "middle muted", "budget", x=x(budget), y=0, dy="-10"))
    marks += [_mark(_DOT, "good", x(p.x), y(p.y), p.tip) for p in frontier]
    marks += [_mark(_DOT, "plain", x(p.x), y(p.y), p.tip) for p in models]
    marks += [_mark(_SQUARE, "series-2", x(p.x), y(p.y), p.tip) for p in baselines]
    left = x(chosen.x)
    top = y(chosen.y)
    marks.append(_tag("line", "whisker bad", x1=x(cost.low), x2=x(cost.high), y1=top, y2=top))
    marks.append(_tag("line", "whisker bad", x1=left, x2=left, y1=y(success.low), y2=y(success.high)))
    marks.append(_mark(_UP, "bad", left, top, chosen.tip))

    labels = [(chosen.label, left, y(success.high))]
    labels += [(p.label, x(p.x), y(p.y)) for p in (*baselines, *models)]
    labels += [("", x(p.x), y(p.y)) for p in frontier]
    marks += [_tag("g", screen, *_labels_that_fit(labels, width)) for screen, width in _WIDTHS.items()]
    keys = (
        "▲ recommended, with its intervals",
        "━ the best at each budget",
        "● one model",
        "■ other baselines",
    )
    key = _tag("p", "key muted", *(_tag("span", "", words) for words in keys))
    return _figure([key, _chart(x, rates, show, _FRONTIER_HEIGHT, marks)], f"share solved, by {title}")


def _labels_that_fit(labels: Sequence[tuple[str, float, float]], room: int) -> Iterator[Markup]:
    """Each label beside its point, unless it would cover an earlier label, or seem to name another point."""
    pixels = [(across * room / 100, down * _FRONTIER_HEIGHT / 100) for _, across, down in labels]
    taken: list[tuple[float, float, float]] = []
    for (label, across, down), (x, y) in zip(labels, pixels, strict=True):
        if not label:
            continue
        others = [(at[0] - _CLEAR, at[0] + _CLEAR, at[1]) for at in pixels if math.dist(at, (x, y)) > 2]
        width = _LETTER * len(label)
        sides = [(x + 11, "11", ""), (x - 11 - width, "-11", "end")]
        for dy, (left, dx, style) in [(dy, side) for dy in (0, -_LINE, _LINE) for side in sides]:
            covers = any(
                left < end and start < left + width and abs(y + dy - at) < _LINE
                for start, end, at in taken + others
            )
            if not covers and 0 < left < room - width:
                taken.append((left, left + width, y + dy))
                yield _tag("text", style, label, x=across, y=down, dx=dx, dy=str(dy))
                if dy:  # off its point's level, it needs a line to that point
                    yield _tag("svg", "", _tag("path", "leader", d=f"M0 0L{dx} {dy}"), x=across, y=down)
                break


@dataclass(frozen=True)
class _Scale:
    """Turns a value into a percentage of the way from the first tick to the last."""

    ticks: list[float]

    @classmethod
    def over(cls, values: Sequence[float], least: float = 0) -> "_Scale":
        """About five round ticks, at least `least` apart, that take in all the values."""
        low = min(values, default=0)
        high = max(values, default=1)
        rough = max((high - low or abs(high) or 1) / 6, least)
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        first = math.floor(low / step + 1e-9)
        last = math.ceil(high / step - 1e-9)
        return cls([i * step for i in range(first, max(last, first + 1) + 1)])

    def __call__(self, value: float) -> float:
        return 100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


class _LogScale(_Scale):
    @classmethod
    def around(cls, values: Sequence[float]) -> "_LogScale":
        """Round ticks that take in all the `values`, which are above zero."""
        low = min(values) * 0.99
        high = max(values) * 1.01
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        factors = (1, 2, 5) if len(powers) < 6 else (1,)
        ticks = [factor * 10.0**power for power in powers for factor in factors]
        first = max(tick for tick in ticks if tick <= low)
        last = min(tick for tick in ticks if tick >= high)
        return cls([tick for tick in ticks if first <= tick <= last])

    def __call__(self, value: float) -> float:
        return 100 * math.log(max(value / self.ticks[0], 1)) / math.log(self.ticks[-1] / self.ticks[0])


def _row(label: str, marks: Iterable[Markup], figure: str) -> Markup:
    return _tag(
        "div", "row", _tag("span", "", label), _tag("svg", "", *marks), _tag("span", "figure", figure)
    )


def _chart(x: _Scale, y: _Scale, show: Format, height: int, marks: Iterable[Markup]) -> Markup:
    axes = [_grid(x), _tag("g", "under", _x_labels(x, 100, show))]
    for tick in y.ticks:
        down = 100 - y(tick)
        axes.append(_tag("line", "grid", x1=0, x2=100, y1=down, y2=down))
        axes.append(_tag("text", "end muted", percent(tick), x="-8", y=down))
    return _tag("svg", "chart", *axes, *marks, height=str(height))


def _grid(x: _Scale) -> Markup:
    return Markup().join(_upright("grid", x(tick)) for tick in x.ticks)


def _x_labels(x: _Scale, down: float, show: Format) -> Markup:
    """A label that would touch the one before it is left out."""
    labels = []
    for screen, width in _WIDTHS.items():
        free = -math.inf
        for tick in x.ticks:
            middle = x(tick) * width / 100
            half = _LETTER * len(show(tick)) / 2 + 2
            if middle - half >= free:
                labels.append(_tag("text", f"middle muted {screen}", show(tick), x=x(tick), y=down))
                free = middle + half
    return Markup().join(labels)


def _upright(style: str, across: float) -> Markup:
    return _tag("line", style, x1=across, x2=across, y1=0, y2=100)


def _curve(corners: Iterable[tuple[float, float]], style: str, dashes: str = "") -> Markup:
    # A polyline takes no percentages, so it gets a box of 100 by 100 that is stretched to the plot.
    path = " ".join(f"{across:.1f},{down:.1f}" for across, down in corners)
    line = _tag("polyline", style, points=path, stroke_dasharray=dashes)
    return _tag("svg", "", line, viewBox="0 0 100 100", preserveAspectRatio="none")


def _mark(shape: str, style: str, across: float, down: float, tip: str = "") -> Markup:
    return _tag("svg", "", _tag("path", f"mark {style}", _tag("title", "", tip), d=shape), x=across, y=down)


def _figure(parts: Iterable[Markup], title: str) -> Markup:
    return _tag("figure", "plot", *parts, _tag("figcaption", "muted", title))


def _tag(name: str, style: str, *content: str, **attributes: float | str) -> Markup:
    """An attribute that is a number is a percentage."""
    written = Markup()
    for key, value in attributes.items():
        if not isinstance(value, str):
            value = f"{value:.1f}%"
        written += Markup(' {}="{}"').format(key.replace("_", "-"), value)
    return Markup('<{0} class="{1}"{2}>{3}</{0}>').format(name, style, written, Markup().join(content))
