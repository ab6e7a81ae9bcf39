"""What a run was asked to do. The journal keeps it, so that the run can be shown and repeated."""

import itertools
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import luigi
from luigi.parameter import ParameterVisibility

from etl.core.digests import is_secret
from etl.core.masking import hide_secrets
from etl.core.run import Run
from etl.core.source_code import importable_name

MASKED = "***"


@dataclass(frozen=True)
class Request:
    """A run's command, task, parameters and options, with secrets masked."""

    # A script's arguments are left out, since nothing is known of what they hold.
    command: list[str]
    # As `MODULE:Task`.
    task: str
    parameters: dict[str, str]
    # Whether those are the parameters that the pipeline's settings give the task.
    is_as_set: bool
    # The `RunOptions` that were given.
    options: dict[str, Any]

    @classmethod
    def of(cls, run: Run, root: luigi.Task, *, is_as_set: bool) -> Self:
        private = {
            name
            for name, parameter in root.get_params()
            if parameter.visibility is ParameterVisibility.PRIVATE
        }

        def masked(name: str, value: str) -> str:
            is_hidden = value and (name in private or is_secret(name, value))
            return MASKED if is_hidden else hide_secrets(value)

        def masked_word(before: str, word: str) -> str:
            if not word.startswith("--"):
                return masked(_option_name(before), word)
            option, equals, value = word.partition("=")
            return option + equals + masked(_option_name(option), value)

        texts = root.to_str_params()
        name = program(sys.argv)
        words = itertools.pairwise(["", *sys.argv[1:]]) if name in ("etl", "luigi") else ()
        return cls(
            [name, *itertools.starmap(masked_word, words)],
            f"{importable_name(root.task_module)}:{type(root).__name__}",
            {name: masked(name, texts[name]) for name in texts if getattr(root, name) is not None},
            is_as_set,
            {
                name: given
                for name, given in asdict(run.options).items()
                if given and name != "pipeline"
            },
        )

    @property
    def is_from_a_command(self) -> bool:
        """Whether `etl` or `luigi` started the run, and not a script's `luigi.build()`."""
        return self.command[0] in ("etl", "luigi")


def program(argv: Sequence[str]) -> str:
    """Return `etl`, `luigi` or the name of a script, even if it was started with `python -m`."""
    path = Path(argv[0] if argv else "")
    if path.stem != "__main__":
        return path.stem
    return "etl" if path.parent.parts[-2:] == ("etl", "cli") else path.parent.name


def _option_name(word: str) -> str:
    """Return the name of an option whose value is the next word. Empty for any other word."""
    return word[2:].replace("-", "_") if word.startswith("--") and "=" not in word else ""
