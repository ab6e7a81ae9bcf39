SELECT
    "day",
    sum(occurrence) AS errors,
    sum(checksum) AS of_all,
    sum(CASE WHEN is_new THEN checksum ELSE 0 END) AS of_new
FROM log_error_groups
GROUP BY "day"
ORDER BY "day"
