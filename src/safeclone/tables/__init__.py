"""The one reader of text tables: tracks, logs and starts, as people and spreadsheets save them."""

from safeclone.tables.header import MissingColumns, match_columns
from safeclone.tables.reader import MAX_BYTES, Table, read_columns, read_table

__all__ = ["MAX_BYTES", "MissingColumns", "Table", "match_columns", "read_columns", "read_table"]
