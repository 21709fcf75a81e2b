"""The kernels' real PTX on an interpreter, and the faults that the interpreter must notice."""

import numpy as np
import pytest

from support.gpus import needs_cuda
from support.models import floats, parse
from support.ptx import PtxError, check_ptx
from support.ptx.grid import run
from support.single_node import codes


@needs_cuda
def test_tensor_cores_reductions_and_atomics():
    model = parse(
        """(float16[20, 40] a, uint8[20, 70] b, float[3, 50] c, int64[3, 50] at) => (x, y, z) {
            x = MatMul(a, halves)
            y = MatMulInteger(b, bytes)
            shares = Softmax(c)
            z = ScatterElements<axis=1, reduction="add">(c, at, shares)
        }""",
        halves=np.rint(floats(40, 24)).astype(np.float16),
        bytes=codes(np.int8, 70, 24) // 2,
    )
    feed = {
        "a": np.rint(floats(20, 40)).astype(np.float16),
        "b": codes(np.uint8, 20, 70),
        "c": floats(3, 50),
        "at": np.arange(150).reshape(3, 50) % 7,
    }
    ptx = b"".join(launch.ptx for launch in check_ptx(model, feed))
    assert all(name in ptx for name in (b"m16n8k16", b"m16n8k32", b"shfl", b"atom"))


def reverse(between, stride=4):
    """Have 64 threads copy a word each to shared memory, and store the opposite one's."""
    ptx = f"""
        .extern .shared .align 16 .b8 shared[];
        .visible .entry reverse(.param .u64 words) {{
            .reg .b32 %r<6>;
            .reg .b64 %rd<3>;
            .reg .pred third;
            ld.param.u64 %rd1, [words];
            mov.u32 %r1, %tid.x;
            setp.eq.u32 third, %r1, 3;
            mad.wide.u32 %rd2, %r1, 4, %rd1;
            mul.lo.u32 %r2, %r1, {stride};
            cp.async.ca.shared.global [%r2], [%rd2], 4;
            cp.async.commit_group;
            {between}
            sub.u32 %r3, {63 * stride}, %r2;
            ld.shared.u32 %r4, [%r3];
            st.global.u32 [%rd2], %r4;
            ret;
        }}"""
    words = np.arange(64, dtype=np.int32)
    conflicts = run(ptx, 1, 64, 1024, [words.ctypes.data], [(words.ctypes.data, words.nbytes)])
    return words.tolist(), conflicts.total()


def test_copies_land_at_their_wait():
    assert reverse("cp.async.wait_group 0; bar.sync 0;") == (list(range(63, -1, -1)), 0)
    assert reverse("cp.async.wait_group 1; bar.sync 0;")[0] == [-1] * 64


def test_bank_conflicts_are_counted():
    passes_of_two_warps = 2 * 3
    assert reverse("cp.async.wait_all; bar.sync 0;", stride=16)[1] == 2 * passes_of_two_warps


@pytest.mark.parametrize(
    ("between", "problem"),
    [
        ("bar.sync 0; cp.async.wait_group 0;", "no barrier between"),
        ("ld.shared.u32 %r5, [%r2+2];", "misaligned"),
        ("ld.shared.u32 %r5, [%r2+1000];", "out of bounds"),
        ("ld.global.u32 %r5, [%rd2+4];", "in no buffer"),
        ("bar.sync 0; ld.global.nc.u32 %r5, [%rd2];", "this launch writes"),
        ("bar.sync 0; @third ret; shfl.sync.idx.b32 %r5, %r1, 3, 31, -1;", "only some lanes"),
    ],
)
def test_what_is_undefined_is_an_error(between, problem):
    with pytest.raises(PtxError, match=problem):
        reverse(between)
