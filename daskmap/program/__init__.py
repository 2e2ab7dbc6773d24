"""What to compute: boxes, accesses, Ops, and the Program that joins them."""
