WITH months AS (
    SELECT
        *,
        year(month_start)::INTEGER AS year,
        (year(month_start) // 10 * 10)::INTEGER AS decade
    FROM staged
)
SELECT
    *,
    -- A sum of doubles depends on the order in which threads add them.
    avg(land_average_c::DECIMAL(18, 12)) OVER (PARTITION BY year) AS year_average_c,
    avg(land_average_c::DECIMAL(18, 12)) OVER (PARTITION BY decade) AS decade_average_c,
    avg(land_average_c::DECIMAL(18, 12))
        OVER (PARTITION BY month(month_start)) AS calendar_month_average_c,
    -- A year that lacks its summer looks cold, so each mean comes with its count.
    count(land_average_c) OVER (PARTITION BY year)::INTEGER AS year_months_with_data,
    count(land_average_c) OVER (PARTITION BY decade)::INTEGER AS decade_months_with_data
FROM months
ORDER BY month_start
