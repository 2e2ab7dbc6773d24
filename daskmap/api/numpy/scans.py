"""Running sums and products, and differences."""
