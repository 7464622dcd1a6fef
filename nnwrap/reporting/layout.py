"""Where the boxes and arrows of a diagram go. Lengths are in points, and y runs down."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from nnwrap.reporting.outline import Box

Point = tuple[float, float]
Measure = Callable[[Box], Point]  # the width and height that a box's own text takes
_GAP = 14.0  # between the boxes of a row
_STEP = 16.0  # between rows
_MARGIN = 9.0  # inside a frame
_SLIGHT = 1e-6  # the weight of something that gives way to all else
_TALL = 900.0  # a diagram above this height is wrapped into columns


@dataclass(eq=False)
class _Cell:
    """A box in a row, or the place where a longer arrow passes through that row."""

    box: Box | None
    above: list["_Cell"]
    width: float = 0.0
    height: float = 0.0
    pull: float = 1.0  # on the cells that read it
    inner: "Drawing | None" = None
    x: float = 0.0  # of its middle
    y: float = 0.0  # of its top
    floor: float = 0.0  # the bottom of its row


class PlacedBox(NamedTuple):
    """A box with its place: `x` is that of its middle, and `y` that of its top."""

    box: Box
    x: float
    y: float
    width: float
    height: float


class Line(NamedTuple):
    """A line through `points`, with an arrowhead at the last if `head` is true."""

    points: list[Point]
    head: bool


class Bounds(NamedTuple):
    """The edges of a rectangle."""

    left: float
    right: float
    top: float
    bottom: float


@dataclass
class Drawing:
    """Placed boxes, each frame before its contents, and the lines between them."""

    boxes: list[PlacedBox] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)

    def bounds(self) -> Bounds:
        """The smallest rectangle around all its boxes and lines."""
        points = [point for line, _ in self.lines for point in line]
        points += [point for _, x, y, w, h in self.boxes for point in ((x - w / 2, y), (x + w / 2, y + h))]
        xs, ys = zip(*points, strict=True)
        return Bounds(min(xs), max(xs), min(ys), max(ys))

    def include(self, other: "Drawing", dx: float, dy: float) -> None:
        """Add the boxes and lines of `other`, moved right by `dx` and down by `dy`."""
        self.boxes += [PlacedBox(box, x + dx, y + dy, w, h) for box, x, y, w, h in other.boxes]
        self.lines += [Line([(x + dx, y + dy) for x, y in line], head) for line, head in other.lines]


def _cell(box: Box, measure: Measure) -> _Cell:
    cell = _Cell(box, [], *measure(box))
    if box.inner:
        cell.inner = Drawing()
        cell.inner.include(_drawn(_rows(box.inner, measure)), 0, cell.height)
        bounds = cell.inner.bounds()
        cell.height = bounds.bottom
        cell.width = max(cell.width, 2 * (max(-bounds.left, bounds.right) + _MARGIN))
    return cell


def _ranks(boxes: list[Box]) -> dict[Box, int]:
    """Each box's row: one below the last that it reads. A frame's entry and exit have a row each to themselves."""
    ranks: dict[Box, int] = {}
    for box in boxes:
        is_exit = box is boxes[-1] and box.kind == "point"
        above = list(ranks) if is_exit else box.sources
        below_entry = box is not boxes[0] and boxes[0].kind == "point"
        ranks[box] = max((ranks[each] + 1 for each in above), default=1 if below_entry else 0)
    return ranks


def _rows(boxes: list[Box], measure: Measure) -> list[list[_Cell]]:
    """The cells of each row, placed as near as they can be to the middle of those that they read."""
    ranks = _ranks(boxes)
    rows: list[list[_Cell]] = [[] for _ in range(max(ranks.values()) + 1)]
    readers = Counter(source for box in boxes for source in box.sources)
    cells = {(box, rank): _cell(box, measure) for box, rank in ranks.items()}
    for box, rank in ranks.items():
        for source in box.sources:
            # A short branch counts like a long one, but a skip or a late input leaves the main line straight.
            pull = 1.0 if readers[source] == 1 and source.sources else _SLIGHT
            for passed in range(ranks[source] + 1, rank):  # the arrows from one box run together until they part
                cells.setdefault((source, passed), _Cell(None, [cells[source, passed - 1]], pull=pull))
            cells[box, rank].above.append(cells[source, rank - 1])
    for (_, rank), cell in cells.items():
        rows[rank].append(cell)
    y = 0.0
    for row in rows:
        _spread(row)
        reach = max((abs(cell.x - each.x) for cell in row for each in cell.above), default=0.0)
        if row is not rows[0]:
            has_point = any(cell.box and cell.box.kind == "point" for cell in row)
            spacing = _MARGIN if has_point else _STEP
            y += spacing + min(reach / 8, 24)
        floor = y + max(cell.height for cell in row)
        for cell in row:
            cell.y, cell.floor = y, floor
        y = floor
    return rows


def _spread(row: list[_Cell]) -> None:
    """Put each cell under those it reads. Cells that would overlap are moved as one, to their weighted mean."""
    for cell in row:
        if cell.above and not (cell.box and cell.box.kind == "point"):
            cell.x = round(sum(c.x * c.pull for c in cell.above) / sum(c.pull for c in cell.above), 2)
    row.sort(key=lambda cell: cell.x)
    offsets = list(accumulate(((a.width + b.width) / 2 + _GAP for a, b in pairwise(row)), initial=0.0))
    groups: list[tuple[float, float, int]] = []  # the shift, weight and number of cells that touch
    for cell, offset in zip(row, offsets, strict=True):
        shift = cell.x - offset
        weight = 1.0 if cell.box else _SLIGHT  # arrows give way to boxes
        count = 1
        while groups and groups[-1][0] > shift:
            left_shift, left_weight, left_count = groups.pop()
            shift = (left_shift * left_weight + shift * weight) / (left_weight + weight)
            weight += left_weight
            count += left_count
        groups.append((shift, weight, count))
    shifts = [shift for shift, _, count in groups for _ in range(count)]
    for cell, offset, shift in zip(row, offsets, shifts, strict=True):
        cell.x = shift + offset


def _drawn(rows: list[list[_Cell]]) -> Drawing:
    drawing = Drawing()
    for row in rows:
        for cell in row:
            if cell.box:
                drawing.boxes.append(PlacedBox(cell.box, cell.x, cell.y, cell.width, cell.height))
            if cell.inner:
                drawing.include(cell.inner, cell.x, cell.y)
            above = [] if row is rows[0] else sorted(cell.above, key=lambda each: each.x)
            nearest = min(range(len(above)), key=lambda i: abs(above[i].x - cell.x), default=0)
            middle = nearest if above and abs(above[nearest].x - cell.x) < 1 else (len(above) - 1) / 2
            for i, each in enumerate(above):
                x = cell.x + (i - middle) * min(_GAP, cell.width / 2 / len(above))
                line = [(each.x, each.y + each.height), (each.x, each.floor), (x, cell.y)]
                drawing.lines.append(Line(line, head=cell.height > 0))
    return drawing


def _columns(rows: list[list[_Cell]]) -> list[list[list[_Cell]]]:
    """The rows in columns of about equal height, cut only where a single arrow crosses."""
    total = _drawn(rows).bounds().bottom
    n_columns = round(math.sqrt(total / 300)) if total > _TALL else 1
    height = total / n_columns
    columns = [[rows[0]]]
    for row in rows[1:]:
        first = row[0]
        is_full = (first.y + first.floor) / 2 > height * len(columns)
        one_arrow = len(row) == len(first.above) == 1
        enough_left = total - first.y > height / 3
        if is_full and one_arrow and enough_left:
            columns.append([])
        columns[-1].append(row)
    return columns


def arrange(boxes: list[Box], measure: Measure) -> Drawing:
    """Lay out boxes, given each after those it reads, from top to bottom. A tall diagram is wrapped into columns."""
    columns = _columns(_rows(boxes, measure))
    drawing = Drawing()
    edge = bottom = last_dx = last_dy = 0.0  # of the column before
    for column in columns:
        part = _drawn(column)
        bounds = part.bounds()
        dx, dy = edge + 2 * _GAP - bounds.left, -bounds.top
        drawing.include(part, dx, dy)
        if column is not columns[0]:  # an arrow leads up the lane between the two columns
            cell = column[0][0]
            start = cell.above[0]
            x0, y0 = start.x + last_dx, start.y + start.height + last_dy
            lane = edge + _GAP
            x = cell.x + dx
            corners = [(x0, y0), (x0, bottom), (lane, bottom), (lane, -_STEP), (x, -_STEP), (x, 0.0)]
            drawing.lines.append(Line(corners, head=cell.height > 0))
        edge = bounds.right + dx
        bottom = bounds.bottom + dy + _STEP
        last_dx, last_dy = dx, dy
    return drawing
