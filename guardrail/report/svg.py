"""Plots as inline SVG. Labels are escaped, and no meaning rests on colour alone.

Each plot is drawn twice, and the page shows the one that suits its width, so that text is never shrunk.
Names are wrapped and never cut, so that they stay distinct.
"""

import math
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from markupsafe import Markup

from guardrail.report import Interval, Tone, number, percent, points, with_interval

Format = Callable[[float], str]

# In pixels.
WIDE = 860
NARROW = 350
LETTER = 7.2
LINE = 16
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


def interval_plot(rows: Sequence[Row], title: str, show: Format = points) -> Markup:
    """A mark and a whisker for each row, beside a line at zero. Good marks point up, bad down."""
    values = [v for row in rows for v in (row.value, row.low, row.high, 0.0) if v is not None]

    def draw(width: int) -> Markup:
        figures = [_with_interval(row, show) for row in rows]
        x, heights, parts = _row_frame(rows, figures, values, width, show)
        half = 13 if width == WIDE else 10  # the narrow form breaks the line, for the text between the rows
        parts += [_tag("line", "zero", x1=x(0), x2=x(0), y1=y - half, y2=y + half) for y in heights]
        for y, row in zip(heights, rows, strict=True):
            if row.low is not None and row.high is not None:
                parts.append(_tag("line", f"whisker {row.tone}", x1=x(row.low), x2=x(row.high), y1=y, y2=y))
            parts.append(_mark(x(row.value), y, row.tone))
        return _figure(parts, width, heights[-1] + 16, title)

    return draw(WIDE) + draw(NARROW)


def bar_plot(rows: Sequence[Row], title: str, show: Format = percent) -> Markup:
    """A bar from zero for each row."""

    def draw(width: int) -> Markup:
        values = [row.value for row in rows]
        x, heights, parts = _row_frame(rows, list(map(show, values)), [0, *values], width, show)
        for y, row in zip(heights, rows, strict=True):
            left, right = sorted((x(0), x(row.value)))
            parts.append(_tag("rect", f"mark {row.tone}", x=left, y=y - 8, width=right - left, height=16))
        return _figure(parts, width, heights[-1] + 16, title)

    return draw(WIDE) + draw(NARROW)


def line_plot(series: Mapping[str, Mapping[int, float]], title: str) -> Markup:
    """Named curves of shares over whole numbers, such as k or the step. `title` names that axis."""

    def draw(width: int) -> Markup:
        # The key is beside the wide plot, and above the narrow one.
        key_left = width - 214 if width == WIDE else 0
        names = [_wrapped(name, width - key_left - 36) for name in series]
        keys = list(accumulate((LINE * len(lines) + 4 for lines in names), initial=12))
        if width == WIDE:
            top = 12
            right = key_left - 16
        else:
            top = keys[-1] + 8
            right = width - 12
        bottom = max(top + 178, keys[-1])
        x = _Scale.over([k for curve in series.values() for k in curve], 50, right, least=1)
        y = _Scale.over([0, *(value for curve in series.values() for value in curve.values())], bottom, top)
        parts = [_x_axis(x, top, bottom, number), _y_axis(y, x)]
        for i, curve in enumerate(series.values()):
            style = f"curve series-{i % 6}"
            dashes = _DASHES[i % len(_DASHES)]
            key = keys[i]
            corners = [(x(k), y(value)) for k, value in sorted(curve.items())]
            path = " ".join(f"{across:.1f},{down:.1f}" for across, down in corners)
            parts.append(_tag("polyline", style, points=path, stroke_dasharray=dashes))
            if len(corners) < 40:
                parts += [_tag("circle", style, cx=across, cy=down, r=2) for across, down in corners]
            parts.append(
                _tag("line", style, x1=key_left, x2=key_left + 30, y1=key, y2=key, stroke_dasharray=dashes)
            )
            parts.append(_lines(names[i], key_left + 36, key))
        return _figure(parts, width, bottom, title, f"{', '.join(series)} by {title}")

    return draw(WIDE) + draw(NARROW)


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
    costs = [x for x in (cost.low, cost.high, *(point.x for point in everything)) if x > 0] or [1]
    keys = [
        "▲ recommended, with its intervals",
        "━ the best at each budget",
        "● one model",
        "■ other baselines",
    ]

    def draw(width: int) -> Markup:
        if width == WIDE:
            lines = ["\u2003\u2003".join(keys)]
            height = 360
        else:
            lines = keys
            height = 260
        ceiling = 18 * len(lines) + 36
        bottom = ceiling + height
        x = _LogScale.around(costs, 50, width - 24)
        y = _Scale.over([success.low, success.high, *(point.y for point in everything)], bottom, ceiling)
        parts = [_x_axis(x, ceiling, bottom, show), _y_axis(y, x)]
        parts.append(_text("solved", 0, ceiling - 18, "muted"))
        parts += [_text(line, x.start, 9 + 18 * i, "muted") for i, line in enumerate(lines)]
        if budget and x.ticks[0] <= budget <= x.ticks[-1]:
            at = x(budget)
            parts.append(_tag("line", "zero", x1=at, x2=at, y1=ceiling, y2=bottom, stroke_dasharray="4 4"))
            parts.append(_text("budget", at, ceiling - 10, "middle muted"))
        curve = " ".join(f"{x(p.x):.1f},{y(p.y):.1f}" for p in frontier)
        parts.append(_tag("polyline", "curve good", points=curve))

        def mark(name: str, style: str, point: Point, **place: float | str) -> Markup:
            return _tag(name, style, _tag("title", "", point.tip), **place)

        parts += [mark("circle", "mark good", p, cx=x(p.x), cy=y(p.y), r=3) for p in frontier]
        parts += [mark("circle", "mark plain", p, cx=x(p.x), cy=y(p.y), r=4) for p in models]
        parts += [
            mark("rect", "mark series-2", p, x=x(p.x) - 4, y=y(p.y) - 4, width=8, height=8) for p in baselines
        ]
        left = x(chosen.x)
        top = y(chosen.y)
        parts.append(_tag("line", "whisker bad", x1=x(cost.low), x2=x(cost.high), y1=top, y2=top))
        parts.append(_tag("line", "whisker bad", x1=left, x2=left, y1=y(success.low), y2=y(success.high)))
        parts.append(mark("path", "mark bad", chosen, d=f"M{left:.1f} {top - 9:.1f}l9 15h-18z"))
        labelled = [(chosen.label, left, y(success.high))]
        labelled += [(p.label, x(p.x), y(p.y)) for p in (*baselines, *models)]
        parts += _labels_that_fit(labelled, width)
        return _figure(parts, width, bottom, title, f"success against {title}")

    return draw(WIDE) + draw(NARROW)


def _labels_that_fit(points: Sequence[tuple[str, float, float]], room: int) -> Iterable[Markup]:
    """Each label beside its point, unless it would cover another point or an earlier label."""
    taken = [(x - 4, x + 4, y) for _, x, y in points]
    for label, x, y in points:
        width = LETTER * len(label)
        for left, top in [(left, y + down) for down in (0, -13, 13) for left in (x + 11, x - 11 - width)]:
            covers = any(
                left < end and start < left + width and abs(top - at) < 13 for start, end, at in taken
            )
            if not covers and 50 < left < room - width:
                taken.append((left, left + width, top))
                if left > x:
                    yield _text(label, left, top)
                else:
                    yield _text(label, left + width, top, "end")
                break


@dataclass(frozen=True)
class _Scale:
    ticks: list[float]
    start: float
    end: float

    @classmethod
    def over(cls, values: Sequence[float], start: float, end: float, least: float = 0) -> "_Scale":
        """About five round ticks, at least `least` apart, that take in all the values."""
        low = min(values, default=0)
        high = max(values, default=1)
        rough = max((high - low or abs(high) or 1) / 6, least)
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        first = math.floor(low / step + 1e-9)
        last = math.ceil(high / step - 1e-9)
        return cls([i * step for i in range(first, max(last, first + 1) + 1)], start, end)

    def __call__(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return self.start + share * (self.end - self.start)


class _LogScale(_Scale):
    @classmethod
    def around(cls, values: Sequence[float], start: float, end: float) -> "_LogScale":
        """Round ticks that take in all the `values`, which are above zero."""
        low = min(values) * 0.99
        high = max(values) * 1.01
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        factors = (1, 2, 5) if len(powers) < 6 else (1,)
        ticks = [factor * 10.0**power for power in powers for factor in factors]
        first = max(tick for tick in ticks if tick <= low)
        last = min(tick for tick in ticks if tick >= high)
        return cls([tick for tick in ticks if first <= tick <= last], start, end)

    def __call__(self, value: float) -> float:
        share = math.log(max(value / self.ticks[0], 1)) / math.log(self.ticks[-1] / self.ticks[0])
        return self.start + share * (self.end - self.start)


def _row_frame(
    rows: Sequence[Row], figures: Sequence[str], values: Sequence[float], width: int, show: Format
) -> tuple[_Scale, list[float], list[Markup]]:
    """The scale, each row's height, and the axis and texts. In a narrow plot, text is above its row."""
    heights: list[float] = []
    texts = []
    top = 0.0
    if width == WIDE:
        margin = 24 + LETTER * min(max(len(row.label) for row in rows), 40)
        x = _Scale.over(values, margin, width - 190)
    else:
        x = _Scale.over(values, 20, width - 20)
    for row, figure in zip(rows, figures, strict=True):
        if width == WIDE:
            label = _wrapped(row.label, 40 * LETTER + 1)
            heights.append(top + 8 + LINE * len(label) / 2)
            texts += [_lines(label, x.start - 14, top + LINE, "end"), _text(figure, x.end + 14, heights[-1])]
            top += 10 + LINE * len(label)
        else:
            label = _wrapped(row.label, width - LETTER * (len(figure) + 1))
            heights.append(top + LINE * (len(label) + 1))
            texts += [_lines(label, 0, top + 12), _text(figure, width, top + 12, "end muted")]
            top = heights[-1] + LINE
    return x, heights, [_x_axis(x, 0, heights[-1] + 16, show), *texts]


def _wrapped(text: str, room: float) -> list[str]:
    return textwrap.wrap(text, max(int(room / LETTER), 8)) or [""]


def _lines(lines: Sequence[str], x: float, y: float, style: str = "") -> Markup:
    return Markup().join(_text(line, x, y + LINE * index, style) for index, line in enumerate(lines))


def _with_interval(row: Row, show: Format) -> str:
    if row.low is None or row.high is None:
        return show(row.value)
    return with_interval(Interval(row.value, row.low, row.high), show)


def _mark(x: float, y: float, tone: Tone) -> Markup:
    if tone == "plain":
        return _tag("circle", "mark plain", cx=x, cy=y, r=4)
    tip = -7 if tone == "good" else 7
    return _tag("path", f"mark {tone}", d=f"M{x:.1f} {y + tip:.1f}l7 {-1.7 * tip:.1f}h-14z")


def _x_axis(x: _Scale, top: float, bottom: float, show: Format) -> Markup:
    parts = []
    free = -math.inf
    for tick in x.ticks:
        parts.append(_tag("line", "grid", x1=x(tick), x2=x(tick), y1=top, y2=bottom))
        half = LETTER * len(show(tick)) / 2 + 2
        if x(tick) - half >= free:  # a label that would touch the one before it is left out
            parts.append(_text(show(tick), x(tick), bottom + 13, "middle muted"))
            free = x(tick) + half
    return Markup().join(parts)


def _y_axis(y: _Scale, x: _Scale) -> Markup:
    return Markup().join(
        _tag("line", "grid", x1=x.start, x2=x.end, y1=y(tick), y2=y(tick))
        + _text(percent(tick), x.start - 8, y(tick), "end muted")
        for tick in y.ticks
    )


def _text(words: str, x: float, y: float, style: str = "") -> Markup:
    return _tag("text", style, words, x=x, y=y)


def _figure(parts: Iterable[Markup], width: int, bottom: float, title: str, label: str = "") -> Markup:
    """The plot, with `title` under its axis at `bottom`. `label` names it for a screen reader."""
    lines = textwrap.wrap(title, int(width / LETTER))
    caption = [_text(line, width / 2, bottom + 34 + 17 * i, "middle muted") for i, line in enumerate(lines)]
    style = "plot" if width == WIDE else "narrow-plot"
    box = f"0 0 {width} {bottom + 29 + 17 * len(lines):.0f}"
    content = Markup().join([*parts, *caption])
    return _tag("svg", style, content, viewBox=box, role="group", aria_label=label or title)


def _tag(name: str, style: str, content: str = "", **attributes: float | str) -> Markup:
    written = Markup()
    for key, value in attributes.items():
        if not isinstance(value, str):
            value = round(value, 1)
        written += Markup(' {}="{}"').format(key.replace("_", "-"), value)
    return Markup('<{0} class="{1}"{2}>{3}</{0}>').format(name, style, written, content)
