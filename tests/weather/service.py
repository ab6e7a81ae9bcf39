"""The demo's Open-Meteo, with the free service's weights and limits, and faults to order."""

import json
import threading
import time
from collections import Counter
from datetime import date

from etl.demo import Response
from etl.weather import demo as weather
from etl.weather.free_limits import SECONDS

LIMITS = {"minute": ("Minutely", 600), "hour": ("Hourly", 5_000), "day": ("Daily", 10_000)}


class OpenMeteo:
    def __init__(self):
        self.used = Counter()
        self.refusals = []
        self.most_at_once = 0
        # Each takes the request and the reply, and returns another reply or None.
        self.faults = []
        self._log = []
        self._running = 0
        self._lock = threading.Lock()

    def __call__(self, request):
        self._log.append(request)
        if not request.path.startswith("/v1/"):
            return self._answer(request)
        if "X-Api-Key" not in request.headers:
            for period, (word, limit) in LIMITS.items():
                if self.used[self.window(period)] >= limit:
                    self.refusals.append(word)
                    return weather.refusal(f"{word} API request limit exceeded.", 429)
        with self._lock:
            self._running += 1
            self.most_at_once = max(self.most_at_once, self._running)
        response = self._answer(request)
        with self._lock:
            self._running -= 1
            for period in LIMITS:
                self.used[self.window(period)] += cost(request) if response.status == 200 else 1
        return response

    def _answer(self, request):
        response = weather.open_meteo(request)
        for fault in self.faults:
            response = fault(request, response) or response
        return response

    def window(self, period):
        return period, time.time() // SECONDS[period]

    def taken(self):
        """The requests since the last call."""
        taken, self._log = self._log, []
        return taken

    def counts(self):
        return dict(Counter(request.path.rpartition("/")[2] for request in self.taken()))

    def ranges(self):
        archive = [request.query for request in self.taken() if request.path == "/v1/archive"]
        return [(query["start_date"], query["end_date"]) for query in archive]

    def maxima(self, change):
        """Serve `change(day, usual maximum)` as each day's maximum."""

        def fault(request, response):
            if request.path != "/v1/archive":
                return None
            reply = json.loads(response.body)
            daily = reply["daily"]
            daily["temperature_2m_max"] = [*map(change, daily["time"], daily["temperature_2m_max"])]
            return Response.json(reply)

        self.faults.append(fault)

    def replace(self, path, response, times=1_000, **query):
        left = iter(range(times, 0, -1))

        def fault(request, _):
            wanted = request.path == path and query.items() <= request.query.items()
            return response if wanted and next(left, 0) else None

        self.faults.append(fault)


def cost(request):
    if request.path != "/v1/archive":
        return 1
    start, end = (date.fromisoformat(request.query[key]) for key in ("start_date", "end_date"))
    variables = len(request.query["daily"].split(",")) * len(request.query["models"].split(","))
    return max(1, variables / 10 * max(1, ((end - start).days + 1) / 14))
