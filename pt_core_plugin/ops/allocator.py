"""A setting of glibc's allocator that saves page faults in every training step."""

import torch

_MAX_MMAP_THRESHOLD = 31 * 2**20  # just below the limit of M_MMAP_THRESHOLD in mallopt(3)


def raise_mmap_threshold() -> None:
    """Makes glibc keep freed tensors in its heap, in place of returning them to the operating system.

    glibc raises its threshold to the size of the largest block that was freed. This block is never written to, so
    it uses no physical memory.
    """
    torch.empty(_MAX_MMAP_THRESHOLD, dtype=torch.uint8)
