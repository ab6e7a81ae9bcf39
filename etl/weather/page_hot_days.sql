-- Like hot_days.sql, for any threshold. It runs in the warehouse, so it uses only standard SQL.
SELECT
    place_id,
    CAST(EXTRACT(YEAR FROM "day") AS BIGINT) AS "year",
    -- NULL, not 0, for a year with no data at all.
    sum(
        CASE
            WHEN temperature_max_c >= $hot_day THEN 1
            WHEN temperature_max_c < $hot_day THEN 0
        END
    ) AS hot_days,
    count(temperature_max_c) AS days_with_data
FROM weather_daily
GROUP BY 1, 2
ORDER BY 1, 2
