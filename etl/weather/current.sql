-- One row for each reply with the current weather.
SELECT
    $city AS city,
    current.time::TIMESTAMP - to_seconds(utc_offset_seconds) AS observed_at,
    current.time::TIMESTAMP AS local_time,
    current.temperature_2m AS temperature_c,
    current.wind_speed_10m AS wind_speed_kmh,
    current.wind_direction_10m AS wind_direction_degrees,
    current.weather_code,
    filename AS _file
FROM read_json(
    $files,
    filename = true,
    hive_partitioning = false,
    columns = struct_pack(
        utc_offset_seconds := 'INTEGER',
        current := 'STRUCT(time VARCHAR, temperature_2m DOUBLE, wind_speed_10m DOUBLE,
            wind_direction_10m DOUBLE, weather_code INTEGER)'
    )
)
