"""The hardware markers and their help. Every pytest run reads them, so they stand apart from the probes."""

HARDWARE = {
    "amx": "amx(fallback=False): needs Intel AMX; with fallback, also runs on a CPU with that flag, or if True on any",
    "cuda": "cuda: needs an NVIDIA GPU",
    "sm100": "sm100: needs an SM100, SM103 or SM107 GPU",
}
