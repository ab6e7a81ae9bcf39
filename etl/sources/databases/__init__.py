"""Databases as sources, and the addresses and connections that the warehouses use too."""
