SELECT day, count(DISTINCT order_id) AS orders, sum(amount) AS revenue
FROM sales
GROUP BY day
