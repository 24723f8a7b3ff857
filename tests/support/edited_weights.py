"""Fine-tunes that a sample of each tensor cannot tell from their base."""

import os

from triton_omni.bagel.files.components import EMBEDDINGS
from triton_omni.bagel.files.weight_files import LOCAL_FILES


def negate_unsampled(folder, most=None, name=EMBEDDINGS, file="ema.safetensors"):
    """Negate `most` numbers of a bfloat16 tensor, in place and keeping the file's time. Twice undoes it."""
    path = folder / file
    offsets, status = LOCAL_FILES.header(path)[name].offsets, path.stat()
    signs = [at for at in range(1, len(offsets), 2) if at % max(4096, len(offsets) // 16) >= 4096][:most]
    assert signs, f"{name} is so small that it is sampled whole"
    with path.open("r+b") as weights:
        data = bytearray(os.pread(weights.fileno(), len(offsets), offsets.start))
        for at in signs:
            data[at] ^= 0x80
        os.pwrite(weights.fileno(), data, offsets.start)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    return folder
