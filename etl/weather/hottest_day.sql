SELECT
    {city} AS city,
    {year}::INTEGER AS year,
    day,
    temperature_max_c,
    count(*) OVER ()::INTEGER AS days_with_data,
    count(*) OVER () < dayofyear(make_date({year}, 12, 31)) AS is_partial
FROM {source}
WHERE year(day) = {year} AND temperature_max_c IS NOT NULL
ORDER BY temperature_max_c DESC, day
LIMIT 1
