"""Running pipelines for a year: plans, history, schedules and upkeep, over the receipts."""
