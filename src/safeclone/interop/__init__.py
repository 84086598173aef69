"""Models and data from other libraries."""
