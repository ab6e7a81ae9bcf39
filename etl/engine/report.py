"""Tasks whose output is a report, for people and for programs."""

from typing import Any, ClassVar

from etl.core.errors import EtlError
from etl.core.settings import Settings
from etl.engine.task import Task
from etl.storage.files import File, json_safe

_INVENTED = "INVENTED DATA: nothing in this report is real."


class Report(Task):
    """Writes the dict from `compose()` to a JSON file, and its `as_text()` to a text file."""

    # The name of both files, without the suffix. By default, the class's name.
    file_name: ClassVar[str] = ""
    # Credits the data's source at the end of the report. It is left out for invented data.
    credit: ClassVar[str] = ""

    def compose(self) -> dict[str, Any]:
        """Return the report's content."""
        raise NotImplementedError(f"{self.task_family} has no compose()")

    @staticmethod
    def as_text(content: dict[str, Any], /) -> str:
        """Return the content as text for people to read."""
        return "\n".join(f"{name}: {value}" for name, value in json_safe(content).items())

    def output(self) -> dict[str, File]:
        name = self.file_name or self.task_family
        return {"text": self.report(f"{name}.txt"), "json": self.report(f"{name}.json")}

    def build(self) -> None:
        invented = Settings.load().invented
        label, credit = (_INVENTED, "") if invented else ("", self.credit)
        content = self.compose()
        if taken := {"invented", "credit"} & content.keys():
            raise EtlError(f"{self.task_family}.compose() uses the report's own key {min(taken)}.")
        parts = label, self.as_text(content).rstrip(), credit
        self.output()["json"].write_json({"invented": invented, "credit": credit, **content})
        self.output()["text"].write_text("\n\n".join(filter(None, parts)) + "\n")
