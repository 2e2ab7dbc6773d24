"""Views of a Schedule for people, and for files."""
