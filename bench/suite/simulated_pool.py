"""The thread pool of `pool.ll` and `job.ll`, for one caller, on cores that need not exist.

It deals, claims and steals as the real pool does, and charges for each step. Times are nanoseconds.
"""

import heapq
from collections.abc import Callable, Iterator

TRANSFER = 100  # a cache line moves from one core to another
OWN_CLAIM = 20  # an atomic update of a line that the core has
DEAL = 10  # a seat is filled in
ARRIVAL = 5 * TRANSFER  # a worker sees and accepts its invitation, and reads seat, job, arguments
SPIN = 400_000  # an idle worker then sleeps
WAKE_CALL = 5_000  # what it costs the caller to wake a worker
WAKE_DELAY = 50_000  # until that worker runs

# Does the tasks from `first` to `last` in some seat, and returns how long that took.
Run = Callable[[int, int, int], float]


class SimulatedPool:
    """`now` is the caller's clock, which the caller advances by its own work."""

    def __init__(self, cores: int) -> None:
        self.now = 0.0
        self._idle_since = [0.0] * cores

    def parallel_for(self, run: Run, tasks: int, threads: int) -> None:
        """Run the claims one after another, in the order that the simulated threads make them."""
        threads = min(threads, tasks, len(self._idle_since))
        if threads == 1:
            self.now += run(0, tasks, 0)
            return
        ranges = [[n * tasks // threads, (n + 1) * tasks // threads] for n in range(threads)]
        work = [_work(seat, ranges, run) for seat in range(threads)]
        self.now += threads * DEAL
        arrivals = {seat: self._invite(seat) for seat in range(1, threads)}
        events = sorted([(self.now, 0), *((time, seat) for seat, time in arrivals.items())])
        all_left, is_caller_done = 0.0, False
        while events:
            time, seat = heapq.heappop(events)
            if arrivals.pop(seat, None) is not None and is_caller_done:
                self.now += TRANSFER  # to take back the invitation
            elif (duration := next(work[seat], None)) is not None:
                heapq.heappush(events, (time + duration, seat))
            elif seat:
                all_left = max(all_left, time) + TRANSFER  # they count down one word, in turn
            else:
                self.now, is_caller_done = time, True
            self._idle_since[seat] = time
        self.now = max(self.now, all_left + TRANSFER)

    def _invite(self, worker: int) -> float:
        """Return when the worker starts. It may still be waking for an earlier job."""
        self.now += TRANSFER
        if self.now - self._idle_since[worker] < SPIN:
            return max(self.now + ARRIVAL, self._idle_since[worker])
        self.now += WAKE_CALL
        return self.now + WAKE_DELAY


def _work(seat: int, ranges: list[list[int]], run: Run) -> Iterator[float]:
    """Yield the duration of each thing that a thread does, as it starts on it."""
    own = ranges[seat]
    while own[0] < own[1]:
        first, own[0] = own[0], own[0] + _half(own)
        yield OWN_CLAIM + run(first, own[0], seat)
    origin, distance = seat, 1
    while distance < len(ranges):
        owner = (origin + distance) % len(ranges)
        other, distance = ranges[owner], 2 * distance
        yield TRANSFER
        while other[0] < other[1]:
            last, other[1] = other[1], other[1] - _half(other)
            origin, distance = owner, 1
            yield 2 * TRANSFER + run(other[1], last, seat)  # a claim, and another look


def _half(tasks: list[int]) -> int:
    return (tasks[1] - tasks[0] + 1) // 2
