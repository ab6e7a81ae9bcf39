"""Operating pipelines: health, history, schedules, backfills, verification and pruning."""
