"""Invented 311 cases and contract notices, on a loopback Socrata portal."""

import contextlib
import json
import random
from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path

from etl.demo import serving
from etl.sfgov import SfgovReport
from etl.sfgov.demo_portal import Dataset, Portal, Row, timestamp

ORDER = 3

CASES, CONTRACTS = "vw6y-z8j6", "pv99-gzft"
CASE_COLUMNS = {
    "service_request_id": ("CaseID", "number"),
    "requested_datetime": ("Opened", "calendar_date"),
    "closed_date": ("Closed", "calendar_date"),
    "updated_datetime": ("Updated", "calendar_date"),
    "status_description": ("Status", "text"),
    "status_notes": ("Status Notes", "text"),
    "agency_responsible": ("Responsible Agency", "text"),
    "service_name": ("Category", "text"),
    "service_subtype": ("Request Type", "text"),
    "service_details": ("Request Details", "text"),
    "address": ("Address", "text"),
    "street": ("Street", "text"),
    "supervisor_district": ("Supervisor District", "number"),
    "neighborhoods_sffind_boundaries": ("Neighborhood", "text"),
    "police_district": ("Police District", "text"),
    "lat": ("Latitude", "number"),
    "long": ("Longitude", "number"),
    "point": ("Point", "location"),
    "source": ("Source", "text"),
    "media_url": ("Media URL", "url"),
}
CONTRACT_COLUMNS = {
    "docusignid": ("DocuSign ID", "text"),
    "publicurl": ("Public URL", "url"),
    "filingtype": ("Filing Type", "text"),
    "cityagencyname": ("City Agency Name", "text"),
    "natureofcontract": ("Nature of Contract", "text"),
    "datesigned": ("Date Signed", "calendar_date"),
}
# Each with its share of cases, its agency, the usual hours to close, and its request types.
_CATEGORIES = {
    "Street and Sidewalk Cleaning": (36, "Public Works", 14, "Bulky Items,Loose Garbage,Glass"),
    "Parking Enforcement": (17, "Transport", 2, "Blocked Driveway,Double Parking"),
    "Graffiti": (15, "Public Works", 70, "On a Building,On a Pole,On a Bus Shelter"),
    "Noise Report": (8, "Police", 5, "Construction,Amplified Sound"),
    "Tree Maintenance": (7, "Urban Forestry", 190, "Overgrown Tree,Fallen Branch"),
    "Street Defects": (6, "Public Works", 96, "Pothole,Missing Cover"),
    "Streetlights": (6, "Utilities", 130, "Light Out,Flickering"),
    "Sewer Issues": (5, "Utilities", 20, "Blocked Drain,Flooding"),
}
_NEIGHBOURHOODS = [
    "Foghorn Flats",
    "Old Cannery",
    "Lantern Hill",
    "Ferry Landing",
    "Cypress Row",
    "Dune Park",
    "Signal Heights",
    "Ropewalk",
    "Pelican Basin",
    "Windmill Valley",
    "Quarry Steps",
    "Cañada Verde",
]
_STREETS = [
    "ANCHOR ST",
    "BUOY AVE",
    "CABLE ST",
    "DRIFTWOOD WAY",
    "EGRET ST",
    "FATHOM BLVD",
    "GULL LN",
]
_NO_ADDRESS = json.dumps(dict.fromkeys(["address", "city", "state", "zip"], ""))


@contextlib.contextmanager
def serve(folder: Path) -> Iterator[dict[str, object]]:
    portal = Portal({CASES: _cases(datetime.now(UTC).date()), CONTRACTS: _contracts()})
    with serving(portal, folder) as url:
        yield {"url": url, "pause_seconds": 0}


def results() -> str:
    return SfgovReport().output()["text"].read_text()


def case(number: int, opened: datetime, now: datetime) -> Row:
    """A case as the portal shows it at `now`. The same number always takes the same course."""
    dice = random.Random(number)
    [category] = dice.choices([*_CATEGORIES], [share for share, *_ in _CATEGORIES.values()])
    _, agency, hours, kinds = _CATEGORIES[category]
    [area] = dice.choices(range(12), [1 / (rank + 2) for rank in range(12)])
    closed = opened + timedelta(minutes=round(60 * hours * dice.lognormvariate(area / 20, 0.9)))
    is_closed, is_placed = closed < now, dice.random() > 0.02
    lat = f"{37.72 + area % 4 * 0.02 + dice.random() / 50:.7f}" if is_placed else "0.000000000000"
    long = f"{-122.49 + area // 4 * 0.03 + dice.random() / 33:.6f}" if is_placed else lat
    street = dice.choice(_STREETS)
    return {
        "service_request_id": str(number),
        "requested_datetime": timestamp(opened),
        "closed_date": timestamp(closed) if is_closed else None,
        "updated_datetime": timestamp(closed if is_closed else opened),
        "status_description": "Closed" if is_closed else "Open",
        "status_notes": 'Case Resolved\nCrew notes: "done"' if is_closed else "Accepted",
        "agency_responsible": agency,
        "service_name": category,
        "service_subtype": dice.choice(kinds.split(",")),
        "service_details": dice.choice(["Near the corner", "Mid-block", "By the bus stop"]),
        "address": f"{dice.randint(1, 1999)} {street}" if is_placed else "No specific address",
        "street": street if is_placed else None,
        "supervisor_district": str(area % 11 + 1) if is_placed else None,
        "neighborhoods_sffind_boundaries": _NEIGHBOURHOODS[area] if is_placed else None,
        "police_district": ["HARBOR", "HILLS", "DUNES"][area // 4] if is_placed else None,
        "lat": lat,
        "long": long,
        "point": {"latitude": lat, "longitude": long, "human_address": _NO_ADDRESS},
        "source": dice.choice(["Mobile", "Mobile", "Phone", "Web"]),
        "media_url": {"url": f"https://photos.example/{number}"} if number % 3 == 0 else None,
    }


def _cases(today: date) -> Dataset:
    dataset = Dataset(CASE_COLUMNS)
    midnight = datetime.combine(today, time(), UTC)
    for day in (midnight - timedelta(ago) for ago in range(32, 0, -1)):
        dice = random.Random(day.toordinal())
        for nth in range(dice.randint(55, 75) if day.weekday() > 4 else dice.randint(85, 115)):
            opened = day + timedelta(minutes=int(dice.triangular(0, 1439, 660)))
            row = case(day.toordinal() % 10_000 * 1000 + nth, opened, midnight)
            updated = datetime.fromisoformat(row["updated_datetime"] + "Z")
            # A few bad rows, so that there is a quarantine to look at.
            if nth == 0 and day.toordinal() % 8 == 0:
                row["status_description"] = "Clsoed"
            if nth == 1 and day.toordinal() % 15 == 0:
                row["service_request_id"] = None
            dataset.insert([row], updated)
    return dataset


def _contracts() -> Dataset:
    dataset, dice = Dataset(CONTRACT_COLUMNS), random.Random(0)
    agencies = sorted({agency for _, agency, *_ in _CATEGORIES.values()})
    rows = (
        {
            "docusignid": f"{dice.getrandbits(64):016x}",
            "publicurl": {"url": f"https://filings.example/{number}", "description": "Filing"},
            "filingtype": "Amendment" if number % 7 == 0 else "Original",
            "cityagencyname": dice.choice(agencies),
            "natureofcontract": dice.choice(["Road repair", "Tree care", "Fleet charging"]),
            "datesigned": timestamp(datetime(2024, 1, 2) + timedelta(5 * number)),
        }
        for number in range(120)
    )
    dataset.insert(rows, datetime(2025, 9, 1, tzinfo=UTC))
    return dataset
