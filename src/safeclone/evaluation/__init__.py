"""Closed-loop evidence: banks, statistics, stress tests."""
