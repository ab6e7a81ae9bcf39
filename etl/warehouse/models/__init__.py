"""SQL models: tables that the warehouse computes from its other tables."""
