-- Masks each word in a report's messages that is a known session id, or looks like one.
WITH words AS (
    SELECT DISTINCT
        error,
        unnest(regexp_extract_all(error, '[\w+/%-]+(?:\.[\w+/%-]+)*={0,2}')) AS word
    FROM report
),

parts AS (
    SELECT error, word FROM words
    UNION
    SELECT error, unnest(regexp_extract_all(word, '[\w-]+')) FROM words
),

secrets AS (
    SELECT error, list(word ORDER BY length(word) DESC) AS secrets
    FROM parts
    WHERE word IN (SELECT session_id::VARCHAR FROM sessions)
        OR rtrim(word, '=') IN (SELECT session_id::VARCHAR FROM sessions)
        -- Base64 with its padding; a UUID; a long run of letters and digits in no order.
        OR (regexp_full_match(word, '[A-Za-z0-9+/]{10,}={1,2}') AND length(word) % 4 = 0
            AND regexp_matches(word, '[0-9+]|==|[A-Z]{2}'))
        OR regexp_full_match(word, '(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}')
        OR (regexp_full_match(word, '[A-Za-z0-9]{16,}')
            AND regexp_matches(word, '\d\D+\d.*\d|\d\d\D+\d'))
    GROUP BY error
)

SELECT report.* EXCLUDE (place) REPLACE (
    coalesce(
        list_reduce(secrets, lambda text, secret: replace(text, secret, '***'), error), error
    ) AS error
)
FROM report
LEFT JOIN secrets USING (error)
ORDER BY place
