-- The present customers, with all that they have spent.
SELECT c.id AS customer_id, c.country, coalesce(sum(s.amount), 0) AS spent
FROM customers c
LEFT JOIN sales s ON s.customer_id = c.id
WHERE c.valid_to IS NULL
GROUP BY c.id, c.country
