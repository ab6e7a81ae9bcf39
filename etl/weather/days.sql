-- One row for each day, from the rows of replies.sql.
WITH replies AS (
    -- With `_file` and `_row`, the quarantine names the reply that a bad day came in.
    SELECT day, temperature_max_c, batch AS _file, position AS _row
    FROM source
)
SELECT $city AS city, *
FROM replies
WHERE day >= $start
-- Recent days are fetched many times. Keep each day's newest value that is not NULL.
-- The names of batches sort in the order in which they were fetched.
QUALIFY row_number() OVER (PARTITION BY day ORDER BY temperature_max_c IS NULL, _file DESC) = 1
ORDER BY day
