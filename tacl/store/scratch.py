"""SQLite tables of pieces, so that a million files need little memory."""

import sqlite3

import msgspec

from tacl.sources.pieces import Piece

Database = sqlite3.Connection

COLUMNS = ", ".join(f'"{name}"' for name in Piece.__struct_fields__)
SLOTS = ", ".join("?" * len(Piece.__struct_fields__))
AMOUNT = 'count(DISTINCT path), ifnull(sum(rows_through - rows_before), 0), ifnull(sum("end" - start), 0)'

_encoder = msgspec.msgpack.Encoder()
decode_piece = msgspec.msgpack.Decoder(Piece).decode


def encode_piece(piece: Piece) -> bytearray:
    """A piece as one column's value. sqlite3 binds a bytearray faster than bytes, for which it seeks an adapter."""
    _encoder.encode_into(piece, encoded := bytearray())
    return encoded


def scratch_database(schema: str) -> Database:
    """A new, temporary SQLite database. What does not fit in its cache goes to an anonymous file."""
    database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
    # Nothing outlives the connection, so one transaction that never ends is the quickest.
    database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -32000; {schema}; BEGIN")
    return database
