"""The log for people. It is a child of Luigi's, so Luigi's logging settings apply to it."""

import logging

log = logging.getLogger("luigi-interface.etl")
