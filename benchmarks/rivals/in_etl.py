"""The fan-out in etl."""

import luigi

import etl


class Square(etl.Task):
    number = luigi.IntParameter()

    def output(self):
        return self.staged("square.txt")

    def build(self):
        self.output().write_text(str(self.number**2))


class Total(etl.Task):
    def requires(self):
        return [Square(number) for number in range(200)]

    def output(self):
        return self.report("total.txt")

    def build(self):
        self.output().write_text(str(sum(int(square.read_text()) for square in self.input())))
