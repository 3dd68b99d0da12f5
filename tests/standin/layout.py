"""The file that a fake machine's processes share. It mirrors driver/machine.h."""

import ctypes

MAX_DEVICES = 16
MAX_RULES = 1024


class Card(ctypes.Structure):
    _fields_ = (
        ("uuid", ctypes.c_uint8 * 16),
        ("capacity", ctypes.c_uint64),
        ("booked", ctypes.c_uint64),
        ("linked", ctypes.c_uint64),
        ("exclusive", ctypes.c_uint64),
    )


class Rule(ctypes.Structure):
    _fields_ = (
        ("function", ctypes.c_char * 64),
        ("pid", ctypes.c_int64),
        ("code", ctypes.c_int64),
        ("skip", ctypes.c_int64),
        ("times", ctypes.c_int64),
        ("calls", ctypes.c_int64),
        ("active", ctypes.c_int64),
    )


class Machine(ctypes.Structure):
    _fields_ = (
        ("poison", ctypes.c_uint64),
        ("context_bytes", ctypes.c_uint64),
        ("last_serial", ctypes.c_uint64),
        ("card_count", ctypes.c_uint64),
        ("rule_count", ctypes.c_uint64),
        ("cards", Card * MAX_DEVICES),
        ("rules", Rule * MAX_RULES),
    )
