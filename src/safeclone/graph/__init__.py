"""Functions traced into a portable graph."""
