"""Run a kernel's threads. Those at the earliest instruction go first, all together."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from support.ptx import warps
from support.ptx.arithmetic import TYPES, compute
from support.ptx.memory import UNWRITTEN, Global, Local, Shared, bank_conflicts
from support.ptx.parsing import PtxError, Register, parse
from support.ptx.warps import WARP

_THREADS_AT_ONCE = 4096
_RUNNING, _AT_BARRIER, _AT_WARP, _EXITED = range(4)
_WINDOWS = {"shared": 1 << 60, "local": 2 << 60}  # where generic addresses have these spaces
_OF_WARPS = "shfl", "vote", "ldmatrix", "mma"
_RUBBISH = 0xFFFDEAD1FFFDEAD1
_ATOMICS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}


def run(ptx, blocks, threads, shared_bytes, arguments, buffers):
    """Launch a module's kernel on buffers, each an address and a size. Return bank conflicts."""
    kernel, conflicts = parse(ptx), Counter()
    tables = {name: table.ctypes.data for name, table in kernel.tables.items()}
    memory = Global([*buffers, *((x.ctypes.data, x.size) for x in kernel.tables.values())])
    names = dict(zip(kernel.parameters, arguments, strict=True)) | tables
    step = max(_THREADS_AT_ONCE // threads, 1)
    with np.errstate(all="ignore"):
        for first in reversed(range(0, blocks, step)):
            numbers = np.arange(first, min(first + step, blocks))
            _Blocks(kernel, numbers, threads, shared_bytes, names, memory, conflicts).run()
    return conflicts


class _Copies(NamedTuple):
    """Asynchronous copies that have not landed, with an entry for each thread."""

    threads: np.ndarray
    groups: np.ndarray
    targets: np.ndarray
    data: np.ndarray

    def only(self, chosen):
        return _Copies(*(field[chosen] for field in self))


class _Blocks:
    """Some blocks of a grid. `_active` numbers the threads that run the current instruction."""

    def __init__(self, kernel, numbers, threads, shared_bytes, names, memory, conflicts):
        self._kernel, self._threads = kernel, threads
        self._names, self._conflicts = names, conflicts
        self._count = count = len(numbers) * threads
        self._active = np.arange(count)
        self._registers = {
            "%tid.x": (self._active % threads).astype("u4"),
            "%ctaid.x": numbers.repeat(threads).astype("u4"),
        }
        self._global, self._shared = memory, Shared(len(numbers), shared_bytes, threads)
        local = Local(count, kernel.local_bytes)
        self._spaces = {"global": memory, "const": memory, "shared": self._shared, "local": local}
        self._places, self._states, self._committed = np.zeros((3, count), int)
        self._copies = []

    # Control

    def run(self):
        places, states = self._places, self._states
        while (states != _EXITED).any():
            if len(running := np.flatnonzero(states == _RUNNING)):
                place = places[running].min()
                is_first = places[running] == place
                self._go(place, running[is_first], places[running[~is_first]].min(initial=1 << 30))
            else:
                self._pass_barrier()

    def _pass_barrier(self):
        if (self._states == _AT_WARP).any():
            raise PtxError("only some lanes of a warp reach an instruction that needs them all")
        waiting = self._states == _AT_BARRIER
        places = np.where(waiting, self._places, -1).reshape(-1, self._threads)
        if ((places != places.max(1, keepdims=True)) & (places >= 0)).any():
            raise PtxError("the threads of a block wait at different barriers")
        self._states[waiting] = _RUNNING
        self._shared.barrier()

    def _go(self, place, threads, others):
        """Run threads up to a jump or a wait, or to the place where `others` will join them."""
        while place != others:
            instruction = self._kernel.code[place]
            name, self._active = instruction.name, threads
            if name in _OF_WARPS and len(threads) < self._count:
                self._active = threads = self._whole_warps(place, threads)
            if instruction.guard:
                self._active = threads[np.flatnonzero(self._whole(instruction.guard, "pred"))]
            place += 1
            if name in ("bra", "ret", "exit", "bar") and "warp" not in instruction.qualifiers:
                self._places[threads] = place
                if name == "bra":
                    self._places[self._active] = self._kernel.labels[instruction.operands[0]]
                else:
                    assert "red" not in instruction.qualifiers
                    self._states[self._active] = _AT_BARRIER if name == "bar" else _EXITED
                return
            if len(self._active):
                try:
                    getattr(self, f"_do_{name}", self._compute)(instruction)
                except PtxError as error:
                    raise PtxError(f"{error}, at `{instruction.text}`") from None
            elif not len(threads):
                return
        self._places[threads] = place

    def _whole_warps(self, place, threads):
        """Have threads wait for their warps, and return the warps that are all here."""
        self._places[threads], self._states[threads] = place, _AT_WARP
        is_here = (self._states == _AT_WARP) & (self._places == place)
        ready = np.flatnonzero(is_here.reshape(-1, WARP).all(1).repeat(WARP))
        self._states[ready] = _RUNNING
        return ready

    # Operands

    def _get(self, operand, kind):
        """Return an operand for each active thread, or once if it is a number."""
        dtype = TYPES[kind]
        if isinstance(operand, Register):
            bits = self._held(operand)
            bits = bits if len(self._active) == self._count else bits[self._active]
        else:
            bits = np.array([self._names.get(operand, operand) % 2**64], "u8")
        if kind == "pred":
            return bits == 0 if getattr(operand, "is_negated", False) else bits != 0
        bits = bits.astype(f"u{dtype.itemsize}", copy=False)
        return bits.copy().view(dtype.base).reshape(-1, 2) if dtype.shape else bits.view(dtype)

    def _whole(self, operand, kind):
        x = self._get(operand, kind)
        return x if len(x) == len(self._active) else x.repeat(len(self._active), 0)

    def _held(self, register):
        held = self._registers.get(register.name)
        return np.full(self._count, _RUBBISH, "u8").astype(register.bits) if held is None else held

    def _put(self, register, x):
        """A signed result is extended to its register's width. No array is changed in place."""
        if register == "_":
            return
        if x.ndim == 2:
            x = np.ascontiguousarray(x).view(register.bits)[:, 0]
        elif x.dtype.kind not in "biu":
            x = x.view(f"u{x.itemsize}")
        x = x.astype(register.bits, copy=False)
        if len(x) < self._count:
            x, some = self._held(register).astype(register.bits), x
            x[self._active] = some
        self._registers[register.name] = x

    def _compute(self, instruction):
        def get(number, kind=None):
            return self._get(instruction.operands[number], kind or instruction.type)

        self._put(instruction.operands[0], compute(instruction, get))

    def _do_mov(self, instruction):
        target, source = instruction.operands
        if isinstance(target, list):
            whole = self._whole(source, instruction.type).copy()
            parts = whole.view(f"u{whole.itemsize // len(target)}").reshape(len(whole), -1)
            for register, part in zip(target, parts.T):
                self._put(register, part)
        elif isinstance(source, list):
            kind = f"b{8 * TYPES[instruction.type].itemsize // len(source)}"
            self._put(target, np.stack([self._whole(part, kind) for part in source], 1))
        else:
            self._put(target, self._get(source, instruction.type))

    # Memory

    def _do_cvta(self, instruction):
        window = _WINDOWS.get(instruction.which(_WINDOWS), 0)
        address = self._get(instruction.operands[1], "s64")
        moved = address - window if "to" in instruction.qualifiers else address + window
        self._put(instruction.operands[0], moved)

    def _locate(self, instruction, address, size, space=None):
        """Return the space and the addresses of an access."""
        at = self._whole(address.base, "s64") + address.offset
        if not (space := space or instruction.which(self._spaces)):
            space = next((name for name, x in _WINDOWS.items() if at[0] >> 60 == x >> 60), "global")
            at = at - _WINDOWS.get(space, 0)
        if space == "shared":
            at = at & 0xFFFFFFFF  # its addresses wrap at 32 bits
            if extra := bank_conflicts(self._active, at, size):
                self._conflicts[instruction.text] += extra
        return self._spaces[space], at

    def _do_ld(self, instruction):
        (targets, address), dtype = instruction.operands, TYPES[instruction.type]
        if "param" in instruction.qualifiers:
            word = self._names[address.base] >> 8 * address.offset
            return self._put(targets, self._get(word, instruction.type))
        targets = targets if isinstance(targets, list) else [targets]
        size = len(targets) * dtype.itemsize
        space, at = self._locate(instruction, address, size)
        options = {"is_coherent": False} if "nc" in instruction.qualifiers else {}
        data = space.read(self._active, at, size, **options).view(dtype)
        for register, column in zip(targets, np.ascontiguousarray(data.T)):
            self._put(register, column)
        return None

    def _do_st(self, instruction):
        address, sources = instruction.operands
        if "param" in instruction.qualifiers:
            raise NotImplementedError("calls of functions")
        sources = sources if isinstance(sources, list) else [sources]
        data = np.stack([self._whole(x, instruction.type) for x in sources], 1).view(np.uint8)
        space, at = self._locate(instruction, address, data.shape[1])
        space.write(self._active, at, data)

    def _do_atom(self, instruction):
        """Threads with the same address take turns."""
        operands = instruction.operands
        target, address, *terms = operands if instruction.name == "atom" else ("_", *operands)
        dtype, combine = TYPES[instruction.type], _ATOMICS[instruction.which(_ATOMICS)]
        space, at = self._locate(instruction, address, dtype.itemsize)
        terms = [self._whole(term, instruction.type) for term in terms]
        olds, left = np.empty(len(at), dtype), np.arange(len(at))
        while len(left):
            firsts = np.unique(at[left], return_index=True)[1]
            turn, left = left[firsts], np.delete(left, firsts)
            threads = self._active[turn]
            olds[turn] = space.read(threads, at[turn], dtype.itemsize).view(dtype)[:, 0]
            new = combine(olds[turn], *(term[turn] for term in terms)).astype(dtype)
            space.write(threads, at[turn], new[:, None].view(np.uint8))
        self._put(target, olds)

    _do_red = _do_atom

    def _do_fence(self, instruction):
        """Every store is seen at once here."""

    _do_membar = _do_bar = _do_fence

    def _do_cp(self, instruction):
        """A copy lands at its wait and no sooner, and its target holds NaNs until then."""
        action, active = instruction.qualifiers[1], self._active
        if action in ("commit_group", "wait_all"):
            self._committed[active] += 1
        if action in ("wait_group", "wait_all"):
            self._land(*instruction.operands)
        if action in ("ca", "cg"):
            target, source, size, *given = instruction.operands
            if size not in ((16,) if action == "cg" else (4, 8, 16)):
                raise PtxError("no copy has this size")
            lengths = self._whole(given[0] if given else size, "u32")
            _, origins = self._locate(instruction, source, size, "global")
            data, reads = np.zeros((len(active), size), np.uint8), lengths > 0
            data[reads] = self._global.read(active[reads], origins[reads], size)
            data[np.arange(size) >= lengths[:, None]] = 0
            _, targets = self._locate(instruction, target, size, "shared")
            self._shared.write(active, targets, np.full_like(data, UNWRITTEN))
            self._copies.append(_Copies(active, self._committed[active], targets, data))

    def _land(self, pending=0):
        first_kept = np.zeros(self._count, int)
        first_kept[self._active] = self._committed[self._active] - pending
        waiting, self._copies = self._copies, []
        for copies in waiting:
            is_due = copies.groups < first_kept[copies.threads]
            if is_due.any():
                threads, _, targets, data = copies.only(is_due)
                self._shared.write(threads, targets, data)
            if not is_due.all():
                self._copies.append(copies.only(~is_due))

    # Warps

    def _do_shfl(self, instruction):
        targets, *operands, members = instruction.operands
        assert (self._get(members, "s32") == -1).all(), "only whole warps"
        results = warps.shuffled(
            instruction.qualifiers[1], *(self._whole(x, "u32") for x in operands)
        )
        for register, x in zip(targets if isinstance(targets, list) else [targets], results):
            self._put(register, x)

    def _do_vote(self, instruction):
        target, vote, members = instruction.operands
        assert (self._get(members, "s32") == -1).all(), "only whole warps"
        self._put(target, warps.voted(instruction.qualifiers[1], self._whole(vote, "pred")))

    def _do_ldmatrix(self, instruction):
        (targets, address), everyone = instruction.operands, self._active
        self._active = givers = everyone[everyone % WARP < 8 * len(targets)]
        space, at = self._locate(instruction, address, 16)
        rows, self._active = space.read(givers, at, 16), everyone
        is_transposed = "trans" in instruction.qualifiers
        for register, x in zip(targets, warps.loaded_matrices(rows, len(targets), is_transposed)):
            self._put(register, x)

    def _do_mma(self, instruction):
        (targets, a, b, c), kinds = instruction.operands, instruction.qualifiers[-4:]
        depth = len(b) * 16 // TYPES[kinds[1]].itemsize
        assert instruction.qualifiers[:-4] == ("sync", "aligned", f"m16n8k{depth}", "row", "col")
        a, b = ([self._whole(x, "u32") for x in fragment] for fragment in (a, b))
        sums = warps.multiplied(kinds, a, b, [self._whole(x, kinds[3]) for x in c])
        for register, x in zip(targets, sums):
            self._put(register, x)
