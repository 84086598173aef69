"""Controllers to imitate."""
