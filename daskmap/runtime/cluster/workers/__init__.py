"""Sets workers up, and finds out what devices they are."""
