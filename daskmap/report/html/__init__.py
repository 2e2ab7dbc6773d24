"""Views for a notebook, in HTML and SVG alone. They take their text colour from the page, so they suit any theme."""
