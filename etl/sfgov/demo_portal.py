"""A Socrata portal in memory, as awkward as a real one may be.

It shuffles rows without `$order`, stops at 1,000 without `$limit`, leaves out nulls, adds a
computed column unasked, and has row ids that do not sort as text.
"""

import itertools
import json
import operator
import random
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import format_datetime
from typing import Any

from etl.demo import Request, Response

Row = dict[str, Any]

_COMPUTED = ":@computed_region_demo_0001"
_CONDITION = re.compile(r"(\S+) (>=|>) '([^']*)'")
# Multiplying by an odd number permutes the integers below a power of two.
_IDS, _SCRAMBLE = 2**48, 0x5DEECE66D9E3


def row_id(number: int) -> str:
    digits = f"{number * _SCRAMBLE % _IDS:012x}"
    return f"row-{digits[:4]}~{digits[4:8]}.{digits[8:]}"


def row_number(identifier: str) -> int:
    return int(re.sub(r"row-|[~.]", "", identifier), 16) * pow(_SCRAMBLE, -1, _IDS) % _IDS


def timestamp(moment: datetime) -> str:
    return moment.replace(tzinfo=None).isoformat(timespec="milliseconds")


@dataclass
class Dataset:
    # By field name: the display name and the type.
    columns: dict[str, tuple[str, str]]
    key: str | None = None
    # By row number.
    rows: dict[int, Row] = field(default_factory=dict)
    modified: datetime = datetime(2000, 1, 1, tzinfo=UTC)

    def __post_init__(self) -> None:
        self._numbers = itertools.count(1)

    def insert(self, rows: Iterable[Row], at: datetime) -> None:
        for row in rows:
            number = next(self._numbers)
            self.rows[number] = {":id": row_id(number), ":created_at": f"{timestamp(at)}Z"}
            self.update(number, row, at)

    def update(self, number: int, values: Row, at: datetime) -> None:
        self.rows[number] |= {**values, ":updated_at": f"{timestamp(at)}Z"}
        self.modified = max(self.modified, at)

    def metadata(self) -> Row:
        columns = [
            {"id": number, "fieldName": name, "name": label, "dataTypeName": kind}
            for number, (name, (label, kind)) in enumerate(self._all_columns().items(), 1)
        ]
        keyed = {"rowIdentifierColumnId": [*self.columns].index(self.key) + 1} if self.key else {}
        return {"columns": columns, "rowsUpdatedAt": int(self.modified.timestamp()), **keyed}

    def query(self, query: Mapping[str, str]) -> Response:
        stars = {"*": [*self._all_columns()], ":*": [":id", ":created_at", ":updated_at"]}
        asked = [name.strip() for name in query.get("$select", "*").split(",")]
        names = [name for item in asked for name in stars.get(item, [item])]
        parts = query["$where"].split(" AND ") if "$where" in query else []
        conditions = [match for part in parts if (match := _CONDITION.fullmatch(part))]
        if len(conditions) < len(parts) or query.get("$order", ":id") != ":id":
            return _bad_query("query.compiler.malformed", "This portal knows little SoQL")
        for name in [*names, *(match[1] for match in conditions)]:
            if name not in stars["*"] + stars[":*"]:
                return _bad_query("query.soql.no-such-column", f"No such column: {name}")
        tests = [_test(*match.groups()) for match in conditions]
        rows = [row for row in self.rows.values() if all(test(row) for test in tests)]
        if "$order" not in query:
            random.shuffle(rows)
        page = rows[int(query.get("$offset", 0)) :][: int(query.get("$limit", 1000))]
        lines = (json.dumps(_shown({**row, _COMPUTED: "7"}, names)) for row in page)
        return Response(("[" + "\n,".join(lines) + "]\n").encode(), headers=self.headers(names))

    def headers(self, names: list[str]) -> dict[str, str]:
        kinds = [self._all_columns().get(name, ("", "meta_data"))[1] for name in names]
        return {
            "Content-Type": "application/json;charset=utf-8",
            "X-SODA2-Data-Out-Of-Date": "false",
            "X-SODA2-Fields": json.dumps(names),
            "X-SODA2-Types": json.dumps(kinds).replace("calendar_date", "floating_timestamp"),
            "X-SODA2-Truth-Last-Modified": format_datetime(self.modified, usegmt=True),
        }

    def _all_columns(self) -> dict[str, tuple[str, str]]:
        return {**self.columns, _COMPUTED: ("Regions", "number")}


class Portal:
    """Serves datasets by id. Hold `lock` to change one while it is being served."""

    def __init__(self, datasets: dict[str, Dataset]) -> None:
        self.datasets = datasets
        self.lock = threading.RLock()

    def __call__(self, request: Request) -> Response:
        path = re.fullmatch(r"/(api/views|resource)/([\w-]+)\.json", request.path)
        if not path or path[2] not in self.datasets:
            code = "dataset.missing" if "resource" in request.path else "not_found"
            return Response.json({"code": code, "error": True, "message": "Not found"}, 404)
        with self.lock:
            dataset = self.datasets[path[2]]
            if path[1] == "resource":
                return dataset.query(request.query)
            return Response.json({"id": path[2], **dataset.metadata()})


def _test(name: str, sign: str, literal: str) -> Callable[[Row], bool]:
    compare = operator.ge if sign == ">=" else operator.gt
    if name == ":id":
        after = row_number(literal)
        return lambda row: compare(row_number(row[name]), after)
    moment = timestamp(datetime.fromisoformat(literal))
    return lambda row: bool(row.get(name) and compare(row[name].removesuffix("Z"), moment))


def _shown(row: Row, names: list[str]) -> Row:
    return {name: row[name] for name in names if row.get(name) is not None}


def _bad_query(code: str, message: str) -> Response:
    return Response.json({"errorCode": code, "message": message, "data": {}}, 400)
