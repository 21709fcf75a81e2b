"""The contract between an artifact's code and whatever calls it. It may grow, but never change.

    i32 onnxc_run(Call *call, byte *weights, Tensor *inputs, Tensor *outputs)

The code reads each input's data and shape. It fills in each output's shape, and leaves output n
in slot n. It returns 0, a `Status`, or the number of one of the artifact's failures, from 1.
"""

import ctypes
from enum import IntEnum

ENTRY = "onnxc_run"
SERVICES_VERSION = 1
MOST_THREADS = 256


class Status(IntEnum):
    OUT_OF_MEMORY = -1
    STOPPED = -2  # by a service, which knows why
    WRONG_SHAPE = -3


class Tensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("shape", ctypes.c_void_p))


class Call(ctypes.Structure):
    """Every service takes the call as its first argument. An optional one may be null."""

    _fields_ = (
        ("version", ctypes.c_int64),
        # The most that `parallel_for` uses. The code lowers it while a small kernel runs.
        ("threads", ctypes.c_int64),
        # The numbers for the {0} and {1} in a failure's message.
        ("details", ctypes.c_int64 * 2),
        # Belongs to the services.
        ("state", ctypes.c_void_p),
        # byte *(slot, bytes, kept): a slot's memory, aligned to 64, with its first bytes kept.
        ("reserve", ctypes.c_void_p),
        # i32 (kernel, arguments, tasks): calls i32 kernel(arguments, first, last, worker).
        ("parallel_for", ctypes.c_void_p),
        # i32 (): whether to stop. Optional; asked in each iteration of a loop.
        ("cancelled", ctypes.c_void_p),
        # i32 (step, arguments): whether to stop. Optional; called after each kernel.
        ("observe", ctypes.c_void_p),
        # i32 (step, Tensor *inputs, Tensor *outputs): whether to stop. Runs a Python step. An
        # output's shape arrives with -1 for each size that the step decides. Its data is the
        # service's, and lasts until the next step.
        ("python_step", ctypes.c_void_p),
        # `DeviceServices`, for an artifact that has code for a device.
        ("device", ctypes.c_void_p),
        # i64 *: how many seeded random draws all the calls of this model have made.
        ("draws", ctypes.c_void_p),
        # For the pool: the most threads that all running calls keep busy together.
        ("cores", ctypes.c_int64),
    )


class DeviceServices(ctypes.Structure):
    """With these, the weights and all tensors are at addresses in the device's memory.

    Each takes the call first, and returns nothing. It has succeeded if it sets `answer`.
    """

    _fields_ = (
        # Null before each service. Afterwards, the address that it gives, or any other.
        ("answer", ctypes.c_void_p),
        # (slot, bytes, kept): as `reserve`.
        ("allocate", ctypes.c_void_p),
        # (target, source, bytes), within the device, and from the host to it.
        ("copy", ctypes.c_void_p),
        ("upload", ctypes.c_void_p),
        # (source, bytes): gives a copy on the host, which lasts until the next launch or copy.
        ("download", ctypes.c_void_p),
        # (kernel, blocks, failures before its own, words): the words are its buffers, its sizes,
        # and the number of bytes in each buffer.
        ("launch", ctypes.c_void_p),
    )
