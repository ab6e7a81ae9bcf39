SELECT country, count(DISTINCT order_id) AS orders, sum(amount) AS revenue
FROM sales
GROUP BY country
