"""Tasks, targets, receipts and settings: all that a pipeline stands on."""
