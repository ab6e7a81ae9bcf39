-- The rows that medians are taken of, which MySQL cannot do itself.
SELECT opened_at, closed_at, status, category, neighbourhood
FROM cases
WHERE status = 'Closed'
