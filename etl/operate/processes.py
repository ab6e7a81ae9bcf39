"""Starts a command as a process of its own, and cancels a run."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from etl.core.errors import EtlError, printable
from etl.core.settings import config_path
from etl.engine import journal
from etl.engine.capture.channel import RELAY_PROGRAM
from etl.operate import runs
from etl.operate.actions import Command
from etl.operate.runs import PastRun

if TYPE_CHECKING:
    import psutil

_ETL = (sys.executable, "-P", "-m", "etl.cli")
_OUTPUT_BYTES = 200_000
_DYING_SECONDS = 3


class Launch:
    """A command that this process has started. It keeps running if this process ends."""

    def __init__(self, command: Command) -> None:
        self.command = command
        # Both are known once it has ended.
        self.exit_code: int | None = None
        self.output = ""
        self._began = datetime.now(UTC)
        self._run: tuple[str, str] | None = None
        # `tail` holds the output. A file would store secrets unmasked, and a pipe straight to this
        # process would break when this process ends.
        tail = subprocess.Popen(
            ["tail", "-c", str(_OUTPUT_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            self._process = subprocess.Popen(
                [*_ETL, *command.words[1:]],
                stdin=subprocess.DEVNULL,
                stdout=tail.stdin,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            tail.communicate()
            raise EtlError(f"The command could not be started: {error.strerror}.") from None
        threading.Thread(target=self._wait, args=[tail], daemon=True).start()

    def _wait(self, tail: subprocess.Popen[bytes]) -> None:
        reader = threading.Thread(target=self._read, args=[tail], daemon=True)
        reader.start()
        code = self._process.wait()
        # A process that a task has left behind may hold the pipe open for ever.
        reader.join(_DYING_SECONDS)
        self.exit_code = code

    def _read(self, tail: subprocess.Popen[bytes]) -> None:
        kept = tail.communicate()[0]
        whole_lines = kept if len(kept) < _OUTPUT_BYTES else b"...\n" + kept.partition(b"\n")[2]
        self.output = printable(whole_lines.decode(errors="replace")).strip()

    def run(self) -> tuple[str, str] | None:
        """Return the pipeline and the id of the command's run, once that has a journal."""
        if self._run is None and self.command.name != "plan":
            since = journal.journal_name(self._began, 0).partition("-")[0]
            found = (
                (pipeline, run_id)
                for pipeline in runs.recorded_pipelines()
                for run_id in itertools.takewhile(lambda id_: id_ > since, runs.run_ids(pipeline))
                if _pid_of(run_id) == str(self._process.pid)
            )
            self._run = next(found, None)
        return self._run


_launches: list[Launch] = []
_launching = threading.Lock()


def start(command: Command) -> Launch:
    """Start a command. If it is already running from here, as after a double click, return that."""
    if not command.is_allowed:
        raise EtlError(
            f"{command.target} is not a configured pipeline, or a task of one. Add a "
            f"[pipelines.NAME] section for it to {config_path()}."
        )
    with _launching:
        _launches[:] = [launch for launch in _launches if launch.exit_code is None]
        if not any(launch.command == command for launch in _launches):
            _launches.append(Launch(command))
        return next(launch for launch in _launches if launch.command == command)


def why_not_cancellable(run: PastRun) -> str | None:
    """Return why the run cannot be cancelled from here, or None if its journal shows no reason."""
    if run.status != "running":
        return "This run has ended already."
    if run.host != socket.gethostname():
        return f"This run is on {run.host}. Stop process {_pid_of(run.id)} there."
    if not (run.request and run.request.is_from_a_command):
        return (
            f"This run is part of another program, process {_pid_of(run.id)}, which cancelling "
            "would end. Stop it there."
        )
    return None


def cancel(run: PastRun) -> None:
    """Kill the run's process and all that it has started. Every task is safe under SIGKILL."""
    import psutil

    if reason := why_not_cancellable(runs.read(run.journal) or run):
        raise EtlError(reason)
    try:
        # psutil refuses to signal a later process that has the same id as this one.
        process = psutil.Process(int(_pid_of(run.id)))
        _require_journal_writer(process, run)
        process.suspend()
        try:
            # It may have gone on to its next pipeline meanwhile.
            _require_journal_writer(process, run)
            journal.append(run.journal, cancelled=datetime.now(UTC).isoformat())
        except BaseException:
            process.resume()
            raise
        _kill_with_descendants(process)
    except (psutil.NoSuchProcess, ValueError):
        raise _gone(run) from None
    except (psutil.AccessDenied, PermissionError):
        raise EtlError("This run belongs to another user, who has to stop it.") from None
    deadline = time.monotonic() + _DYING_SECONDS
    while time.monotonic() < deadline and (now := runs.read(run.journal)) and not now.ended:
        time.sleep(0.05)


def _require_journal_writer(process: "psutil.Process", run: PastRun) -> None:
    """Raise unless the process has the run's journal open for writing.

    A process id alone proves nothing, since ids are reused and each container has its own.
    """
    path = os.path.realpath(run.journal)
    # Only Linux tells the mode.
    is_writer = any(f.path == path and getattr(f, "mode", "a") == "a" for f in process.open_files())
    if not is_writer or process.pid == os.getpid():
        raise _gone(run)


def _gone(run: PastRun) -> EtlError:
    return EtlError(
        f"Nothing was cancelled: this run has no process {_pid_of(run.id)} here. It has ended, "
        "or it is in another container, or only its workers are left, which end with their tasks."
    )


def _kill_with_descendants(root: "psutil.Process") -> None:
    """Kill a process tree. Each process is suspended first, so that it can start no more."""
    import psutil

    seen, suspended = {root}, [root]
    try:
        while found := set(root.children(recursive=True)) - seen:
            seen |= found
            for process in found:
                with contextlib.suppress(psutil.Error):
                    # The relay ends by itself, when it has written the tasks' last output.
                    if RELAY_PROGRAM not in process.cmdline():
                        process.suspend()
                        suspended.append(process)
    finally:
        for process in reversed(suspended):
            with contextlib.suppress(psutil.Error):
                process.kill()


def _pid_of(run_id: str) -> str:
    return run_id.rpartition("-")[2]
