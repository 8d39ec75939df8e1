"""The emulated GPU as Triton's device."""
