"""The digest of a plain Luigi task's outputs, which have no receipt."""

import contextlib
import uuid
from pathlib import Path

import luigi
from luigi.task import flatten

from etl.core import environment
from etl.core.digests import digest, file_digest
from etl.core.settings import data_dir
from etl.storage.target import Target


def outputs_digest(task: luigi.Task) -> str:
    """Return a digest of a plain task's outputs.

    Local files count by their content. Any other output counts as changed each time that the task
    runs.
    """
    contents = [_content(target) for target in flatten(task.output())]
    if not contents or None in contents:
        with contextlib.suppress(OSError):
            contents.append(_marker(task).read_text())
    return digest(contents)


def note_run(task: luigi.Task) -> None:
    """Record that the task runs. Call it before and after, since a kill may come in between."""
    if environment.name():
        return
    outputs = flatten(task.output())
    has_content = outputs and all(isinstance(t, luigi.LocalTarget | Target) for t in outputs)
    # With no data folder, there is no receipt that could be out of date.
    if not (has_content or isinstance(task, luigi.WrapperTask)) and data_dir().is_dir():
        _marker(task).parent.mkdir(parents=True, exist_ok=True)
        _marker(task).write_text(uuid.uuid4().hex)


def _marker(task: luigi.Task) -> Path:
    return data_dir() / "state/plain-tasks" / digest(task.task_id)


def _content(target: luigi.Target) -> str | None:
    if isinstance(target, Target):
        return target.digest
    if not isinstance(target, luigi.LocalTarget):
        return None
    path = Path(target.path)
    if path.is_dir():
        files = (file for file in path.rglob("*") if file.is_file())
        return digest({str(file.relative_to(path)): file_digest(file) for file in files})
    return file_digest(path) if path.exists() else ""
