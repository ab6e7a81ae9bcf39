-- One row for each group and day. This runs in the warehouse, so it keeps to common SQL.
SELECT
    "day",
    fingerprint,
    count(*) AS occurrence,
    min(occurred_at) AS first_seen,
    max(occurred_at) AS last_seen,
    min("day") OVER (PARTITION BY fingerprint) = "day" AS is_new,
    min(event_id) AS event_id,
    sum(checksum) AS checksum
FROM log_errors
WHERE "day" IS NOT NULL
GROUP BY "day", fingerprint
