"""Shows plans, runs, calibrations and diagnoses to people, as text and as HTML."""
