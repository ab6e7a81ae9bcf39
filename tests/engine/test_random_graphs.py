"""Random graphs, edits and deletions: the result is a clean build's, and nothing needless runs."""

import random
from datetime import timedelta
from pathlib import Path

import luigi
import pytest
import time_machine

import etl
from etl.engine.verdict import State
from etl.engine.walk import Walk
from tests.support.running import build


class World:
    """What the tasks read, and a model of what they should come out as."""

    def __init__(self, dice):
        self.size = size = dice.randint(4, 12)
        self.needs = {n: dice.sample(range(n), min(n, dice.randint(0, 3))) for n in range(size)}
        self.may_add = {n: dice.sample(range(n), min(n, dice.randint(0, 1))) for n in range(size)}
        self.remote = dict.fromkeys(range(size), 0)
        self.fetched = dict(self.remote)
        self.setting = dict.fromkeys(range(size), 0)

    def expansion(self, node, values):
        return self.may_add[node] if sum(values) % 2 else []

    def inputs(self, node):
        needs = self.needs[node]
        return needs + self.expansion(node, map(self.value, needs)) if needs else []

    def value(self, node):
        # Few possible values, so that a changed input often gives the same output.
        if not self.needs[node]:
            return self.fetched[node]
        return (sum(map(self.value, self.inputs(node))) + self.setting[node]) % 3

    def made_from(self, node):
        values = {needed: self.value(needed) for needed in self.inputs(node)}
        return (values, self.setting[node]) if values else "source"

    def reachable(self, node):
        return {node}.union(*map(self.reachable, self.inputs(node)))


# Held apart from the tasks' code, as a source or a settings file is.
def world():
    return luigi.Task.random_world


def task_of(node):
    return RandomStep(node) if world().needs[node] else RandomSource(node)


class RandomSource(etl.Fetch):
    node = luigi.IntParameter()

    def output(self):
        return self.raw("value.txt")

    def max_age(self):
        return timedelta(hours=1)

    def request(self):
        return self.node

    def fetch(self):
        self.output().write_text(str(world().remote[self.node]))


class RandomStep(etl.Task):
    node = luigi.IntParameter()

    def requires(self):
        return [task_of(node) for node in world().needs[self.node]]

    def expand(self):
        values = [int(target.read_text()) for target in self.input()]
        return [task_of(node) for node in world().expansion(self.node, values)]

    def depends_on(self):
        return {"offset": world().setting[self.node]}

    def output(self):
        return self.staged("value.txt")

    def build(self):
        values = [int(task.output().read_text()) for task in self.requires() + self.expand()]
        self.output().write_text(str((sum(values) + world().setting[self.node]) % 3))


@pytest.mark.parametrize("seed", range(25))
def test_only_needed_work_runs_and_the_plan_foretells_it(seed, monkeypatch):
    dice = random.Random(seed)
    model = World(dice)
    monkeypatch.setattr(luigi.Task, "random_world", model, raising=False)
    luigi.task_register.Register.clear_instance_cache()
    built_from = {}

    with time_machine.travel("2026-01-01 00:00+00:00") as clock:
        for _ in range(12):
            root = dice.randrange(model.size // 2, model.size)
            for node in model.remote.keys() - built_from.keys():
                model.fetched[node] = model.remote[node]
            needed = {n for n in model.reachable(root) if built_from.get(n) != model.made_from(n)}

            plan = Walk(explain=True)
            plan.evaluate(task_of(root))
            built = [task.node for task in build(task_of(root)).tasks]

            assert sorted(built) == sorted(needed)
            for node in model.reachable(root):
                assert int(task_of(node).output().read_text()) == model.value(node)
            for task, verdict in plan.verdicts.items():
                if verdict.state is not State.MAY_RUN:
                    assert (task.node in built) == (verdict.state is State.WILL_RUN)
            built_from |= {node: model.made_from(node) for node in built}

            for _ in range(dice.randint(0, 3)):
                disturb(dice, model, built_from, clock)


def disturb(dice, model, built_from, clock):
    node = dice.randrange(model.size)
    output = task_of(node).output()
    match dice.choice(["source", "time", "setting", "delete", "scribble", "receipt", "touch"]):
        case "source":
            model.remote[node] = dice.randrange(3)
        case "time":
            clock.shift(timedelta(hours=2))
            for source in [node for node in built_from if not model.needs[node]]:
                del built_from[source]
        case "setting":
            model.setting[node] = dice.randrange(4)
        case "touch" if output.exists():
            Path(output).touch()
        case "delete" if output.exists():
            output.path.unlink()
            built_from.pop(node, None)
        case "scribble" if output.exists():
            output.path.write_text("not a number")
            built_from.pop(node, None)
        case "receipt" if output.exists():
            output.receipt_path.write_text('{"format": 1, "rec')
            built_from.pop(node, None)
