-- Each group on each day, named by that day's earliest message, as in error_stats.csv.
SELECT
    counts."day",
    counts.fingerprint,
    counts.occurrence,
    counts.first_seen,
    counts.last_seen,
    min(matches."error") AS "error",
    min(matches."exception") AS "exception"
FROM (
    SELECT
        "day",
        fingerprint,
        count(*) AS occurrence,
        min(occurred_at) AS first_seen,
        max(occurred_at) AS last_seen
    FROM matches
    GROUP BY 1, 2
) AS counts
JOIN matches ON matches.occurred_at = counts.first_seen AND matches.fingerprint = counts.fingerprint
GROUP BY 1, 2, 3, 4, 5
ORDER BY 1, 2
