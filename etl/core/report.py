"""Tasks whose output is a report, for people and for programs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from etl.core.receipt import Recipe
from etl.core.settings import Settings
from etl.core.targets import File
from etl.core.task import Task

_INVENTED = "INVENTED DATA: nothing in this report is real."


class Report(Task):
    """Writes what `compose()` finds to report.json, and its `as_text()` to report.txt."""

    # Whose data it is. These lines end the report, unless the data is invented.
    credits: ClassVar[Sequence[str]] = ()

    def compose(self) -> dict[str, Any]:
        raise NotImplementedError(f"{self.task_family} has no compose()")

    @staticmethod
    def as_text(content: dict[str, Any], /) -> str:
        return "\n".join(f"{name}: {value}" for name, value in content.items())

    def output(self) -> dict[str, File]:
        return {"text": self.report("report.txt"), "json": self.report("report.json")}

    def build(self) -> None:
        invented = Settings.load().invented
        label, credits = (_INVENTED, []) if invented else ("", self.credits)
        content = self.compose()
        parts = label, self.as_text(content).rstrip(), "\n".join(credits)
        self.output()["json"].write_json({"invented": invented, **content, "credits": credits})
        self.output()["text"].write_text("\n\n".join(filter(None, parts)) + "\n")

    def recipe(self, inputs: dict[str, str]) -> Recipe:
        recipe = super().recipe(inputs)
        invented = {"setting invented": str(Settings.load().invented)}
        return replace(recipe, settings=recipe.settings | invented)
