"""A user's own pipeline, which files in the working directory can hold up or break."""

from pathlib import Path

import psutil

from etl.operate import runs

MARKUP = "**bold** <img src=x id=planted> ![a](/planted) :red[x] $1$ </code> $(touch planted)"

_MODULE = """
import subprocess
from datetime import date
from pathlib import Path

import luigi, pandas, etl

class Bake(etl.LoadTask):
    day = luigi.DateParameter()
    columns = {"loaves": "BIGINT"}
    checks = [etl.between("loaves", 0, 2).warn()]

    def output(self):
        return self.table("bakery_loaves").partition(day=self.day)

    def build(self):
        with etl.untracked():
            if Path("bakery.hold").exists():
                print("waiting for the oven")
                subprocess.run(["sh", "-c", "echo oven $$ is on; exec sleep 120"])
            if Path("bakery.fault").exists():
                print(fault := Path("bakery.fault").read_text())
                raise KeyError(fault)
        self.replace(pandas.DataFrame({"loaves": [self.day.day]}))

class Menu(etl.Task):
    title = luigi.Parameter("Menu")

    def requires(self):
        return Bake(date(2026, 1, 3))

    def output(self):
        return self.report("menu.txt")

    def build(self):
        self.output().write_text(self.title)
"""


def write(name):
    """Write the module `name`, and return its settings. Its tasks are `NameBake` and `NameMenu`."""
    code = _MODULE.replace("bakery", name).replace("Bake", f"{name.title()}Bake")
    Path(f"{name}.py").write_text(code.replace("class Menu", f"class {name.title()}Menu"))
    return f'[pipelines.{name}]\ntask = "{name}:{name.title()}Menu"\n'


def last_run(name):
    return next(runs.past_runs(name), None)


def oven(name):
    """The id of the process that holds up the last run, once there is one."""
    run = last_run(name)
    logs = [runs.log_of(run, task.task) for task in run.tasks] if run else []
    return next((int(log.split()[-3]) for log in logs if log.endswith(" is on\n")), None)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
