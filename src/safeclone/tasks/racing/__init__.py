"""Autonomous racing."""
