"""The Actions page: plan, run, force or backfill a configured pipeline."""

import sys
import time
from collections.abc import Iterable
from pathlib import Path

import streamlit as st

from etl.core.settings import Settings, config_path
from etl.dashboard import choices, layout, starting
from etl.engine.definition import pipeline_of
from etl.operate import actions, backfill
from etl.operate.pipelines import Job
from etl.warehouse.loads.task import LoadTask

_STARTED = time.time()


def draw() -> None:
    layout.heading("Actions", "Each starts the command that it shows, as a process of its own.")
    if not (pipelines := actions.startable()):
        layout.note(
            f"No pipeline is configured. Add a [pipelines.NAME] section to {config_path()}."
        )
        layout.command("etl new NAME")
        return
    with layout.row():
        name = choices.one("Pipeline", "pipeline", pipelines)
        offline = choices.switch("Offline: use only the raw layer", "offline")
    if Settings.load().invented and not offline:
        layout.note("The demo's sources answer only while `etl demo --serve` runs.")
    if _is_edited(name):
        layout.note(
            "Its code was edited after the dashboard started. The buttons run the present code, "
            "but the tasks and options here are the earlier ones until you start it again."
        )
    left, right = st.columns(2)
    with left, layout.panel("Plan and run", "what is missing or out of date"):
        _run(name, offline=offline)
    with right, layout.panel("Backfill", "one task, for each period of a range"):
        _backfill(name, offline=offline)


def _is_edited(pipeline: str) -> bool:
    """Whether a module of its package has changed since this process began."""
    package = pipeline_of(Job(pipeline).module)
    names = [name for name in list(sys.modules) if pipeline_of(name) == package]
    files = [Path(file) for name in names if (file := getattr(sys.modules[name], "__file__", ""))]
    return any(not file.exists() or file.stat().st_mtime > _STARTED for file in files)


def _run(name: str, *, offline: bool) -> None:
    options: dict[str, str] = {}
    forced = None
    # A pipeline that cannot be imported here may have been mended since, and can still be run.
    with layout.section():
        options = _options(Job(name).parameters(), key=name)
        forced = choices.optional("Force a task", "force", actions.tasks_of(name), "None")
    force = [forced] if forced else []
    command = actions.run(name, options, force=force, offline=offline)
    starting.offer("Run", command, key=f"run {name}")
    st.divider()
    starting.offer("See the plan", actions.plan(name, options, force=force), key=f"plan {name}")


def _backfill(name: str, *, offline: bool) -> None:
    tasks = {
        family: cls
        for family, cls in actions.tasks_of(name).items()
        if len(backfill.periods(dict(cls.get_params()))) == 1
    }
    if not tasks:
        layout.note("None of its tasks is for one day, month or hour.")
        return
    load = next((family for family, cls in tasks.items() if issubclass(cls, LoadTask)), None)
    cls = tasks[choices.one("Task", "task", tasks, load)]
    target, parameters = f"{cls.__module__}:{cls.__name__}", dict(cls.get_params())
    [period] = backfill.periods(parameters)
    example = backfill.example(parameters.pop(period))
    options = _options(parameters, key=target)
    starting.backfill(target, options=options, offline=offline, example=example)


def _options(parameters: Iterable[str], key: str) -> dict[str, str]:
    """Draw a field for each parameter. Values stay out of the address, since one may be secret."""
    if not parameters:
        return {}
    with st.expander("Options"), layout.row():
        return {
            name: st.text_input(
                name.replace("_", " "),
                key=f"option {key} {name}",
                placeholder="default",
                width=200,
            ).strip()
            for name in parameters
        }
