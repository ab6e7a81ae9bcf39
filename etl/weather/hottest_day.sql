-- The hottest day of the birth year. The earliest wins a tie.
SELECT
    $city AS city,
    $birth_year::INTEGER AS year,
    day,
    temperature_max_c,
    count(*) OVER ()::INTEGER AS days_with_data,
    count(*) OVER () < dayofyear(make_date($birth_year, 12, 31)) AS is_partial
FROM days
WHERE year(day) = $birth_year AND temperature_max_c IS NOT NULL
ORDER BY temperature_max_c DESC, day
LIMIT 1
