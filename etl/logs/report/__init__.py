"""The daily reports, the report of unread lines, and the alert."""
