"""The MySQL and MariaDB warehouse."""
