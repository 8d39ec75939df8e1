"""Plants a bug in what Triton compiles, and records its launches. A copy of a kernel's file calls `install`."""

import re
from hashlib import sha256
from pathlib import Path

from triton import knobs
from triton.compiler import CompiledKernel

MARK = "// This build has the planted bug."


def edit_ptx(ptx, metadata, pattern, replacement):
    return re.subn(pattern, replacement, ptx, count=1)


def edit_tensor_maps(ptx, metadata, field, value):
    tensor_maps = metadata["tensordesc_meta"] or []
    for tensor_map in tensor_maps:
        tensor_map[field] = value
    return ptx, len(tensor_maps)


EDITS = {"ptx": edit_ptx, "tensor map": edit_tensor_maps}


def install(log, proof, place=None, *edit):
    """Edits the builds that use wgmma, and adds a line to `log` before each launch of PTX that matches `proof`."""

    def add_stages(backend=None, stages=None, *_):
        if stages is None:
            # Triton adds this to its cache's key, so no bug gets the builds of another.
            key = repr((place, edit))
            return key, sha256(key.encode()).hexdigest()
        make_ptx = stages["ptx"]

        def make_wrong_ptx(source, metadata):
            ptx = make_ptx(source, metadata)
            if place not in EDITS or "wgmma" not in ptx:
                return ptx
            ptx, count = EDITS[place](ptx, metadata, *edit)
            return f"{ptx}\n{MARK}\n" if count else ptx

        # The next stage gives this PTX to ptxas.
        stages["ptx"] = make_wrong_ptx
        return None

    launch_metadata = CompiledKernel.launch_metadata

    def record_launch(kernel, *arguments):
        if "wgmma" in kernel.asm["ptx"] and re.search(proof, kernel.asm["ptx"]):
            with Path(log).open("a") as file:
                print(kernel.hash, file=file)
        return launch_metadata(kernel, *arguments)

    knobs.runtime.add_stages_inspection_hook = add_stages
    # Triton calls this before each launch. Its launch hooks are not given the PTX.
    CompiledKernel.launch_metadata = record_launch
