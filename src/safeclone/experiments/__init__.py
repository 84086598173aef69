"""The papers' tables, figures and toys."""
