"""The built-in pipelines, by the task that each ends in."""

BUILT_IN = {
    "mlb": "etl.mlb:WriteReport",
    "taxi": "etl.taxi:TaxiReport",
    "sfgov": "etl.sfgov:SfgovReport",
    "logs": "etl.logs:ErrorReport",
    "weather": "etl.weather:WeatherReport",
}
