"""Apart from its workload because Triton looks a kernel's names up in its module's globals."""

import triton
import triton.language as tl


@triton.jit
def add_one(values) -> None:  # type: ignore[no-untyped-def]  # Triton gives annotations a meaning.
    places = values + tl.arange(0, 1024)
    tl.store(places, tl.load(places) + 1)
