"""Controls whose values live in the page's address, as `?key=value`.

The address is their only memory. So a reload, Back and a copied address all give the same view,
and new data leaves a choice as it is.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import streamlit as st

from etl.dashboard import notices

T = TypeVar("T")
Number = TypeVar("Number", int, float)

# The session's key for the address as it was after the user last changed a control.
_CHOSEN = "_chosen_address"


def one(
    label: str,
    key: str,
    options: Iterable[T],
    default: T | None = None,
    *,
    name: Callable[[T], str] = str,
    buttons: bool = False,
) -> T:
    """Draw a choice of one option, each shown as `name(option)`. The default is the first."""
    names = _names(options, name)
    value = _in_address(label, key, names)
    if value is None:
        value = default if default is not None and default in names else next(iter(names))
        # Store the default too. It may be the newest option, which changes when data arrives.
        st.query_params[key] = _address_text(value)
    st.session_state[key] = value
    if buttons:
        shown = {option: notices.plain(text) for option, text in names.items()}
        st.radio(
            label,
            list(names),
            format_func=shown.__getitem__,
            horizontal=True,
            **_bound_to_address(key),
        )
    else:
        _select(label, key, names)
    return value


def optional(
    label: str,
    key: str,
    options: Iterable[T],
    everything: str = "All",
    *,
    name: Callable[[T], str] = str,
) -> T | None:
    """Draw a choice that may be left empty. Returns the option, or None for all of them."""
    names = _names(options, name)
    value = st.session_state[key] = _in_address(label, key, names)
    _select(label, key, names, index=None, placeholder=everything)
    return value


def span(
    label: str, key: str, options: Iterable[T], *, name: Callable[[T], str] = str
) -> tuple[T, T]:
    """Draw a choice of a range of sorted options. An end that was not chosen follows the data."""
    names = _names(options, name)
    order, ends = list(names), []
    with st.container(horizontal=True, wrap=False, width=340):
        for title, end, default in ((f"{label} from", "from", 0), (f"{label} to", "to", -1)):
            value = _in_address(title, f"{key}_{end}", names)
            ends.append(order[default] if value is None else value)
            st.session_state[f"{key}_{end}"] = ends[-1]
            _select(title, f"{key}_{end}", names)
    first, last = sorted(ends, key=order.index)
    return first, last


def text(label: str, key: str, placeholder: str = "") -> str:
    value = _set_if_changed(key, st.query_params.get(key, ""))
    st.text_input(label, placeholder=placeholder, **_bound_to_address(key))
    return value


def number(
    label: str, key: str, default: Number, least: Number, most: Number, step: Number | None = None
) -> Number:
    """Draw a field for a number, which has the type of `default`."""
    kind, given = type(default), st.query_params.get(key)
    try:
        value = float(default if given is None else given)
    except ValueError:
        value = math.nan
    if not (least <= value <= most and kind(value) == value):
        _drop(label, key)
        value = default
    chosen = _set_if_changed(key, kind(value))
    form = "%g" if kind is float else None
    st.number_input(
        label, kind(least), kind(most), step=kind(step or 1), format=form, **_bound_to_address(key)
    )
    return chosen


def switch(label: str, key: str) -> bool:
    value = st.session_state[key] = st.query_params.get(key) == "True"
    st.toggle(label, **_bound_to_address(key))
    return value


def _select(label: str, key: str, names: dict[T, str], **options: Any) -> None:
    values: list[Any] = list(names)
    st.selectbox(label, values, format_func=names.__getitem__, **options, **_bound_to_address(key))


def _names(options: Iterable[T], name: Callable[[T], str]) -> dict[T, str]:
    """Return each option's name. Equal names are numbered, so that the browser tells them apart."""
    names, uses = {}, Counter[str]()
    for option in dict.fromkeys(options):
        uses[shown := name(option)] += 1
        names[option] = shown if uses[shown] == 1 else f"{shown} ({uses[shown]})"
    return names


def _address_text(value: object) -> str:
    # pandas has a time where the warehouse has a date.
    return value if isinstance(value, str) else str(value).removesuffix(" 00:00:00")


def _in_address(label: str, key: str, options: Iterable[T]) -> T | None:
    """Return the option that the address names, or None."""
    if key not in st.query_params:
        return None
    wanted = st.query_params[key]
    found = next((option for option in options if _address_text(option) == wanted), None)
    if found is None:
        _drop(label, key)
    return found


def _drop(label: str, key: str) -> None:
    """Remove a value that is not among the options from the address."""
    if key not in st.query_params:
        return
    wanted = st.query_params.pop(key)
    # No warning is needed if the user's own choice, such as a search, has ruled it out.
    if st.session_state.get(_CHOSEN, {}).get(key) != wanted:
        notices.warning(f'{label}: there is no "{wanted[:200]}" here, so this is the default.')


def _set_if_changed(key: str, value: T) -> T:
    """Set a control only if its value differs. Otherwise each redraw would wipe the typing."""
    if st.session_state.get(key) != value:
        st.session_state[key] = value
    return value


def _bound_to_address(key: str) -> dict[str, Any]:
    """Return the arguments that make a widget write its changes to the address."""

    def write() -> None:
        value = st.session_state[key]
        if value is None:
            st.query_params.pop(key, None)
        else:
            st.query_params[key] = _address_text(value)
        st.session_state[_CHOSEN] = st.query_params.to_dict()

    return {"key": key, "on_change": write}
