"""What everything else stands on: the run and its events, settings, receipts and observation."""
