-- Each product's latest count.
SELECT sku, quantity, counted_on
FROM stock_counts c
WHERE counted_on = (SELECT max(counted_on) FROM stock_counts WHERE sku = c.sku)
