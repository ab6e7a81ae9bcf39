"""The lowest layer: the run and its events, settings, receipts, and tracking what tasks read."""
