-- Like hottest_day.sql, for any year. It runs in the warehouse, so it uses only standard SQL.
SELECT place_id, "day", temperature_max_c, days_with_data
FROM (
    SELECT
        place_id,
        "day",
        temperature_max_c,
        count(*) OVER (PARTITION BY place_id) AS days_with_data,
        row_number() OVER (PARTITION BY place_id ORDER BY temperature_max_c DESC, "day") AS nth
    FROM weather_daily
    WHERE "day" BETWEEN $first AND $last AND temperature_max_c IS NOT NULL
) AS days
WHERE nth = 1
ORDER BY 1
