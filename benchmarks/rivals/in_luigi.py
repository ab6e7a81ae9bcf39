"""The same work in plain Luigi."""

import json

import luigi
import steps


class Step(luigi.Task):
    def output(self):
        return luigi.LocalTarget(steps.FOLDER / f"{self.task_id}.json")

    def run(self):
        inputs = [json.loads(target.open().read()) for target in self.input()]
        with self.output().open("w") as file:
            file.write(self.compute(*inputs))


class Club(Step):
    def compute(self):
        return json.dumps(steps.club())


class Roster(Step):
    def requires(self):
        return [Club()]

    def compute(self, club):
        return json.dumps(steps.roster(club))


class HomeGames(Roster):
    def compute(self, club):
        return json.dumps(steps.home_games(club))


class Report(Step):
    def requires(self):
        return [Roster(), HomeGames()]

    def output(self):
        return luigi.LocalTarget(steps.FOLDER / "report.json")

    def compute(self, names, games):
        return steps.report(names, games)


class Square(Step):
    number = luigi.IntParameter()

    def compute(self):
        return str(self.number**2)


class Total(Step):
    width = luigi.IntParameter(default=200)

    def requires(self):
        return [Square(number) for number in range(self.width)]

    def output(self):
        return luigi.LocalTarget(steps.FOLDER / "total.txt")

    def compute(self, *squares):
        return str(sum(squares))


class Link(Step):
    number = luigi.IntParameter()

    def requires(self):
        return [Link(self.number - 1)] if self.number > 1 else []

    def output(self):
        return luigi.LocalTarget(steps.FOLDER / str(self.number) / "link.txt")

    def compute(self, *before):
        return str(1 + sum(before))
