"""A map that needs no tile server: country outlines ship with the package."""

import functools
import json
import math
from pathlib import Path
from typing import Any

import pandas as pd
import streamlit as st

from etl.dashboard.charts import AMBER, BLUE, WHITE

_HEIGHT = 415
# The narrowest that the map is drawn, in pixels.
_WIDTH = 330
# In degrees: how far a neighbour may be, and the least that is shown with neighbours and without.
_NEAR, _CLOSEST, _ALONE = 4, 4.6, 30


def show(places: pd.DataFrame, chosen: str) -> None:
    """A dot for each place, in a view of the chosen one and its neighbours, which get a `label`."""
    points = places.set_index("place_id")[["latitude", "longitude"]]
    is_near = ((points - points.loc[[chosen]].iloc[0]).abs() <= _NEAR).all(axis=1)
    labelled = places["label"].where(is_near.to_numpy(), "")
    rows = places[["place_id", "latitude", "longitude"]].assign(label=labelled).to_dict("records")
    at = {
        "longitude": {"field": "longitude", "type": "quantitative"},
        "latitude": {"field": "latitude", "type": "quantitative"},
    }
    color = {
        "condition": {"test": {"field": "place_id", "equal": chosen}, "value": AMBER},
        "value": BLUE,
    }
    dots = {
        "mark": {"type": "circle", "size": 140, "opacity": 1, "clip": True},
        "encoding": {**at, "color": color},
    }
    labels = {
        "mark": {"type": "text", "dy": -15, "fontSize": 13, "fontWeight": 600, "color": WHITE},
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
        "projection": _view(points[is_near]),
        "layer": [land, {"data": {"values": rows}, "layer": [dots, labels]}],
    }
    st.vega_lite_chart(spec=spec, width="stretch")


def _view(places: pd.DataFrame) -> dict[str, Any]:
    xs = [math.radians(longitude) for longitude in places["longitude"]]
    ys = [math.asinh(math.tan(math.radians(lat))) for lat in places["latitude"].clip(-80, 80)]
    least = math.radians(_CLOSEST if len(places) > 1 else _ALONE)
    span = max(1.4 * (max(xs) - min(xs)), 1.2 * (max(ys) - min(ys)), least)
    middle = (max(xs) + min(xs)) / 2, math.atan(math.sinh((max(ys) + min(ys)) / 2))
    return {
        "type": "mercator",
        "center": [math.degrees(angle) for angle in middle],
        "scale": _WIDTH / span,
        "translate": {"expr": "[width / 2, height / 2]"},
        "clipExtent": {"expr": "[[-5, -5], [width + 5, height + 5]]"},
    }


@functools.cache
def _countries() -> Any:
    return json.loads(Path(__file__).with_name("countries.json").read_bytes())
