"""The data folder: files with receipts, raw editions and batches, and locks."""
