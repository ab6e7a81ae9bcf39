SELECT
    occurred_at,
    filename,
    line,
    level,
    app,
    module,
    session_id,
    error,
    exception,
    fingerprint,
    source
FROM events
ORDER BY occurred_at, source, log, line, event_id
