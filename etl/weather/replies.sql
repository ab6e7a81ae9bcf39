-- One row for each day of each reply from the archive.
SELECT
    $folder || parse_filename(filename) AS batch,
    generate_subscripts(daily.time, 1) AS position,
    unnest(daily.time) AS day,
    unnest(daily.temperature_2m_max) AS temperature_max_c
FROM read_json(
    $files,
    filename = true,
    hive_partitioning = false,
    columns = struct_pack(daily := 'STRUCT(time DATE[], temperature_2m_max DOUBLE[])')
)
