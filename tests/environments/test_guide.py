import re
import shlex
from pathlib import Path

from tests.support.forking import succeeds
from tests.support.running import REPOSITORY


def test_the_example():
    page = (REPOSITORY / "docs/environments.md").read_text()
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL))
    orders = ["1,10,2026-01-01", "2,25,2026-01-02", "2,20,2026-01-01", "3,5,2026-01-03"]
    Path("orders.csv").write_text("\n".join(["id,total,day", *orders]))
    Path("shop.py").write_text(blocks["python"])
    succeeds("run", "shop:LoadOrders")
    Path("shop.py").write_text(f'{blocks["python"]}\n    newest_by = "day"\n')

    commands = (shlex.split(line)[1:] for line in blocks["sh"].splitlines())
    plan, _, total, diff, listed, _ = (succeeds(*words) for words in commands)

    assert "1 will run, 0 may run, 1 complete" in plan
    assert total.split()[-1] == "40.00"
    assert diff == blocks["text"]
    assert re.search(r"^dev .* orders$", listed, re.MULTILINE)
    assert "There is no environment" in succeeds("env", "list")
    assert succeeds("sql", "SELECT sum(total) FROM orders").split()[-1] == "35.00"
