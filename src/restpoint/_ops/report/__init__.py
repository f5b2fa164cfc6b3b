"""A run at a glance: as rows for a listing, and as one HTML page."""
