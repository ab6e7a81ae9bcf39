SELECT
    date_trunc('month', dt)::DATE AS month_start,
    LandAverageTemperature AS land_average_c,
    LandAverageTemperatureUncertainty AS land_uncertainty_c
FROM source
ORDER BY month_start
