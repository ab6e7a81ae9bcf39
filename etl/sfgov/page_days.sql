-- Every day that has cases, with the number of those in the chosen category and neighbourhood.
SELECT
    CAST(opened_at AS DATE) AS "day",
    sum(
        CASE
            WHEN
                ($category IS NULL OR category = $category)
                AND ($neighbourhood IS NULL OR neighbourhood = $neighbourhood)
                THEN 1
            ELSE 0
        END
    ) AS cases
FROM cases
WHERE opened_at IS NOT NULL
GROUP BY 1
ORDER BY 1
