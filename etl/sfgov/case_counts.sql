-- Cases by one grouping, `name`, over the view `cases`.
SELECT
    name,
    count(*) AS cases,
    count(*) FILTER (is_closed) AS closed,
    -- A reopened case keeps its old closing date, and a few are closed before they were opened.
    round(median(hours) FILTER (is_closed AND hours >= 0), 1) AS median_hours_to_close
FROM (
    SELECT
        CASE $grouping
            WHEN 'day' THEN CAST(opened_at AS DATE)::TEXT
            WHEN 'category' THEN category
            WHEN 'neighbourhood' THEN neighbourhood
        END AS name,
        status = 'Closed' AS is_closed,
        epoch(closed_at - opened_at) / 3600 AS hours
    FROM cases
)
GROUP BY name
ORDER BY if($grouping = 'day', 0, count(*)) DESC, name
