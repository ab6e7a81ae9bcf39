WITH replies AS (
    -- A quarantined day is traced to the reply that it came in.
    SELECT day, temperature_max_c, batch AS _file, position AS _row
    FROM source
)
SELECT $city AS city, *
FROM replies
WHERE day >= $start
-- The unsettled end is fetched many times. For each day the newest value counts, and a gap in a
-- later reply does not erase it. Batches are named in the order that they were fetched.
QUALIFY row_number() OVER (PARTITION BY day ORDER BY temperature_max_c IS NULL, _file DESC) = 1
ORDER BY day
