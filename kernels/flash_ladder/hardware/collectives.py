"""What all the threads of a CTA do together: reduce, and use a `semaphore` as one.

Every thread must make every call. A reduction has a fixed order, and so the same bits in every run.
Each call leaves its shared memory free for the next.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, Int64, cute

from flash_ladder.hardware import semaphore, smem
from flash_ladder.hardware.scalars import global_array


def larger(a: Float32, b: Float32) -> Float32:
    """The maximum, or NaN if either is. The usual one would drop a NaN."""
    return cute.arch.fmax(a, b, nan=True)


def add_one(address: Int64) -> Int32:
    """One thread: raise a semaphore, as a release and an acquire. Returns its old value."""
    pointer = global_array(Int32, address).iterator
    return cute.arch.atomic_add(pointer, Int32(1), sem="acq_rel", scope="gpu")


@dataclass(frozen=True)
class Cta:
    vectors: cute.Tensor
    """Shared memory: `(width, threads)` floats."""
    word: cute.Tensor
    """Shared memory: what thread 0 has to tell the others."""

    @staticmethod
    def open(threads: int, width: int) -> "Cta":
        vectors = smem.allocate(Float32, cute.make_layout((width, threads)))
        return Cta(vectors, smem.allocate(Int32, cute.make_layout(1)))

    @property
    def thread(self) -> Int32:
        return cute.arch.thread_idx()[0]

    @cute.jit
    def maximum(self, value: Float32) -> Float32:
        value = cute.arch.warp_reduction(value, larger)
        if self.thread % 32 == 0:
            self.vectors.iterator[self.thread // 32] = value
        cute.arch.sync_threads()
        for warp in cutlass.range_constexpr(self.vectors.shape[1] // 32):
            value = larger(value, self.vectors.iterator[warp])
        cute.arch.sync_threads()
        return value

    @cute.jit
    def column_sum(self, vector: cute.Tensor, lanes: cutlass.Constexpr[int]) -> Float32:
        """The vectors of each `lanes` threads make one row. Thread `c` gets column `c`'s sum."""
        width, threads = self.vectors.shape
        cute.autovec_copy(vector, self.vectors[None, self.thread])
        cute.arch.sync_threads()
        columns = cute.make_tensor(self.vectors.iterator, (width * lanes, threads // lanes))
        total = Float32(0)
        if self.thread < width * lanes:
            for row in cutlass.range(threads // lanes, unroll=8):
                total += columns[self.thread, row]
        cute.arch.sync_threads()
        return total

    @cute.jit
    def take_ticket(self, counter: Int64, tickets: Int32) -> Int32:
        if self.thread == 0:
            self.word[0] = semaphore.ticket(counter, tickets)
        return self._read_word()

    @cute.jit
    def arrive(self, address: Int64) -> Int32:
        """How many CTAs have arrived before. This one now sees all that they had written."""
        cute.arch.sync_threads()
        if self.thread == 0:
            self.word[0] = add_one(address)
        return self._read_word()

    @cute.jit
    def post(self, address: Int64, value: Int32) -> None:
        cute.arch.sync_threads()
        if self.thread < 32:
            semaphore.post(address, value)

    @cute.jit
    def wait(self, address: Int64, value: Int32) -> None:
        if self.thread == 0:
            semaphore.wait(address, value)
        cute.arch.sync_threads()

    def _read_word(self) -> Int32:
        cute.arch.sync_threads()
        word = cute.arch.make_warp_uniform(self.word[0])
        cute.arch.sync_threads()
        return word
