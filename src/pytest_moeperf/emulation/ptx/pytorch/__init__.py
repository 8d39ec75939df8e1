"""The emulated GPU as torch's CUDA device."""
