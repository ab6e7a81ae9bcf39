import pytest
from hypothesis import given
from hypothesis import strategies as st

import etl
from etl.demo import Response
from etl.weather import LocateCity, WeatherReport
from etl.weather.places import Match, Place, choose
from tests.support.running import attempt, build

MATCHES = [
    Match(Place("Paris", 48.9, 2.3), "FR", "France", ("Île-de-France", "Paris")),
    Match(Place("Paris", 33.7, -95.6), "US", "United States", ("Texas", "Lamar")),
    Match(Place("Paris", 36.3, -88.3), "US", "United States", ("Tennessee", "Henry")),
    Match(Place("Parish", 52.0, -1.0), "GB", "United Kingdom", ("England",)),
]


@pytest.mark.parametrize(
    ("city", "name"),
    [
        ("Paris", "Paris"),
        ("paris,fr", "Paris"),
        ("Paris, ile de france", "Paris"),
        ("Paris, U.S.A.", "Paris, Texas, US"),
        ("Paris, united states,", "Paris, Texas, US"),
        ("Paris, Tennessee, US", "Paris, Tennessee, US"),
        ("Parish, UK", "Parish"),
        ("Paris, TX", "Paris, Texas, US"),
        ("Paris, tn, USA", "Paris, Tennessee, US"),
    ],
)
def test_areas_choose_among_namesakes(city, name):
    assert choose(city, MATCHES)[0].city == name


@pytest.mark.parametrize("city", ["Paris, DE", "Paris, UK", "Paris, NY", "Paris, Texas, FR"])
def test_an_area_without_the_place_lists_the_choices(city):
    with pytest.raises(etl.EtlError, match="Paris, Île-de-France, FR; Paris, Texas, US"):
        choose(city, MATCHES)


def matches(*places):
    countries = {"US": "United States", "CA": "Canada", "DE": "Germany", "GB": "United Kingdom"}
    return [
        Match(Place(name, nth, 0), code, countries[code], (region,))
        for nth, (name, region, code) in enumerate(place.split(", ") for place in places)
    ]


DOVERS = matches("Dover, England, GB", "Doveren, Rhineland, DE", "Dover, Delaware, US")
RICHMONDS = matches(
    "Richmond Hill, Ontario, CA", "Richmond, British Columbia, CA", "Richmond, California, US"
)


@pytest.mark.parametrize(
    ("city", "found", "area"),
    [
        ("Dover, DE", DOVERS, "Delaware, United States"),
        ("Doveren, DE", DOVERS[1:2], "Rhineland, Germany"),
        ("Richmond, CA, US", RICHMONDS, "California, United States"),
        ("Richmond, British Columbia, CA", RICHMONDS, "British Columbia, Canada"),
        ("Richmond, CA", RICHMONDS[::2], "California, United States"),
        ("Richmond, CA", RICHMONDS[1:2], "British Columbia, Canada"),
    ],
)
def test_two_letters_are_the_state_or_the_country_that_has_the_place(city, found, area):
    assert choose(city, found)[1] == area


def test_two_letters_that_fit_a_state_and_a_country_are_asked_about():
    with pytest.raises(etl.EtlError, match="could be in a US state or in a country") as refused:
        choose("Richmond, CA", RICHMONDS)
    offered = str(refused.value).split('"')[3::2]
    assert [choose(city, RICHMONDS)[0].latitude for city in offered] == [1, 2]


def test_a_common_name_is_looked_up_again_with_its_state(service):
    row = {"name": "Dover", "latitude": 1, "longitude": 2, "country_code": "US"}
    for name, reply in {
        "Dover": {"results": [row | {"admin1": "Ohio"}] * 100},
        "Dover, DE": {"generationtime_ms": 1},
        "Dover, Delaware": {"results": [row | {"admin1": "Delaware", "latitude": 39}]},
    }.items():
        service.replace("/v1/search", Response.json(reply), name=name)
    build(LocateCity("Dover, DE"))
    assert LocateCity("Dover, DE").chosen()[0] == Place("Dover, Delaware, US", 39, 2)


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("45.650, 13.78", Place("45.65,13.78", 45.65, 13.78)),
        (" Home=-0.0,+100 ", Place("Home", 0, 100)),
        ("Paris, Texas @ 33.7,-95.6", Place("Paris, Texas", 33.7, -95.6)),
        ("Paris, US", None),
        ("3000", None),
    ],
)
def test_coordinates_need_no_look_up(text, place):
    assert Place.parse(text) == place


@given(st.text(max_size=20).map(str.strip), st.floats(-90, 90), st.floats(-180, 180))
def test_a_place_survives_being_a_parameter(name, latitude, longitude):
    place = Place.at(name, latitude, longitude)
    assert Place.parse(str(place)) == place


def test_a_common_name_is_looked_up_again_with_its_area(service):
    def found(country, count):
        row = {"name": "San José", "longitude": 1, "country_code": country}
        return Response.json(
            {"results": [row | {"latitude": n / 2 + count / 10} for n in range(count)]}
        )

    service.replace("/v1/search", found("MX", 100), name="San Jose")
    service.replace("/v1/search", found("UY", 1), name="San Jose, UY")
    build(LocateCity("San Jose, UY"))
    assert LocateCity("San Jose, UY").chosen()[0] == Place("San José, UY", 0.1, 1)


def test_a_coordinate_that_the_geocoder_leaves_out_is_zero(service):
    rows = [{"name": "Tema", "latitude": 5.6}, {"name": "Temara", "longitude": 30.1}]
    service.replace("/v1/search", Response.json({"results": rows}))
    build(LocateCity("Tema"))
    assert LocateCity("Tema").chosen()[0] == Place("Tema", 5.6, 0)


def test_spellings_of_one_place_share_its_rows_and_namesakes_stay_apart(service, sql):
    build(WeatherReport(cities=["Zurich", "Zürich", "47.370,8.54", "Paris", "Paris, US"]))
    build(WeatherReport(cities=["Home @ 47.37,8.54"]))
    build(WeatherReport(cities=["zurich, CH"]))
    assert service.counts()["archive"] == 3
    assert sorted(sql("SELECT city, area FROM weather_places")) == [
        ("Paris", "Île-de-France, France"),
        ("Paris, Texas, US", "Texas, United States"),
        ("Zurich", "Canton of Zurich, Switzerland"),
    ]
    for table, one in [
        ("weather_daily", "\"day\" = '2021-01-01'"),
        ("weather_hot_days", '"year" = 2021'),
        ("weather_hottest_day", "1 = 1"),
        ("weather_current", "1 = 1"),
    ]:
        cities = sorted(sql(f"SELECT city FROM {table} WHERE {one}"))
        assert cities == [("Paris",), ("Paris, Texas, US",), ("Zurich",)]


def test_bad_cities_fail_the_run_by_name_and_the_others_load(service, sql):
    name = "O'Neill {0} $x"
    service.replace("/v1/archive", Response(b"oops", 500), latitude="47.56")
    task = WeatherReport(cities=["Atlantis", "Basel", "Pole @ 95,0", "Paris, DE", f"{name} @ 1,2"])
    result = attempt(task)
    assert not result.ok
    for text in (result.error, task.output()["text"].read_text().partition("Not up to date")[2]):
        assert all(word in text for word in ("Atlantis", "Basel", "not on the globe", "Paris, DE"))
    assert sql("SELECT DISTINCT city FROM weather_hot_days") == [(name,)]
    assert sql("SELECT city FROM weather_current ORDER BY 1") == [("Basel",), (name,)]

    service.faults.clear()
    service.taken()
    assert "Basel" not in attempt(task).error
    assert service.counts() == {"search": 1, "archive": 1}


def test_no_report_is_written_when_no_city_loads(service):
    task = WeatherReport(cities=["Atlantis"])
    assert 'No place is called "Atlantis"' in attempt(task).error
    assert not task.output()["text"].exists()


def test_a_city_with_no_name_is_not_blamed_on_the_service(service):
    assert "One of the cities has no name" in attempt(WeatherReport(cities=[" , US"])).error
    assert "search" not in service.counts()


def test_a_list_that_lost_its_quotes_to_the_shell_gets_an_example():
    with pytest.raises(etl.EtlError, match="is not a JSON list"):
        WeatherReport.cities.parse("[Bern, Basel]")
