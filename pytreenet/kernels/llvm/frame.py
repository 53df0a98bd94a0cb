"""The structures of XLA's foreign function interface (`xla/ffi/api/c_api.h`) that we touch.

Each is described only as far as its last field that we use. Python creates no instance:
`runtime` only takes the fields' offsets from here. `target.py` lists the versions that have this
layout.
"""

from ctypes import Structure, c_int, c_int64, c_size_t, c_void_p

MAJOR, MINOR = 0, 3  # Our handlers declare this version of the interface.
METADATA_EXTENSION = 1
INTERNAL_ERROR = 13

_HEADER = ("struct_size", c_size_t), ("extension_start", c_void_p)


class Version(Structure):
    _fields_ = (*_HEADER, ("major", c_int), ("minor", c_int))


class Metadata(Structure):
    _fields_ = (("struct_size", c_size_t), ("version", Version))


class Extension(Structure):
    """With this on a call frame, XLA asks for the handler's version and runs nothing."""

    _fields_ = (
        ("struct_size", c_size_t),
        ("type", c_int),
        ("next", c_void_p),
        ("metadata", c_void_p),
    )


class Array(Structure):
    _fields_ = (*_HEADER, ("dtype", c_int), ("data", c_void_p))


class Arrays(Structure):
    _fields_ = (*_HEADER, ("count", c_int64), ("types", c_void_p), ("arrays", c_void_p))


class CallFrame(Structure):
    _fields_ = (
        *_HEADER,
        ("api", c_void_p),
        ("context", c_void_p),
        ("stage", c_int),
        ("arguments", Arrays),
        ("results", Arrays),
    )


class Api(Structure):
    """XLA's table of functions."""

    _fields_ = (
        *_HEADER,
        ("version", Version),
        ("internal", c_void_p),
        ("create_error", c_void_p),
        ("read_error", c_void_p),
        ("destroy_error", c_void_p),
        ("others", c_void_p * 8),
        ("schedule", c_void_p),
    )


class CreateError(Structure):
    _fields_ = (*_HEADER, ("message", c_void_p), ("code", c_int))


class DestroyError(Structure):
    _fields_ = (*_HEADER, ("error", c_void_p))


class Schedule(Structure):
    _fields_ = (*_HEADER, ("context", c_void_p), ("function", c_void_p), ("data", c_void_p))
