"""Spark's Thrift Server on loopback, which speaks HiveServer2's protocol."""

import contextlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.databases import Server
from tests.support.running import free_port, is_listening, program, wait_until

_JAVA_OPTIONS = (
    # Short-lived servers gain nothing from the optimising compiler.
    *("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"),
    *("-XX:+UnlockDiagnosticVMOptions", "-XX:-BytecodeVerificationRemote"),
    # Room from the start for Spark's many classes, which spares repeated full collections.
    *("-XX:ReservedCodeCacheSize=256m", "-XX:MetaspaceSize=512m"),
    "-Dderby.system.durability=test",
)


class Spark(Server):
    """On its own, or with `workers` as the driver of a standalone cluster."""

    def __init__(self, *, workers=0):
        super().__init__()
        self.workers = workers
        self._master = "local[2]"
        self._daemons = contextlib.ExitStack()

    def url(self, database, upload=None):
        upload = upload or f"file://{self.folder}/lake"
        return f"hive://test@127.0.0.1:{self.port}/{database}?upload={upload}"

    def new_database(self):
        """The URL of a database that does not exist yet."""
        return self.url(f"etl{next(self._numbers)}")

    def connect(self, database=None):
        from impala.dbapi import connect

        return connect("127.0.0.1", self.port, auth_mechanism="PLAIN", user="test", password="-")

    def execute(self, sql, database=None):
        """Run statements in one session, and return the rows of the last."""
        first = [f"CREATE DATABASE IF NOT EXISTS {database}", f"USE {database}"] if database else []
        with contextlib.closing(self.connect()) as connection, connection.cursor() as cursor:
            for statement in [*first, *sql.split(";")]:
                cursor.execute(statement)
            return cursor.fetchall() if statement.strip().startswith(("SELECT", "SHOW")) else []

    def stop(self):
        super().stop()
        self._daemons.close()

    def _answers(self):
        return is_listening(self.port) and super()._answers()

    def _install(self):
        program("java", "default-jre-headless")
        if not (pyspark := importlib.util.find_spec("pyspark")):
            pytest.fail("pyspark is missing: run make test-hive")
        self._home = Path(pyspark.origin).parent
        (self.folder / "events").mkdir()
        if self.workers:
            port = free_port()
            self._master = f"spark://127.0.0.1:{port}"
            self._daemon("master.Master", "--port", port)
            wait_until(lambda: is_listening(port), seconds=180)
        for number in range(self.workers):
            work = ("--work-dir", self.folder / f"worker{number}")
            self._daemon("worker.Worker", "--cores", 1, "--memory", "1g", *work, self._master)

    def _daemon(self, name, *arguments):
        command = [self._home / "bin/spark-class", f"org.apache.spark.deploy.{name}"]
        command += ["--host", "127.0.0.1", "--webui-port", "0", *map(str, arguments)]
        process = self._spawn(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self._daemons.enter_context(process)
        self._daemons.callback(process.terminate)

    def _command(self):
        spark = {
            "ui.enabled": "false",
            "driver.host": "127.0.0.1",
            "driver.bindAddress": "127.0.0.1",
            "executor.memory": "600m",
            "local.dir": self.folder / "tmp",
            "sql.warehouse.dir": self.folder / "managed",
            # A zone with summer time, to show that etl's sessions do not depend on the server's.
            "sql.session.timeZone": "America/New_York",
            "sql.shuffle.partitions": 2,
            # Otherwise each session compiles its queries anew, under a class loader of its own.
            "sql.artifact.isolation.enabled": "false",
            # A statement that is cut off while it reads the embedded metastore leaks two of its
            # connections. With the default of eight, the server hangs after four such kills.
            "hadoop.datanucleus.connectionPool.maxActive": 1000,
            "log.level": "WARN",
            "eventLog.enabled": str(bool(self.workers)).lower(),
            "eventLog.dir": self.folder / "events",
            "eventLog.compress": "false",
            "eventLog.rolling.enabled": "false",
        }
        hive = {
            "server2.thrift.bind.host": "127.0.0.1",
            "server2.thrift.port": self.port,
            "server2.enable.doAs": "false",
            "exec.scratchdir": self.folder / "scratch",
        }
        return [
            self._home / "bin/spark-submit",
            *("--master", self._master, "--driver-memory", "1g", "--driver-java-options", "-Xms1g"),
            *(f"--conf=spark.{key}={value}" for key, value in spark.items()),
            *("--class", "org.apache.spark.sql.hive.thriftserver.HiveThriftServer2"),
            "spark-internal",
            *(
                part
                for key, value in hive.items()
                for part in ("--hiveconf", f"hive.{key}={value}")
            ),
        ]

    def _spawn(self, command, **options):
        environment = {
            **os.environ,
            "SPARK_HOME": str(self._home),
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_SCALA_VERSION": "2.13",
            "SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false",
            "PYSPARK_PYTHON": sys.executable,
            "JAVA_TOOL_OPTIONS": " ".join(_JAVA_OPTIONS),
        }
        return super()._spawn(command, env=environment, **options)
