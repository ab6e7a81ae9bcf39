SELECT $city AS city, day, temperature_max_c
FROM days
