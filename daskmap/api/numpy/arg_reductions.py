"""Where the largest and the smallest elements are."""
