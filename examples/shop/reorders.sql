-- The products with less in stock than was sold in the $days_of_cover days before the count.
SELECT
    k.sku,
    k.quantity AS in_stock,
    sum(s.quantity) - k.quantity AS to_order
FROM stock k
JOIN sales s
    ON s.sku = k.sku
    AND s.day <= k.counted_on
    AND s.day > k.counted_on - CAST($days_of_cover AS INTEGER)
GROUP BY k.sku, k.quantity
HAVING sum(s.quantity) > k.quantity
