SELECT order_id, amount, upper(state) AS state FROM source WHERE ordered_on = $day
