"""Only what old pickles need."""
