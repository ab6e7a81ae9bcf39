-- A group is shown by the first line of its day's earliest message.
WITH examples AS (
    SELECT
        day,
        fingerprint,
        min((occurred_at, split_part(error, chr(10), 1)))[2] AS error,
        min(exception) AS exception
    FROM events
    GROUP BY day, fingerprint
)

SELECT
    error,
    occurrence,
    first_seen,
    last_seen,
    is_new,
    exception,
    fingerprint,
    day
FROM examples
JOIN groups USING (day, fingerprint)
ORDER BY day, occurrence DESC, first_seen, error, fingerprint
