-- Each line of a paid order, with the country that its customer lived in at the time.
SELECT
    o.id AS order_id,
    i._position AS line,
    CAST(o.placed_at AS DATE) AS day,
    o.customer_id,
    c.country,
    i.sku,
    i.quantity,
    i.quantity * i.price AS amount
FROM orders o
JOIN order_items i ON i._parent_id = o.id
LEFT JOIN customers c
    ON c.id = o.customer_id
    AND c.valid_from <= o.placed_at
    AND (o.placed_at < c.valid_to OR c.valid_to IS NULL)
WHERE o.status = 'paid'
