"""Clients and readers that bring outside data in."""
