"""Runs pipelines through their real clients, against invented data on loopback.

A pipeline gets a demo by having a module `demo`, which may use the names here: see `session.py`.
"""

from etl.demo.server import Request, Response, Server, on_usual_port, serving

__all__ = ["Request", "Response", "Server", "on_usual_port", "serving"]
