"""What a model's query reads. sqlglot finds that out, once for each version of the query."""

import contextlib
import logging
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from etl.core import duck, run
from etl.core.digests import digest
from etl.core.environment import own_dir
from etl.core.errors import EtlError
from etl.core.version import VERSION
from etl.storage import disk
from etl.storage.state import StateFile
from etl.warehouse.sql_tokens import TOKEN

if TYPE_CHECKING:
    from sqlglot import exp

FORMAT = 1
# sqlglot is given `$day` as a column of this name.
_VALUE = "etl_value_"
_CLOCK = re.compile(
    r"\b(current_(date|time|timestamp)|localtime(stamp)?|utc_(date|time|timestamp))\b"
    r"|'(now|today|tomorrow|yesterday)'|\bago\s*\("
    r"|\b(now|today|curdate|curtime|sysdate|timeofday|get_current_\w+|current_local\w+"
    r"|(clock|statement|transaction|unix)_timestamp)\s*\(\s*\d?\s*\)",
    re.IGNORECASE,
)
_JINJA = re.compile(r"\{\{-?\s*(ref|source|config|var|env_var|this)\b|\{%-?\s*(if|for|set)\s")
# Functions after FROM that make rows of their arguments, and read no table.
_GENERATORS = re.compile(
    r"(generate_\w+|range|unnest|explode\w*|posexplode|jsonb?_\w+|\w+_to_table|regexp_\w+"
    r"|repeat|repeat_row|xmltable)\s*\(",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class NamedTable:
    name: str
    # What stands before the name, such as a schema.
    qualifier: str
    # All of it, as SQL.
    spelled: str
    # The columns that the query limits to one value, as in `day = $day`, with that value's name.
    fixed: dict[str, str]


@dataclass(frozen=True)
class ParsedQuery:
    tables: list[NamedTable]
    # The parts of the query that may read other tables than these.
    unseen: list[str]
    reads_clock: bool


def parse_cached(sql: str, dialect: str, cache_name: str) -> ParsedQuery:
    """As `parse()`, but an unchanged query does not cost the import of sqlglot."""
    cache = own_dir() / "state/models" / f"{cache_name}.json"
    file, version = StateFile(cache, FORMAT), digest([sql, dialect, VERSION])
    if (kept := file.read()).get("version") == version:
        tables = [NamedTable(**table) for table in kept["tables"]]
        return ParsedQuery(tables, kept["unseen"], kept["reads_clock"])
    found = parse(sql, dialect)
    # `etl plan` changes nothing, and a read-only folder can still say that there is nothing to do.
    if run.current().pid:
        with contextlib.suppress(OSError), disk.lock("model queries"):
            file.write(version=version, **asdict(found))
    return found


def require_no_jinja(sql: str) -> None:
    """Raise at dbt's templates. Within quotes, they would otherwise run as plain text."""
    code = TOKEN.sub(lambda token: " " if token["space"] else token[0], sql)
    if found := _JINJA.search(code):
        raise EtlError(
            f"It has Jinja, at {found[0]}, and a model is plain SQL. Write orders for "
            "ref('orders'), and $name for var('name')."
        )


def declared(name: str) -> NamedTable:
    """A table that a model lists in `also_reads`."""
    qualifier, _, last = name.rpartition(".")
    return NamedTable(last, qualifier, ".".join(map(duck.name, name.split("."))), {})


def parse(sql: str, dialect: str) -> ParsedQuery:
    """Find the tables that a query names, and the parts of it that may read others."""
    import sqlglot
    from sqlglot import exp

    logging.getLogger("sqlglot").setLevel(logging.ERROR)
    text = TOKEN.sub(lambda token: _for_sqlglot(token, dialect), sql)
    clock = reads_clock(text)
    try:
        tree = sqlglot.parse_one(text, dialect=dialect)
    except (sqlglot.errors.SqlglotError, RecursionError) as error:
        [first, *_] = getattr(error, "errors", None) or [None]
        place = f"line {first['line']}, at {first['highlight']}" if first else "its text"
        return ParsedQuery([], [f"SQL that is mistaken or unknown to etl ({place})"], clock)
    tables: dict[str, NamedTable] = {}
    unseen = []
    for node in tree.find_all(exp.Table, exp.Lateral, exp.Command):
        if isinstance(node, exp.Table) and isinstance(node.this, exp.Identifier):
            if node.db or not _is_cte(node):
                table = _named(node, dialect)
                tables[table.spelled] = _merged(table, tables.get(table.spelled, table))
        elif isinstance(node, exp.Command):
            unseen.append(f"the statement {node.name}")
        elif isinstance(node.this, exp.Func):
            call = node.this.sql(dialect)
            if not _GENERATORS.match(call):
                unseen.append(f"{call.partition('(')[0].lower()}()")
    return ParsedQuery(sorted(tables.values(), key=lambda t: t.spelled), unseen, clock)


def reads_clock(sql: str) -> bool:
    """Whether its result may depend on the time at which it runs."""
    ages = (sql[call.end() :] for call in re.finditer(r"\bage\s*\(", sql, re.IGNORECASE))
    # With one argument, age() counts up to today.
    return bool(_CLOCK.search(sql)) or any(map(_is_last_argument, ages))


def _is_last_argument(rest: str) -> bool:
    depth = 0
    for sign in (letter for letter in rest if letter in "(),"):
        if not depth and sign != "(":
            return sign == ")"
        depth += {"(": 1, ")": -1, ",": 0}[sign]
    return True


def _for_sqlglot(token: re.Match[str], dialect: str) -> str:
    """A token as sqlglot expects it. Unlike sqlglot, etl has standard quotes in every dialect."""
    lines = "\n" * token[0].count("\n")
    if token["space"]:
        return lines or " "
    if token["value"]:
        return f"({_VALUE}{token[0][1:]})"
    if token["name"]:
        quote = "`" if dialect in ("mysql", "hive") else '"'
        name = token[0][1:-1].replace(token[0][0] * 2, token[0][0])
        return quote + name.replace(quote, quote * 2) + quote
    if token["text"] or token["dollars"]:
        return "'" + re.sub(r"^[eE]|[^\w./ -]", "", token[0]) + "'" + lines
    return token[0]


def _is_cte(table: "exp.Table") -> bool:
    """Whether a WITH clause around it defines that name. Its own definition does not count."""
    from sqlglot import exp

    inner: exp.Expr = table
    while outer := inner.parent:
        visible: list[exp.CTE] = []
        if isinstance(outer, exp.With):
            visible = outer.expressions[: None if outer.recursive else inner.index]
        elif (clause := outer.args.get("with_")) and clause is not inner:
            visible = clause.expressions
        if table.name.lower() in (cte.alias.lower() for cte in visible):
            return True
        inner = outer
    return False


def _named(table: "exp.Table", dialect: str) -> NamedTable:
    # Only MySQL's names of tables, and PostgreSQL's in quotes, depend on letter case.
    names = [
        part.name
        if dialect == "mysql" or (dialect == "postgres" and part.args.get("quoted"))
        else part.name.lower()
        for part in table.parts
    ]
    spelled = ".".join(map(duck.name, names))
    return NamedTable(names[-1], ".".join(names[:-1]), spelled, dict(_fixed_columns(table)))


def _fixed_columns(table: "exp.Table") -> Iterator[tuple[str, str]]:
    """The table's columns that its SELECT limits with `column = $name`, each with that name."""
    from sqlglot import exp

    clauses = [table.parent_select.args.get("where")] if table.parent_select else []
    conditions = [clause.this for clause in clauses if clause]
    join = table.parent
    # ASOF JOIN ... USING (day) matches earlier days too.
    if isinstance(join, exp.Join) and join.method in ("ASOF", "POSITIONAL"):
        return
    if isinstance(join, exp.Join) and join.side in ("", "LEFT"):
        conditions += filter(None, [join.args.get("on")])
    while conditions:
        test = conditions.pop().unnest()
        if isinstance(test, exp.And):
            conditions += [test.left, test.right]
        elif isinstance(test, exp.EQ):
            sides = [side.unnest() for side in (test.left, test.right)]
            column, value = sorted(sides, key=lambda side: side.name.startswith(_VALUE))
            is_own = isinstance(column, exp.Column) and column.table in ("", table.alias_or_name)
            if is_own and isinstance(value, exp.Column) and value.name.startswith(_VALUE):
                yield column.name.lower(), value.name.removeprefix(_VALUE)


def _merged(one: NamedTable, other: NamedTable) -> NamedTable:
    fixed = dict(one.fixed.items() & other.fixed.items())
    return NamedTable(one.name, one.qualifier, one.spelled, fixed)
