"""The candidate mappings of each step."""
