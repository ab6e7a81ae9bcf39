"""Buttons that start `etl` commands, each under the command that it starts."""

import os
import shlex

import streamlit as st

from etl.dashboard import layout, live
from etl.operate import actions, processes
from etl.operate.actions import Command, Options
from etl.operate.processes import Launch

# They decide which data a command works on, and a terminal may not have them.
_PLACE_VARIABLES = ("ETL_CONFIG", "ETL_DATA_DIR")


def button(
    label: str, pipeline: str, options: Options | None = None, *, offline: bool = False
) -> None:
    """Offer to run a pipeline with these options for its last task."""
    offer(label, actions.run(pipeline, options, offline=offline), key=f"{label} {pipeline}")


def backfill(
    task: str,
    *,
    first: str = "",
    last: str = "",
    options: Options | None = None,
    stale: bool = False,
    offline: bool = False,
    example: str = "",
) -> None:
    """Offer to run `MODULE:Task` for a range that can be edited, or for its stale partitions."""
    if stale:
        offer("Rebuild the stale ones", actions.backfill(task, stale=True), key=f"stale {task}")
        return
    with layout.row():
        first, last = (
            st.text_input(end, given, key=f"{end} {task} {given}", placeholder=example, width=150)
            for end, given in (("From", first), ("To", last))
        )
        force = st.checkbox("Also those that are complete", key=f"force {task}")
    if first.strip() and last.strip():
        switches = {"force": force, "offline": offline}
        command = actions.backfill(task, first.strip(), last.strip(), options, **switches)
        offer("Backfill", command, key=f"backfill {task}")
    else:
        layout.note("Give both ends of the range. Both are included.")


def offer(label: str, command: Command, key: str) -> None:
    """Draw a command, a button that starts it if that is allowed, and its progress."""
    layout.command(command.words)
    if given := [f"{v}={shlex.quote(os.environ[v])}" for v in _PLACE_VARIABLES if os.getenv(v)]:
        layout.note(f"It runs with {' '.join(given)}")
    if not command.is_allowed:
        layout.note("Run it in a terminal. Only configured pipelines can be started from here.")
        return
    with layout.section():
        if st.button(layout.plain(label), key=f"start {key}", type="primary"):
            st.session_state[f"launch {key}"] = processes.start(command)
        if launch := st.session_state.get(f"launch {key}"):
            seconds = 1 if launch.exit_code is None else None
            with live.following(lambda: (launch.exit_code, launch.run()), seconds):
                _progress(launch, command)


def _progress(launch: Launch, offered: Command) -> None:
    code, run = launch.exit_code, launch.run()
    what = "It" if launch.command == offered else shlex.join(launch.command.words)
    if code is None:
        layout.note(f"{what} is running, and goes on if you leave this page.")
    elif code < 0:
        layout.warning(f"{what} was cancelled or killed.")
    elif code:
        layout.fault(f"{what} has failed.")
    else:
        layout.note(f"{what} has finished.")
    if run:
        layout.link("Open this run", "runs", pipeline=run[0], run=run[1])
    # A run's page has its output, masked by the process that knew the secrets.
    elif code is not None and launch.output:
        layout.code(launch.output, 420 if launch.output.count("\n") > 20 else "content")
