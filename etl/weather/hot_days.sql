-- The number of hot days in each year.
SELECT
    $city AS city,
    year(day)::INTEGER AS year,
    -- NULL, not 0, for a year with no data at all.
    sum((temperature_max_c >= $hot_day)::INTEGER)::INTEGER AS hot_days,
    count(temperature_max_c)::INTEGER AS days_with_data,
    count(temperature_max_c) < dayofyear(make_date(year(day), 12, 31)) AS is_partial,
    $hot_day AS threshold_c
FROM days
GROUP BY year(day)
ORDER BY year
