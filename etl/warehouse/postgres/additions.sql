-- All that users have attached to a table or to its partitions.
-- Each row has a description, the columns that the object needs, and the statements that create it
-- again after one of those is retyped, or NULL if that cannot be done.
WITH RECURSIVE family AS (
    SELECT $table::regclass::oid AS oid
    UNION ALL
    SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = family.oid
    JOIN pg_class c ON c.oid = inhrelid AND c.relispartition
),
tables AS (
    SELECT c.* FROM pg_class c JOIN family USING (oid)
),
dependents AS (
    SELECT d.classid, d.objid, array_remove(array_agg(DISTINCT a.attname::text), NULL) AS columns
    FROM pg_depend d
    LEFT JOIN pg_attribute a ON (a.attrelid, a.attnum) = (d.refobjid, d.refobjsubid)
    WHERE d.deptype IN ('n', 'a')
        AND ((d.refclassid = 'pg_class'::regclass AND d.refobjid IN (SELECT oid FROM tables))
            OR (d.refclassid = 'pg_type'::regclass AND d.refobjid IN (SELECT reltype FROM tables)))
        -- A default goes with its column, and is listed below.
        AND NOT (d.classid = 'pg_attrdef'::regclass AND d.deptype = 'a')
    GROUP BY d.classid, d.objid
)
SELECT
    regexp_replace(pg_describe_object(d.classid, d.objid, 0), '^rule _RETURN on ', ''),
    d.columns,
    CASE
        WHEN NOT i.indisreplident THEN concat_ws(';',
            replace(pg_get_indexdef(d.objid), ' ON ONLY ', ' ON '),
            format('COMMENT ON INDEX %s IS %L', d.objid::regclass, obj_description(d.objid, 'pg_class')))
        WHEN k.conrelid IN (SELECT oid FROM tables) AND k.confrelid NOT IN (SELECT oid FROM tables)
        THEN format('ALTER TABLE %1$s ADD CONSTRAINT %2$I %3$s; COMMENT ON CONSTRAINT %2$I ON %1$s IS %4$L',
            k.conrelid::regclass, k.conname, pg_get_constraintdef(k.oid), obj_description(k.oid, 'pg_constraint'))
    END
FROM dependents d
LEFT JOIN pg_class c ON d.classid = 'pg_class'::regclass AND c.oid = d.objid
LEFT JOIN pg_index i ON i.indexrelid = c.oid
LEFT JOIN pg_constraint k ON d.classid = 'pg_constraint'::regclass AND k.oid = d.objid
-- Not what etl made, nor a partition's copy of what the table has. NOT NULL is listed below.
WHERE NOT coalesce(c.relispartition OR starts_with(c.relname, '_etl_'), false)
    AND NOT coalesce(k.conname = '_etl_mark' OR k.conparentid <> 0 OR k.coninhcount > 0 OR k.contype = 'n', false)

UNION ALL
SELECT format('%s of %s', setting, t.relname), '{}', NULL
FROM tables t, LATERAL (VALUES
    ('grants', t.relacl IS NOT NULL),
    ('row-level security', t.relrowsecurity OR t.relforcerowsecurity),
    ('owner', pg_get_userbyid(t.relowner) <> current_user),
    ('storage settings', t.reloptions IS NOT NULL OR t.reltablespace <> 0 OR t.relpersistence <> 'p'),
    ('comment', obj_description(t.oid, 'pg_class') !~ '^etl:\w+ \{[^}]*\}$'),
    ('parent', NOT t.relispartition AND t.oid IN (SELECT inhrelid FROM pg_inherits)),
    ('security label', t.oid IN (SELECT objoid FROM pg_seclabel)),
    ('publication', (current_schema(), t.relname) IN (SELECT schemaname, tablename FROM pg_publication_tables))
) AS settings (setting, is_set)
WHERE is_set

UNION ALL
SELECT format('comment, default, grants or settings of the column %s', a.attname), '{}', NULL
FROM pg_attribute a
WHERE a.attrelid = $table::regclass AND a.attnum > 0 AND NOT a.attisdropped
    AND (a.attnotnull OR a.atthasdef OR a.attacl IS NOT NULL
        OR a.attoptions::text LIKE '%n_distinct%'
        OR a.attstattarget >= 0 OR col_description(a.attrelid, a.attnum) IS NOT NULL)
