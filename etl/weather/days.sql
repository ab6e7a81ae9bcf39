-- The unsettled end is fetched many times. For each day the newest value counts, and a gap in a
-- later reply does not erase it. Batches are named in the order that they were fetched.
SELECT
    day,
    temperature_max_c,
    batch AS _file,
    position AS _row
FROM source
WHERE day >= $start
QUALIFY row_number() OVER (PARTITION BY day ORDER BY temperature_max_c IS NULL, batch DESC) = 1
ORDER BY day
