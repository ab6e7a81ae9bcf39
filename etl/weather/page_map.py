"""A map that needs no tile server: country outlines ship with the package."""

import functools
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import streamlit as st

from etl.dashboard.charts import AMBER, BLUE, WHITE

_HEIGHT = 450
# The narrowest that the map is drawn, in pixels.
_WIDTH = 280
# In degrees: how far away a neighbour may be, and the least width of the view.
_NEIGHBOUR_DISTANCE = 4
_SPAN_WITH_NEIGHBOURS = 4.6
_SPAN_ALONE = 30
# In pixels. Few names have letters that are wider on average.
_DOT_SIZE = 14
_LINE_HEIGHT = 16
_LETTER_WIDTH = 8


class Box(NamedTuple):
    """A rectangle by its centre, in pixels from the middle of the map."""

    x: float
    y: float
    width: float
    height: float

    def overlaps(self, other: "Box") -> bool:
        return (
            abs(self.x - other.x) < (self.width + other.width) / 2
            and abs(self.y - other.y) < (self.height + other.height) / 2
        )


def show(places: pd.DataFrame, chosen: str) -> None:
    """Draw a dot for each place. Zoom to the chosen place and its neighbours, and label those."""
    points = places.set_index("place_id")[["latitude", "longitude", "label"]]
    degrees = points[["latitude", "longitude"]]
    away = (degrees - degrees.loc[[chosen]].iloc[0]).abs().max(axis=1)
    # The nearest come first, and so have the first pick of the room for labels.
    near = points.loc[away[away <= _NEIGHBOUR_DISTANCE].sort_values(kind="stable").index]
    projection, pixels = _view(near)
    boxes = place_labels(pixels, list(near["label"]))
    texts = [
        {**place, "dx": box.x - x, "dy": box.y - y}
        for place, (x, y), box in zip(near.to_dict("records"), pixels, boxes, strict=True)
        if box
    ]
    at = {
        "longitude": {"field": "longitude", "type": "quantitative"},
        "latitude": {"field": "latitude", "type": "quantitative"},
    }
    color = {
        "condition": {"test": {"field": "place_id", "equal": chosen}, "value": AMBER},
        "value": BLUE,
    }
    dots = {
        "data": {"values": points.reset_index().to_dict("records")},
        "mark": {"type": "circle", "size": 140, "opacity": 1, "clip": True},
        "encoding": {**at, "color": color, "tooltip": {"field": "label"}},
    }
    shift = {"dx": {"expr": "datum.dx"}, "dy": {"expr": "datum.dy"}}
    labels = {
        "data": {"values": texts},
        "mark": {"type": "text", **shift, "fontSize": 13, "fontWeight": 600, "color": WHITE},
        "encoding": {**at, "text": {"field": "label"}},
    }
    land = {
        "data": {"values": _countries(), "format": {"type": "topojson", "feature": "countries"}},
        "mark": {
            "type": "geoshape",
            "fill": "#223044",
            "stroke": "#53657d",
            "clip": True,
            "aria": False,
        },
    }
    spec = {
        "height": _HEIGHT,
        "autosize": {"type": "none"},
        "padding": 0,
        "projection": projection,
        "layer": [land, dots, labels],
    }
    st.vega_lite_chart(spec=spec, width="stretch")


def place_labels(dots: Sequence[tuple[float, float]], labels: Sequence[str]) -> list[Box | None]:
    """A box for each label that covers no dot and no earlier label, or None if there is no room."""
    taken = [Box(x, y, _DOT_SIZE, _DOT_SIZE) for x, y in dots]
    placed = []
    for (x, y), label in zip(dots, labels, strict=True):
        beside = _beside(x, y, len(label) * _LETTER_WIDTH)
        box = next((box for box in beside if not any(map(box.overlaps, taken))), None)
        placed.append(box)
        if box:
            taken.append(box)
    return placed


def _beside(x: float, y: float, width: float) -> Iterator[Box]:
    """The boxes where a dot's label could go: above it, below it, to its right and to its left."""
    room = (_WIDTH - width) / 2
    if room < 0:
        return
    across, up = (width + _DOT_SIZE) / 2 + 1, (_LINE_HEIGHT + _DOT_SIZE) / 2 + 1
    for dx, dy in (0, -up), (0, up), (across, 0), (-across, 0):
        yield Box(min(max(x + dx, -room), room), y + dy, width, _LINE_HEIGHT)


def _view(places: pd.DataFrame) -> tuple[dict[str, Any], list[tuple[float, float]]]:
    """A projection that shows these places, and where it puts each, in pixels from the middle."""
    xs = [math.radians(longitude) for longitude in places["longitude"]]
    ys = [math.asinh(math.tan(math.radians(lat))) for lat in places["latitude"].clip(-80, 80)]
    least = math.radians(_SPAN_WITH_NEIGHBOURS if len(places) > 1 else _SPAN_ALONE)
    scale = _WIDTH / max(1.4 * (max(xs) - min(xs)), 1.2 * (max(ys) - min(ys)), least)
    mid_x, mid_y = (max(xs) + min(xs)) / 2, (max(ys) + min(ys)) / 2
    projection = {
        "type": "mercator",
        "center": [math.degrees(mid_x), math.degrees(math.atan(math.sinh(mid_y)))],
        "scale": scale,
        "translate": {"expr": "[width / 2, height / 2]"},
        "clipExtent": {"expr": "[[-5, -5], [width + 5, height + 5]]"},
    }
    pixels = [((x - mid_x) * scale, (mid_y - y) * scale) for x, y in zip(xs, ys, strict=True)]
    return projection, pixels


@functools.cache
def _countries() -> Any:
    return json.loads(Path(__file__).with_name("countries.json").read_bytes())
