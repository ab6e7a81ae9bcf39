SELECT
    category,
    neighbourhood,
    count(*) AS cases,
    sum(CASE WHEN status = 'Closed' THEN 1 ELSE 0 END) AS closed
FROM cases
GROUP BY 1, 2
ORDER BY 1, 2
